"""What all the replicas of a gang must agree on, whichever server launches each of them."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from tidecell.backends.ray.links import GoneError, Link
from tidecell.messages.actions import Launch
from tidecell.messages.records import WorkloadRecord
from tidecell.specs.places import home_in

Place = tuple[str, int, str]  # A role, an index and a node.
Gang = dict[Place, str | None]  # With the address of each replica that has started.

_PATIENCE = 10.0


def gang_of(record: WorkloadRecord) -> Gang:
    return {(r.role, r.index, r.node): r.address for r in record.replicas if not r.outcome}


class Gangs:
    """The ports and the rendezvous of each gang."""

    def __init__(self, folder: Path, link: Callable[[str], Link]) -> None:
        self._folder = folder
        self._link = link
        self._numbering = WeakValueDictionary[int, asyncio.Lock]()

    async def ports(self, launch: Launch, gang: Gang) -> dict[Place, int]:
        """The store has those of the replicas that have started, and a file keeps the rest."""
        file = home_in(self._folder, launch.workload) / "ports.json"
        lock = self._numbering.setdefault(launch.workload, asyncio.Lock())
        async with lock:
            kept: dict[str, int] = {}
            with suppress(FileNotFoundError, ValueError):
                kept = json.loads(file.read_bytes())
            keys = {place: f"{launch.restarts} {place}" for place in sorted(gang)}
            new: dict[str, list[str]] = {}
            for place, key in keys.items():
                if address := gang[place]:
                    kept[key] = int(address.rpartition(":")[2])
                elif key not in kept:
                    new.setdefault(place[2], []).append(key)
            calls = (self._link(node).call("ports", len(own)) for node, own in new.items())
            for own, ports in zip(new.values(), await asyncio.gather(*calls), strict=True):
                kept |= dict(zip(own, ports, strict=True))
            if new:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps({key: kept[key] for key in keys.values()}))
        return {place: kept[key] for place, key in keys.items()}

    async def joining(self, launch: Launch, gang: Gang) -> dict[str, str]:
        """The variables by which the replicas that have started met, as their nodes noted them."""
        if launch.job.needs_rendezvous or launch.job.ray:
            for node in {node for (*_, node), address in gang.items() if address}:
                with suppress(GoneError, TimeoutError):
                    asking = self._link(node).call("joining", launch.workload, launch.restarts)
                    if found := await asyncio.wait_for(asking, _PATIENCE):
                        return dict(found)
        return {}
