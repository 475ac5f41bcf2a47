"""Where a server and the other accounts on its machine meet."""

from pathlib import Path

SYSTEM_STATE = Path("/var/lib/tidecell/state")
API_SOCKET, LOGIN_SOCKET = "api", "login"


def beside_state(state: Path) -> Path:
    return state.with_name(f"{state.name}.open")
