"""The shell scripts that pods carry, for images that have nothing of Tidecell's."""

from functools import cache
from importlib.resources import files

POD_VARIABLE = "TIDECELL_POD"  # The hook knows its container's processes by this.


def pre_stop_command(pod_name: str) -> list[str]:
    """The hook by which a stop reaches a container's programs, and not only its first process.

    In an image with no /bin/sh it fails, and the kubelet signals the first process as usual.
    """
    return ["/bin/sh", "-c", _script("pre_stop.sh"), "pre-stop", f"{POD_VARIABLE}={pod_name}"]


def fetch_command(*arguments: str) -> tuple[str, ...]:
    """The first lines of `fetch.sh` name the arguments."""
    return "/bin/sh", "-c", _script("fetch.sh"), "fetch", *arguments


@cache
def _script(name: str) -> str:
    """Without comments or indentation, since every pod carries it."""
    lines = (files(__package__) / name).read_text().splitlines()
    return "\n".join(line for line in map(str.strip, lines) if line and not line.startswith("#"))
