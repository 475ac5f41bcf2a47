"""The client's calls that submit, follow and cancel work."""

import time
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from tidecell.client.connection import Connection, patiently
from tidecell.client.following import following
from tidecell.client.governing import Data
from tidecell.client.requests import as_data, body_of, job_of, segment, selection_of
from tidecell.messages.states import FINISHED

if TYPE_CHECKING:
    from tidecell.specs import AnyDocument

Reference = int | str
T = TypeVar("T", bound="AnyDocument")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.4


class Workloads:
    """The part of `Client` on which `map` and `placement_group` are built."""

    _server: Connection
    _takes_archives: bool | None = None

    def submit(
        self,
        command: str | Sequence[str] | None = None,
        *,
        pause: Callable[[float], None] = time.sleep,
        follower: str | None = None,
        **fields: Any,
    ) -> Data:
        """Submit a job in this process's folder and environment. The answer has its `id`.

        `fields` are a job's, and its resources'. While the tenant's queue is full it calls
        `pause` with the seconds to wait, and tries again; raise there to give up.
        """
        (job,) = self._uploaded([job_of(command, fields)])
        body = body_of(job=as_data(job))
        change = self._server.request("POST", "/jobs", body, pause, follower=follower)
        receipt: Data = change["documents"][0]
        if change["warnings"]:
            receipt["warnings"] = change["warnings"]
        return receipt | {"archive": job.archive} if job.archive else receipt

    def jobs(
        self,
        job: Reference | None = None,
        tenant: str | None = None,
        states: Iterable[str] = (),
        *,
        user: str | None = None,
        recent: int | None = None,
        usage: bool = False,
    ) -> list[Data]:
        """All jobs, or those that a name stands for, oldest first.

        `user` is who submitted them. With `recent`, it gives only so many that finished last, the
        latest first. With `usage`, each has its use against its request.
        """
        wanted = [states] if isinstance(states, str) else list(states)
        query = {"name": job, "tenant": tenant, "state": wanted, "user": user, "usage": usage}
        if recent is None:
            return list(self._server.pages("/jobs", **query))
        return list(self._server.poll("/jobs", 0, recent=True, limit=recent, **query)["items"])

    def job(self, job: Reference) -> Data:
        return self._ask("GET", job)

    def why(self, workload: Reference) -> Data:
        return self._server.request("GET", f"{self._path_of(workload)}/why")

    def cancel(
        self,
        job: Reference,
        *others: Reference,
        states: Iterable[str] = (),
        user: str | None = None,
        dry_run: bool = False,
    ) -> list[int]:
        """The ids of the jobs that had not finished. A pattern matches only one user's jobs."""
        if others or states or user or dry_run or not set("*?[").isdisjoint(str(job)):
            body = selection_of((job, *others), states, user, dry_run)
            return list(self._server.request("POST", "/jobs/cancel", body)["jobs"])
        return list(self._ask("POST", job, "/cancel")["jobs"])

    def wait(self, job: Reference, timeout: float | None = None) -> list[Data]:
        """The job, or each job of an array, once finished. Raises TimeoutError if it is late."""
        until = None if timeout is None else time.monotonic() + timeout
        finished = []
        for each in self.jobs(job):
            pauses = growing_pauses()
            while each["state"] not in FINISHED:
                if until is not None and time.monotonic() >= until:
                    raise TimeoutError(f"{each['name']} ({each['id']}) is still {each['state']}")
                time.sleep(next(pauses))
                each = self._server.poll("/jobs", until, name=each["id"])["items"][0]
            finished.append(each)
        return finished

    def logs(
        self,
        workload: Reference,
        *,
        tail: int | None = None,
        role: str | None = None,
        replica: int | None = None,
    ) -> str:
        """What a job or service has written so far, on both streams."""
        pieces = self.output(workload, tail=tail, role=role, replica=replica)
        return b"".join(each["data"] for each in pieces).decode(errors="replace")

    def follower(self) -> AbstractContextManager[str]:
        """A key for `submit` and `output`. In `with`, what it has yet to read is not trimmed."""
        return following(self._server)

    def output(
        self,
        workload: Reference,
        follow: bool = False,
        decisions: bool = False,
        follower: str | None = None,
        *,
        tail: int | None = None,
        role: str | None = None,
        replica: int | None = None,
    ) -> Iterator[Data]:
        """Pieces of output, each with `role`, `replica`, `stream`, `gap` and the bytes as `data`.

        `follow` goes on until it has finished. `decisions` mixes those in, without `data`.
        `role` and `replica` narrow it, and `tail` begins at the last so many lines of that.
        """
        whose: Data = {"role": role, "replica": replica}
        if follow and not follower:
            self._path_of(workload)  # With no server to begin with, it does not wait for one.
            with self.follower() as own:
                yield from self.output(workload, follow, decisions, own, tail=tail, **whose)
            return
        until = None if follower else 0.0
        path, poll = patiently(lambda: self._path_of(workload), until), self._server.poll
        cursor, last_told, pauses = 0, 0, growing_pauses()
        while True:
            page = poll(f"{path}/logs", until, cursor=cursor, follower=follower, tail=tail, **whose)
            told = poll(f"{path}/decisions", until, cursor=last_told) if decisions else {}
            for decision in told.get("items", ()):
                last_told = decision["id"]
                yield decision
            for piece in page["items"]:
                yield piece | {"data": b64decode(piece["data"])}
            cursor, tail = page["next"], None
            if page["more"] or told.get("next"):
                continue
            if page["complete"] or not follow:
                return
            pauses = growing_pauses() if page["items"] else pauses
            time.sleep(next(pauses))

    def decisions(self, workload: Reference | None = None) -> list[Data]:
        """The story of one job or service, or every decision and notice."""
        under = "" if workload is None else self._path_of(workload)
        return list(self._server.pages(f"{under}/decisions"))

    def services(self, service: Reference | None = None) -> list[Data]:
        """All services and functions, or those of a name."""
        return list(self._server.pages("/services", name=service))

    def service(self, service: Reference) -> Data:
        return self._ask("GET", service, under="services")

    def status(self) -> Data:
        return self._server.request("GET", "/status")

    def _uploaded(self, documents: Sequence[T]) -> Sequence[T]:
        if self._takes_archives is None:
            self._takes_archives = self.status()["takes_archives"]
        if not self._takes_archives:
            return documents
        from tidecell.client.folders import uploaded

        return uploaded(documents, self._upload)

    def _upload(self, digest: str, archive: bytes) -> None:
        if not self._server.request("GET", f"/archives/{digest}")["present"]:
            self._server.request("PUT", f"/archives/{digest}", archive)

    def _ask(
        self,
        method: str,
        workload: Reference,
        action: str = "",
        under: str = "jobs",
        body: Data | None = None,
    ) -> Data:
        tenant, _, name = str(workload).rpartition("/")
        path = f"/{under}/{segment(name)}{action}"
        return self._server.request(method, path, body, tenant=tenant or None)

    def _path_of(self, workload: Reference) -> str:
        """A service is unfinished, so it is later than any job that had its name."""
        if self.services(workload):
            return f"/services/{self.service(workload)['id']}"
        return f"/jobs/{self.job(workload)['id']}"


def growing_pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)
