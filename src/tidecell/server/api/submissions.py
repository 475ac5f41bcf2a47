"""Turning job documents into the core's submissions: checks, ids and dependencies."""

from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tidecell.messages.dependencies import Awaited, Expectations
from tidecell.messages.inputs import Submission
from tidecell.messages.mentions import suggest_tenant
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.server.api.names import find_jobs
from tidecell.specs import Configuration, Job
from tidecell.store import UNFINISHED, UNSUCCESSFUL, Store

MAX_JOBS = 200_000
MAX_DEPENDENCIES = 2_000_000


class Numbered(NamedTuple):
    """A document with its jobs' ids, and those of the unfinished jobs that they run after."""

    job: Job
    ids: range
    after: tuple[int, ...]
    expects: Expectations | None

    def submissions(self, part: range | None = None) -> list[Submission]:
        ids, array = part or self.ids, self.job.name if self.job.array else None
        members = self.job.members(slice(ids.start - self.ids.start, ids.stop - self.ids.start))
        return [
            Submission(id_, member, self.after, array, index, expects=self.expects)
            for id_, (index, member) in zip(ids, members, strict=True)
        ]


def check_job(job: Job, configuration: Configuration, kind: str = "Job") -> None:
    """What a live job, or a service's replica, needs beyond what the core asks of it."""
    if not (job.command or job.image or job.driver):
        for name, role in job.all_roles().items():
            if not (role.command or role.image):
                who = f"role {name} of {job.name}" if job.roles else job.name
                raise _refusal(job, "no_command", f"{who} needs a command", kind)
    if job.workdir is not None and not job.workdir.startswith("/"):
        raise _refusal(job, "relative_workdir", f"the workdir of {job.name} must be absolute", kind)
    if not configuration.allows_tenant(job.tenant):
        known = configuration.tenant_names()
        message = f"there is no tenant {job.tenant!r}{suggest_tenant(job.tenant, known)}"
        raise _refusal(job, "unknown_tenant", message, kind)


def number(jobs: list[Job], store: Store, last_id: int, scope: str = "") -> list[Numbered]:
    """Each document with its ids, in an order that puts dependencies first."""
    if sum(job.size for job in jobs) > MAX_JOBS:
        raise RefusedError(Reason("too_many_jobs", f"submit at most {MAX_JOBS:,} jobs at once"))
    peers = _Peers(jobs)
    ids: dict[int, range] = {}
    numbered, dependencies = [], 0
    for position in peers.in_order():
        job = jobs[position]
        ids[position] = range(last_id + 1, last_id + 1 + job.size)
        last_id = ids[position][-1]
        if job.array_limit and not job.array:
            raise _refusal(job, "bad_input", f"{job.name} has an array_limit, and is no array")
        needs: list[tuple[str, Sequence[int]]] = []
        for key, reference in job.dependencies:
            peer = peers.find(job, reference)
            own = (key, ids[peer[0]][peer[1]]) if peer else None
            needs.append(own or need_of(job, key, reference, store, scope))
        dependencies += sum(len(needed) for _, needed in needs) * len(ids[position])
        if dependencies > MAX_DEPENDENCIES:
            message = f"that is over {MAX_DEPENDENCIES:,} dependencies; put one job between arrays"
            raise _refusal(job, "too_many_dependencies", message)
        numbered.append(Numbered(job, ids[position], *Awaited.of(needs)))
    return numbered


class _Peers:
    """The jobs of one request, which may name each other in any order."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._named: dict[str, dict[str, tuple[int, slice]]] = {}
        wanted = {name.rpartition("/")[2] for job in jobs for _, name in job.dependencies}
        for position, job in enumerate(jobs) if wanted else ():
            parts = [(n, slice(i, i + 1)) for i, n in enumerate(job.member_names()) if n in wanted]
            for name, part in [*parts, (job.name, slice(None))]:
                if name in wanted:
                    self._named.setdefault(name, {})[job.tenant] = position, part

    def find(self, job: Job, reference: str) -> tuple[int, slice] | None:
        """The document that `job` means, and which of its members."""
        tenant, _, name = reference.rpartition("/")
        found = self._named.get(name, {})
        if tenant or job.tenant in found:
            return found.get(tenant or job.tenant)
        if len(found) > 1:
            candidates = ", ".join(f"{each}/{name}" for each in sorted(found))
            raise _refusal(job, "ambiguous", f"after: {name!r} could be any of {candidates}")
        return next(iter(found.values()), None)

    def in_order(self) -> list[int]:
        if not any(job.dependencies for job in self._jobs):
            return list(range(len(self._jobs)))
        sorter = TopologicalSorter[int](dict.fromkeys(range(len(self._jobs)), ()))
        for position, job in enumerate(self._jobs):
            peers = (self.find(job, name) for _, name in job.dependencies)
            sorter.add(position, *(peer[0] for peer in peers if peer))
        try:
            return list(sorter.static_order())
        except CycleError as error:
            cycle = [self._jobs[position] for position in reversed(error.args[1])]
            message = f"these would wait for ever: {' after '.join(job.name for job in cycle)}"
            raise _refusal(cycle[0], "dependency_cycle", message) from None


def need_of(job: Job, key: str, reference: str, store: Store, scope: str) -> tuple[str, list[int]]:
    """The unfinished jobs that a name stands for, and the key that says what is needed of them."""
    try:
        named = find_jobs(store, reference, job.tenant, scope)
    except RefusedError as error:
        raise _refusal(job, "unknown_job", f"{key}: {error}") from None
    unfinished = store.ids_of(replace(named, states=UNFINISHED))
    for record in store.jobs(replace(named, states=UNSUCCESSFUL), limit=1):
        if key != "after":
            return "after_any" if key == "after_failure" else key, unfinished
        message = (
            f"{job.name} runs after {record.job.name} ({record.id}), "
            f"which has already ended as {record.state}"
        )
        raise _refusal(job, "dependency_failed", message)
    if key == "after_failure" and not unfinished:
        message = f"{job.name} runs only after a failure of {reference}, which has succeeded"
        raise _refusal(job, "dependency_failed", message)
    return key, unfinished


def _refusal(job: Job, code: str, message: str, kind: str = "Job") -> RefusedError:
    return RefusedError(Reason(code, message), (kind, job.name))
