"""Places in a state folder, and beside it, that several packages must agree on."""

from pathlib import Path

SYSTEM_STATE = Path("/var/lib/tidecell/state")
API_SOCKET, LOGIN_SOCKET = "api", "login"
PROGRESS_FILE = "commits"  # A running server writes it about once a minute, or more often.


def beside_state(state: Path) -> Path:
    """Where a server and the other accounts on its machine meet."""
    return state.with_name(f"{state.name}.open")


def home_in(state: Path, workload: int) -> Path:
    """The folder of a job's or a service's own files, such as its log."""
    return state / "jobs" / str(workload)
