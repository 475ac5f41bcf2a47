"""What the tests of takeover share."""

from contextlib import suppress

from tests.live import PATIENCE
from tidecell import ServerError


def stand_by(server, *arguments):
    """Start it, and wait until it says that another leads."""
    server.start_until("standby", *arguments)


def leads(server):
    assert server.server.poll() is None, server.printed()
    with suppress(ServerError):
        return bool(server.client.status())
    return False


def assert_deposed(server):
    assert server.server.wait(PATIENCE) == 1
    assert "another server has taken over" in server.printed()
    assert "Traceback" not in server.printed()
