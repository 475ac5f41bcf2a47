"""Kubeconfigs that the real kubectl can use, on the real API server."""

import asyncio
import json
from base64 import encodebytes

import pytest

from tests.backends.kubernetes.test_credentials import kubeconfig, plugin
from tests.kubernetes.control_plane import ACCOUNT
from tidecell.backends.kubernetes.client.api import Api, UnreachableError

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def user_of(file):
    async def ask():
        api = Api(file)
        try:
            return json.loads(await api.ask("POST", REVIEWS, {}))["status"]["userInfo"]["username"]
        finally:
            await api.close()

    return asyncio.run(ask())


def test_the_api_server_knows_tidecell_as_it_knows_kubectl(cluster, tmp_path):
    plane = cluster.plane
    crt, key = plane.folder / "client.crt", plane.folder / "client.key"
    trust = {"certificate-authority": str(plane.certificate), "tls-server-name": "kubernetes"}

    def check(user, name):
        file = kubeconfig(tmp_path, plane.url, user, **trust)
        asked = f"--kubeconfig={file}", "auth", "whoami", "-o=jsonpath={.status.userInfo.username}"
        assert cluster.kubectl(*asked) == name
        assert user_of(file) == name

    files = {"client-certificate": str(crt), "client-key": str(key)}
    check(files, ACCOUNT)
    check(plugin(tmp_path, token=plane.token), "admin")
    pair = {"clientCertificateData": crt.read_text(), "clientKeyData": key.read_text()}
    check(plugin(tmp_path, **pair), ACCOUNT)
    # The command base64 wraps its lines.
    wrapped = (encodebytes(each.read_bytes()).decode() for each in (crt, key))
    check(dict(zip(("client-certificate-data", "client-key-data"), wrapped, strict=True)), ACCOUNT)

    with pytest.raises(UnreachableError, match="mismatch"):
        user_of(kubeconfig(tmp_path, plane.url, files, **trust | {"tls-server-name": "other"}))
