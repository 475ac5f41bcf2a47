"""Which jobs `tidecell get jobs` lists, and in what order."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidecell.cli.terminal import Data
from tidecell.messages.states import FINISHED, State
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.client import Client

RECENT = 20  # So many finished jobs are in a table that asks for no more.
_MOST_RECENT = 1000
_ORDER = (State.RUNNING, State.STARTING, State.STOPPING, State.WAITING)


@dataclass(slots=True)
class JobList:
    """The jobs that pass some filters."""

    client: "Client"
    name: str | None
    tenant: str | None
    states: list[State]
    user: str | None

    def every(self) -> list[Data]:
        """Oldest first."""
        return self._ask(self.states)

    def for_table(self, whole: bool) -> tuple[list[Data], bool]:
        """Running jobs, waiting ones, and then those that finished last; and if there are more."""
        if whole or self.name or self.states:
            return sorted(self.every(), key=_place), False
        unfinished, recent = self._ask(_ORDER), self._ask((), RECENT + 1)
        # One that finishes between the two questions is in both answers.
        jobs = {each["id"]: each for each in (*unfinished, *recent[:RECENT])}
        return sorted(jobs.values(), key=_place), len(recent) > RECENT

    def since(self, seen: dict[object, Data]) -> list[Data]:
        """The unfinished jobs, and all that have finished or stopped passing since those seen."""
        states = [each for each in _ORDER if each in self.states or not self.states]
        jobs = {each["id"]: each for each in (self._ask(states) if states else ())}
        latest = max((each["finished_at"] or 0.0 for each in seen.values()), default=0.0)
        for count in (RECENT, _MOST_RECENT):
            recent = self._ask(self.states, count)
            if len(recent) < count or recent[-1]["finished_at"] <= latest:
                break
        jobs |= {each["id"]: each for each in reversed(recent) if each["finished_at"] >= latest}
        for old in seen.values():
            if old["state"] in states and old["id"] not in jobs:
                with suppress(InputError):  # It has been deleted.
                    jobs[old["id"]] = self.client.jobs(old["id"], usage=True)[0]
        return list(jobs.values())

    def _ask(self, states: Iterable[State], recent: int | None = None) -> list[Data]:
        client, user = self.client, self.user
        return client.jobs(self.name, self.tenant, states, user=user, recent=recent, usage=True)


def _place(job: Data) -> tuple[int, float]:
    if job["state"] in FINISHED:
        return len(_ORDER), -(job["finished_at"] or 0.0)
    return _ORDER.index(job["state"]), job["id"]
