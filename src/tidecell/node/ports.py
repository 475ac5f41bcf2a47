"""Ports on which a job's replicas can listen for each other."""

import errno
import json
import random
import socket
from itertools import cycle, islice
from pathlib import Path

HOST = "127.0.0.1"
# Both lie below the range from which the kernel numbers outgoing connections.
FOR_THE_GATEWAY, FOR_REPLICAS = range(12000, 20000), range(20000, 32000)


class Ports:
    """The ports that are assigned on this machine."""

    def __init__(self, span: range = FOR_REPLICAS, host: str = HOST) -> None:
        self._host = host
        self._span = span
        # Taken in turn, since a port that was handed out may not be bound yet.
        self._next = islice(cycle(span), random.randrange(len(span)), None)

    def assign(self, file: Path, start: int, counts: dict[str, int]) -> dict[str, list[int]]:
        """At least so many ports for each role. `file` keeps them for this start of the job."""
        try:
            kept = json.loads(file.read_text())
        except (FileNotFoundError, ValueError):
            kept = {}
        ports: dict[str, list[int]] = kept["ports"] if kept.get("start") == start else {}
        missing = {role: count - len(ports.setdefault(role, [])) for role, count in counts.items()}
        if any(count > 0 for count in missing.values()):
            for role, count in missing.items():
                ports[role] += [self.free() for _ in range(count)]
            file.write_text(json.dumps({"start": start, "ports": ports}))
        return ports

    def free(self) -> int:
        for port in islice(self._next, len(self._span)):
            with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
                try:
                    tcp.bind((self._host, port))
                    udp.bind((self._host, port))
                except OSError:
                    continue
            return port
        raise OSError(errno.EADDRINUSE, f"no port from {self._span[0]} to {self._span[-1]} is free")
