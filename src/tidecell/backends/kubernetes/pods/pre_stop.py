"""The hook by which a stop reaches the programs in a container, and not only its first process."""

from functools import cache
from importlib.resources import files

POD_VARIABLE = "TIDECELL_POD"  # The hook knows its container's processes by this.


def pre_stop_command(pod_name: str) -> list[str]:
    """In an image with no /bin/sh it fails, and the kubelet signals the first process as usual."""
    return ["/bin/sh", "-c", _script(), "pre-stop", f"{POD_VARIABLE}={pod_name}"]


@cache
def _script() -> str:
    """Without comments or indentation, since every pod carries it."""
    lines = (files(__package__) / "pre_stop.sh").read_text().splitlines()
    return "\n".join(line for line in map(str.strip, lines) if line and not line.startswith("#"))
