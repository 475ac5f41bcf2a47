"""A real Traefik that polls a server's feed."""

import os
import subprocess
from contextlib import contextmanager

from tests.live import free_port


@contextmanager
def traefik_for(live, entry_points, poll_every="100ms"):
    """`entry_points` has the transport of each, by name. It gives their addresses."""
    addresses = {name: f"127.0.0.1:{free_port()}" for name in entry_points}
    url, token = ((live.state / name).read_text().strip() for name in ("url", "token"))
    options = {
        "global.checkNewVersion": "false",
        "global.sendAnonymousUsage": "false",
        "providers.providersThrottleDuration": "10ms",
        "providers.http.endpoint": f"{url}/v1/traefik",
        "providers.http.pollInterval": poll_every,
        "providers.http.headers.Authorization": f"Bearer {token}",
    }
    for name, transport in entry_points.items():
        options[f"entryPoints.{name}.address"] = f"{addresses[name]}/{transport}"
    command = ["traefik", *(f"--{key}={value}" for key, value in options.items())]
    with subprocess.Popen(command, cwd=live.folder, env={"PATH": os.environ["PATH"]}) as traefik:
        try:
            yield addresses
        finally:
            traefik.kill()
