"""The cluster's own certificate authority. Each node's key stays on that node."""

import ssl
from datetime import UTC, datetime
from hashlib import sha256
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Ray cannot renew a certificate while it runs, so none ends.
_FROM, _UNTIL = datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_AUTHORITY = x509.Name.from_rfc4514_string("CN=Tidecell cluster")
_NODE = x509.Name.from_rfc4514_string("CN=Tidecell node")
_PEM = serialization.Encoding.PEM


def new_key() -> tuple[str, str]:
    """Its private and its public half, in PEM like all the rest."""
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return private.decode(), public.decode()


def authority_certificate(private: str, public: str) -> str:
    return _signed(private, public, _AUTHORITY, x509.BasicConstraints(ca=True, path_length=0))


def node_certificate(authority_key: str, public: str, address: str) -> str:
    """Raises ValueError for a bad key or address. Ray also calls its own node on loopback."""
    addresses = (x509.IPAddress(ip_address(each)) for each in sorted({address, "127.0.0.1"}))
    names = x509.SubjectAlternativeName([*addresses, x509.DNSName("localhost")])
    return _signed(authority_key, public, _NODE, names)


def fingerprint_of(certificate: str | bytes) -> str:
    """Of PEM text or DER bytes."""
    der = ssl.PEM_cert_to_DER_cert(certificate) if isinstance(certificate, str) else certificate
    return sha256(der).hexdigest()[:40]


def _signed(private: str, public: str, name: x509.Name, extension: x509.ExtensionType) -> str:
    signer = serialization.load_pem_private_key(private.encode(), None)
    key = serialization.load_pem_public_key(public.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("the key is of the wrong kind")
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    builder = x509.CertificateBuilder(
        _AUTHORITY, name, key, x509.random_serial_number(), _FROM, _UNTIL
    )
    signed = builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256())
    return signed.public_bytes(_PEM).decode()
