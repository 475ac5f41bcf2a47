"""What each request to the API server proves itself with, renewed as it expires."""

import asyncio
import os
import ssl
import time
from datetime import datetime
from math import inf
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tidecell.backends.kubernetes.client.kubeconfig import Exec, read_kubeconfig, service_account
from tidecell.specs import InputError

_EXEC_EXTENSION = "client.authentication.k8s.io/exec"
_PLUGIN_TIMEOUT = 60.0
_REREAD_AFTER = 60.0  # Tokens and certificates in files are replaced before they expire.


class CredentialError(Exception):
    """There is nothing to sign a request with, for now."""


class Credential(NamedTuple):
    """The headers and TLS settings of a request, and when they expire."""

    headers: dict[str, str]
    tls: ssl.SSLContext
    expires_at: float


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Status


class Credentials:
    """With no kubeconfig, those of this pod's service account."""

    def __init__(self, kubeconfig: Path | None) -> None:
        try:
            found = read_kubeconfig(kubeconfig) if kubeconfig else service_account()
            self.cluster, self._user, self._folder = found
            cluster = self.cluster
            self._ca = self._read(cluster.certificate_authority_data, cluster.certificate_authority)
            self._pair = self._own_pair()
            self._tls = self._tls_with(self._pair)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use {kubeconfig or 'the service account'}: {error}") from None
        self._current: Credential | None = None
        self._renewing = asyncio.Lock()

    async def get(self) -> Credential:
        async with self._renewing:
            if not self._current or self._current.expires_at <= time.time():
                try:
                    self._current = await self._renew()
                except (OSError, ValueError) as error:
                    raise CredentialError(f"cannot get credentials: {error}") from None
            return self._current

    def refused(self, credential: Credential) -> None:
        """Many requests fail together, and one renewal serves them all."""
        if self._current is credential:
            self._current = None

    async def _renew(self) -> Credential:
        user, pair, expires_at = self._user, self._own_pair(), time.time() + _REREAD_AFTER
        token: str | None
        token = self._read(None, user.token_file).decode().strip() or (user.token or "").strip()
        if user.exec and not (token or pair):
            status = await self._run(user.exec)
            token, ends = status.token, status.expiration_timestamp
            pair = f"{status.client_certificate_data}\n{status.client_key_data}".strip().encode()
            expires_at = ends.timestamp() if ends else inf
        if pair != self._pair:
            # A new context also means new connections, which show the new certificate.
            self._tls, self._pair = self._tls_with(pair), pair
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return Credential(headers, self._tls, expires_at)

    async def _run(self, plugin: Exec) -> _Status:
        name = plugin.command
        env = os.environ | {each.name: each.value for each in plugin.env or ()}
        try:
            process = await asyncio.create_subprocess_exec(
                self._folder / name if "/" in name else name,
                *plugin.args or (),
                env=env | {"KUBERNETES_EXEC_INFO": self._exec_info(plugin)},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            raise OSError(f"{name}: {error.strerror}. {plugin.install_hint}".strip()) from None
        try:
            output, errors = await asyncio.wait_for(process.communicate(), _PLUGIN_TIMEOUT)
        except TimeoutError:
            raise OSError(f"{name} did not end in {_PLUGIN_TIMEOUT:g} s") from None
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            said = errors.decode(errors="replace").strip()[-500:]
            raise OSError(f"{name} exited with {process.returncode}: {said}")
        try:
            return msgspec.json.decode(output, type=_ExecCredential).status
        except msgspec.DecodeError as error:
            raise ValueError(f"{name} printed no ExecCredential: {error}") from None

    def _exec_info(self, plugin: Exec) -> str:
        spec: dict[str, object] = {"interactive": False}
        if plugin.provide_cluster_info:
            extensions = {each.name: each.extension for each in self.cluster.extensions or ()}
            own = {"config": extensions[_EXEC_EXTENSION]} if _EXEC_EXTENSION in extensions else {}
            cluster = replace(
                self.cluster,
                certificate_authority=None,
                certificate_authority_data=self._ca or None,
                extensions=None,
            )
            spec["cluster"] = msgspec.to_builtins(cluster) | own
        info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        return msgspec.json.encode(info).decode()

    def _own_pair(self) -> bytes:
        """The client's certificate and key, as one PEM text."""
        user = self._user
        certificate = self._read(user.client_certificate_data, user.client_certificate)
        return b"\n".join((certificate, self._read(user.client_key_data, user.client_key))).strip()

    def _read(self, data: bytes | None, path: str | None) -> bytes:
        return data or ((self._folder / path).read_bytes() if path else b"")

    def _tls_with(self, pair: bytes) -> ssl.SSLContext:
        tls = ssl.create_default_context(cadata=self._ca.decode("ascii", "ignore") or None)
        # Python 3.13 asks more of a certificate than kubectl does, and many clusters' fall short.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.cluster.insecure_skip_tls_verify and not self._ca:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if pair:
            with NamedTemporaryFile(buffering=0) as file:  # The ssl module reads only files.
                file.write(pair)
                tls.load_cert_chain(file.name, password="")
        return tls
