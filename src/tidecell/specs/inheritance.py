"""What a command inherits from its shell besides variables: its umask, group, niceness and limits.

These travel in one variable of the submitter's environment, and so are stored and sent with it.
"""

import os
import re
from pathlib import Path

VARIABLE = "TIDECELL_INHERITED"

_LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "stack")
_SETTING = re.compile(rf"\b(umask|group|nice|{'|'.join(_LIMITS)})=(-1|[0-9]{{1,19}})\b")


def own_environment() -> dict[str, str]:
    """This process's variables, with that one."""
    status = Path("/proc/self/status")
    if not status.exists():
        return dict(os.environ)  # The limits of another system say nothing about Linux's.
    import resource

    # It is read here because `os.umask` would change it for a moment, under other threads too.
    umask = int(status.read_bytes().partition(b"\nUmask:")[2].split()[0], 8)
    settings = {"umask": umask, "group": os.getegid(), "nice": max(0, os.nice(0))}
    for name in _LIMITS:
        settings[name] = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0]
    return os.environ | {VARIABLE: " ".join(f"{name}={value}" for name, value in settings.items())}


def decoded(value: object) -> dict[str, int]:
    return {name: int(number) for name, number in _SETTING.findall(str(value))}
