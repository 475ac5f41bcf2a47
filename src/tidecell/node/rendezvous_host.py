"""Keeping a rendezvous running on this machine for each elastic job that needs one."""

import sys
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from secrets import token_hex

from tidecell.node.ports import Ports
from tidecell.node.runs import Order, Runs

_SCRIPT = str(files("tidecell.node") / "rendezvous.py")


class RendezvousHost:
    """Build it inside the event loop. They are supervised, and so outlive the server."""

    def __init__(self, folder: Path, host: str, ports: Ports) -> None:
        self._host = host
        self._ports = ports
        self._runs = Runs(folder, lambda _: None, lambda end: self._runs.release(end.attempt))
        self._runs.survey()

    def address_for(self, workload: int, log: Path) -> str:
        """Raises OSError if the machine cannot start one."""
        for name in self._runs.names():
            if name.startswith(f"{workload}@") and (address := self._runs.address_of(name)):
                return address
        port = self._ports.free()
        command = (sys.executable, "-I", "-S", _SCRIPT, self._host, str(port))
        log.parent.mkdir(parents=True, exist_ok=True)
        order = Order(command, "/", {}, log, "rendezvous", address=f"{self._host}:{port}")
        # The suffix tells it from an earlier one that has yet to die.
        self._runs.start(f"{workload}@{token_hex(4)}", order)
        return f"{self._host}:{port}"

    def keep_for(self, attempts: Iterable[str]) -> None:
        """End those of the jobs that have none of these attempts."""
        if names := self._runs.names():
            running = {attempt.partition(".")[0] for attempt in attempts}
            for name in names:
                if name.partition("@")[0] not in running:
                    self._runs.release(name)

    def close(self) -> None:
        self._runs.close()
