"""Running under systemd: saying that the server is up, and what its work will outlive."""

import os
import pwd
import re
import socket
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from tidecell.messages.signals import Check
from tidecell.node.measuring import processes

ADVICE = (
    "run `loginctl enable-linger`, and start the server with "
    "`systemd-run --user --scope -p Delegate=yes tidecell up`"
)

_LOGIN = re.compile(r"(?m)^\d+:(?:name=systemd)?:/user\.slice/user-(\d+)\.slice/(user@|session-)")


def logout_checks(root: Path = Path("/")) -> list[Check]:
    """There is none for a process that belongs to no login."""
    user = _LOGIN.search(os.fsdecode(processes.read(f"{root}/proc/self/cgroup")))
    # A container may show its host's cgroups, and has nothing else of that systemd.
    if not (user and (root / "run/systemd/system").exists()):
        return []
    try:
        account = pwd.getpwuid(int(user[1])).pw_name
    except KeyError:
        return []
    lingers = (root / "var/lib/systemd/linger" / account).exists()
    detail = f"lingering is {'on' if lingers else 'off'} for {account}"
    if user[2] == "user@":
        works, remedy = lingers, f"run `loginctl enable-linger {account}`"
    else:
        works, remedy = not _logout_kills_sessions(), ADVICE
        detail += f", and logind {'leaves' if works else 'kills'} this session's processes"
    return [Check("Outliving a logout", works, detail if works else f"{detail}; {remedy}")]


def restart_checks(group: Path | None) -> list[Check]:
    """`group` is the cgroup of version 2 that holds the replicas' groups and the server itself."""
    if not group or group.suffix != ".service":
        return []
    detail = (
        f"systemd cannot start {group.name} again while work runs in it; use "
        "deploy/tidecell.service, or DelegateSubgroup=tidecell-server from systemd 254"
    )
    return [Check("Restarting the unit", False, detail)]


@cache
def _logout_kills_sessions() -> bool:
    ask = ["loginctl", "show-session", "--property=KillUserProcesses", "--value"]
    try:
        return subprocess.run(ask, capture_output=True, timeout=5).stdout.strip() == b"yes"
    except (OSError, subprocess.TimeoutExpired):
        return False


def notify_ready() -> None:
    """Lets `systemctl start` return. Nothing happens outside a unit of `Type=notify`."""
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", re.sub("^@", "\0", address))
