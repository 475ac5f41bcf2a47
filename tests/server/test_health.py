import asyncio
import socket
import ssl
import subprocess

import httpx

from tests.live import eventually, free_port
from tidecell.server import tls
from tidecell.server.api import health


def probe(url):
    return httpx.get(url, trust_env=False, verify=False).status_code


def test_probes_need_no_token_and_the_probes_port_serves_nothing_else(live):
    port = free_port()
    live.up("--health-port", port)
    for path in ("/healthz", "/readyz"):
        assert probe(f"http://127.0.0.1:{port}{path}") == 200
        assert live.http("GET", path, headers={"Host": "balancer"}).text == "ok\n"
    assert probe(f"http://127.0.0.1:{port}/v1/jobs") == 404
    assert live.http("GET", "/healthz/../v1/jobs", headers={}).status_code == 401


def test_a_slow_start_is_alive_but_not_ready_and_a_stuck_server_is_not_alive(monkeypatch):
    monkeypatch.setattr(health, "_STUCK_AFTER", 0.0)
    listener, state = socket.create_server(("127.0.0.1", 0)), health.Health()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def run():
        """Each probe blocks the event loop, as a batch would."""
        assert [probe(f"{url}/{p}") for p in ("healthz", "healthz", "readyz")] == [200, 200, 503]
        state.ready()
        assert [probe(f"{url}/{p}") for p in ("readyz", "healthz", "healthz")] == [200, 200, 503]
        await asyncio.sleep(0.01)
        assert probe(f"{url}/healthz") == 200
        state.unready("stopping")
        assert probe(f"{url}/readyz") == 503

    with listener, state.served_at(listener):
        asyncio.run(run())


def test_a_renewed_certificate_is_served_without_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(tls, "_LOOK_EVERY", 0.01)
    files = tmp_path / "tls.crt", tmp_path / "tls.key"

    def issue():
        command = (
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -out tls.crt -keyout tls.key"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return files[0].read_text()

    async def run():
        first, context = issue(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*files)
        following = asyncio.create_task(tls.follow_renewals(context, *files))
        server = await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", ssl=context)
        address = server.sockets[0].getsockname()

        # Half of a renewal is not taken, since the key would not match.
        key = files[1].read_text()
        second, new_key = issue(), files[1].read_text()
        files[1].write_text(key)
        await asyncio.sleep(0.1)
        assert await asyncio.to_thread(ssl.get_server_certificate, address) == first
        files[1].write_text(new_key)
        await asyncio.to_thread(eventually, lambda: ssl.get_server_certificate(address) == second)
        following.cancel()
        server.close()

    asyncio.run(run())
