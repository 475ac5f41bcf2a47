import base64
import json
import ssl
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tidecell.backends.kubernetes.client.api import Api, UnreachableError
from tidecell.specs import InputError

V1 = "client.authentication.k8s.io/v1"
PLUGIN = f"""#!{sys.executable}
import json, os, pathlib
told = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
folder = pathlib.Path(os.environ["FOLDER"])
with (folder / "calls").open("a") as calls:
    print(json.dumps(told), file=calls)
status = json.loads((folder / "status").read_text())
print(json.dumps({{"apiVersion": told["apiVersion"], "kind": "ExecCredential", "status": status}}))
"""

pytestmark = pytest.mark.anyio


def kubeconfig(folder, server, user, **cluster):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def plugin(folder, **status):
    (folder / "plugin").write_text(PLUGIN)
    (folder / "plugin").chmod(0o700)
    (folder / "status").write_text(json.dumps(status))
    env = [{"name": "FOLDER", "value": str(folder)}]
    how = {"apiVersion": V1, "command": "./plugin", "args": None, "env": env}
    return {"exec": how | {"interactiveMode": "IfAvailable", "provideClusterInfo": True}}


def certificate(folder, name):
    files = folder / f"{name}.crt", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    subprocess.run(
        [*command, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files


async def echo(request):
    peer = request.get_extra_info("peercert")
    return web.Response(text=peer["subject"][0][0][1] if peer else request.headers["Authorization"])


async def answers(file, count=1):
    api = Api(file)
    try:
        return [(await api.ask("GET", "/")).decode() for _ in range(count)]
    finally:
        await api.close()


@pytest.mark.parametrize(("year", "calls"), [(2999, 1), (2001, 2)])
async def test_an_exec_plugin_is_told_of_the_cluster_and_run_when_its_token_expires(
    tmp_path, year, calls
):
    user = plugin(tmp_path, token="t", expirationTimestamp=f"{year}-01-01T00:00:00Z")
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    async with RawTestServer(echo, host="127.0.0.1") as server:
        url = str(server.make_url(""))
        file = kubeconfig(tmp_path, url, user, extensions=extensions)
        assert await answers(file, 2) == ["Bearer t"] * 2
    spec = {"interactive": False, "cluster": {"server": url, "config": {"audience": "a"}}}
    told = list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))
    assert told == [{"apiVersion": V1, "kind": "ExecCredential", "spec": spec}] * calls


@pytest.mark.parametrize("way", ["files", "data", "plugin"])
async def test_a_client_certificate_is_sent_to_a_server_of_the_stated_name(tmp_path, way):
    own, its = certificate(tmp_path, "tidecell"), certificate(tmp_path, "api.test")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=own[0])
    tls.load_cert_chain(*its)
    tls.verify_mode = ssl.CERT_REQUIRED
    crt, key = (base64.b64encode(each.read_bytes()).decode() for each in own)
    user = {
        "files": {"client-certificate": own[0].name, "client-key": own[1].name},
        "data": {"client-certificate-data": crt, "client-key-data": key},
        "plugin": plugin(
            tmp_path, clientCertificateData=own[0].read_text(), clientKeyData=own[1].read_text()
        ),
    }[way]
    server = RawTestServer(echo, host="127.0.0.1")
    await server.start_server(ssl=tls)
    try:
        url, trust = str(server.make_url("")), {"certificate-authority": its[0].name}
        named = kubeconfig(tmp_path, url, user, **trust, **{"tls-server-name": "api.test"})
        assert await answers(named) == ["tidecell"]
        with pytest.raises(UnreachableError, match="mismatch"):
            await answers(kubeconfig(tmp_path, url, user, **trust))
    finally:
        await server.close()


async def test_a_token_file_is_beside_the_kubeconfig_and_a_proxy_is_used(tmp_path):
    (tmp_path / "token").write_text("from-file\n")
    async with RawTestServer(echo, host="127.0.0.1") as proxy:
        through = {"proxy-url": str(proxy.make_url(""))}
        file = kubeconfig(tmp_path, "http://127.0.0.1:1", {"tokenFile": "token"}, **through)
        assert await answers(file) == ["Bearer from-file"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            {"command": "no-such-plugin", "installHint": "Install it."},
            "no-such-plugin.*Install it.",
        ),
        ({"command": "sh", "args": ["-c", "echo log in first >&2; exit 3"]}, "3: log in first"),
        ({"command": "echo", "args": ["hello"]}, "echo printed no ExecCredential"),
    ],
)
async def test_a_plugin_that_fails_says_why(tmp_path, how, message):
    file = kubeconfig(tmp_path, "http://127.0.0.1:1", {"exec": {"apiVersion": V1, **how}})
    with pytest.raises(UnreachableError, match=message):
        await answers(file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"current-context": "x"', '"current-context": ""', "no current-context"),
        ('"cluster": "c"', '"cluster": "d"', "no cluster 'd'"),
        ('"token": "t"', '"auth-provider": {"name": "oidc"}', "auth-provider"),
        ('"token": "t"', '"token": "t", "as": "other"', "impersonat"),
        ('"token": "t"', '"client-certificate": "gone", "client-key": "gone"', "No such file"),
        ('"clusters": [', '"clusters": [3, ', r"clusters\[0\]"),
        ('"token": "t"', '\n"token": "t" "t"', "line 2 is not valid YAML$"),
        ('"token": "t"', r'"token": "t\nt"', "token has a line break"),
    ],
)
async def test_a_kubeconfig_that_cannot_be_used_says_why(tmp_path, old, new, message):
    file = kubeconfig(tmp_path, "https://127.0.0.1:1", {"token": "t"})
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Api(file)
