"""`tidecell.Client`."""

import json
import os
import time
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tidecell.client.connection import Connection, patiently
from tidecell.client.following import following
from tidecell.client.governing import Data, Governing
from tidecell.client.grants import Grant, grant_job
from tidecell.client.mapping import Mapper
from tidecell.client.requests import as_data, body_of, job_of, kind_of, segment
from tidecell.messages.states import FINISHED
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.specs import AnyDocument

Reference = int | str
T = TypeVar("T", bound="AnyDocument")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.4


class Client(Governing):
    """A Tidecell server. Answers are the API's own objects, as dictionaries.

    With no arguments it finds the server as the command line does. A job is referred to by its id,
    `NAME` or `TENANT/NAME`. Bad input raises InputError, and a server at fault ServerError.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        state: str | os.PathLike[str] | None = None,
        ca: str | None = None,
    ) -> None:
        self._server = Connection(url, token, state, ca)
        self._takes_archives: bool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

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

    def map(
        self,
        command: str | Sequence[str],
        inputs: Iterable[object],
        *,
        batch: int | None = None,
        in_flight: int = 16,
        **fields: Any,
    ) -> Iterator[Data]:
        """Run a command once for each input, which takes the place of `{}` or else comes last.

        It yields each one's `input`, `exit_code`, `stdout` and `job`, in order. A job runs `batch`
        inputs in turn: by default as many as take about ten seconds. At most `in_flight` jobs are
        submitted and not yet read. Closing the iterator cancels those.
        """
        (job,) = self._uploaded([job_of(command, fields)])
        shared = fields | {"name": job.name, "archive": job.archive}
        return iter(Mapper(self, command, inputs, batch, in_flight, shared))

    def placement_group(
        self,
        bundles: Sequence[Mapping[str, float]],
        strategy: str = "PACK",
        *,
        up_to: int | None = None,
        on_grow: Callable[[Any], None] | None = None,
        on_shrink: Callable[[Any], None] | None = None,
        **fields: Any,
    ) -> Grant:
        """Ask for a Ray placement group, from a Ray driver. `fields` are a job's.

        With `up_to`, further bundles like the last come and go, each as a group of its own.
        `on_grow` is given each group that comes, and `on_shrink` each that is about to go.
        """
        job = grant_job(bundles, strategy, up_to, fields)
        receipt = self._server.request("POST", "/jobs", json.dumps({"job": as_data(job)}).encode())
        return Grant(self, receipt["documents"][0]["id"], on_grow, on_shrink)

    def dry_run(self, command: str | Sequence[str] | None = None, **fields: Any) -> Data:
        """What `submit` would start, move and stop, and why the job would wait."""
        body = body_of(dry_run=True, job=as_data(job_of(command, fields)))
        return self._server.request("POST", "/jobs", body)

    def apply(self, *paths: str | os.PathLike[str], dry_run: bool = False) -> Data:
        """Apply all the documents in some files and folders, or none."""
        from tidecell.specs.files import read_documents

        documents = read_documents(map(Path, paths))
        try:
            stated = [as_data(each) for each in self._uploaded(documents.items)]
            body = body_of(dry_run=dry_run, documents=stated)
            return self._server.request("POST", "/apply", body)
        except InputError as error:
            raise documents.locate(error) from None

    def delete(self, kind: str, name: Reference, dry_run: bool = False) -> Data:
        """Delete a document, without asking. A workload is stopped first.

        For a workload, the answer's `removes` says what goes with it, such as its checkpoints.
        """
        kind = kind_of(kind)
        if kind in ("Service", "Function"):
            if (service := self.service(name))["kind"] != kind:
                raise InputError(f"{service['name']} is a {service['kind']}, not a {kind}")
            removes = self._ask("GET", service["id"], "/deletion", "services")["removes"]
            if not dry_run:
                self._ask("DELETE", service["id"], under="services")
                pauses = _pauses()
                while self.services(service["id"]):
                    time.sleep(next(pauses))
            return _deletion(service["kind"], [service], dry_run) | {"removes": removes}
        if kind == "QuotaRequest":
            found = self._on_request("GET" if dry_run else "DELETE", str(name))
            return _deletion(kind, [found], dry_run)
        if kind == "Event" and dry_run:
            return _deletion(kind, [self.event(str(name))], dry_run)
        if kind != "Job":
            path = "/events" if kind == "Event" else f"/documents/{kind}"
            return self._server.request("DELETE", f"{path}/{segment(str(name))}", dry_run=dry_run)
        jobs = self.jobs(name)
        # This also refuses another user's job, before it is cancelled.
        removes = self._ask("GET", name, "/deletion")["removes"]
        if any(each["state"] not in FINISHED for each in jobs):
            removes.insert(0, "its unfinished run, which is cancelled")
        if not dry_run:
            self.cancel(name)
            self.wait(name)
            self._ask("DELETE", name)
        return _deletion(kind, jobs, dry_run) | {"removes": removes}

    def jobs(
        self, job: Reference | None = None, tenant: str | None = None, states: Iterable[str] = ()
    ) -> list[Data]:
        """All jobs, or those that a name stands for, oldest first."""
        wanted = [states] if isinstance(states, str) else list(states)
        return list(self._server.pages("/jobs", name=job, tenant=tenant, state=wanted))

    def job(self, job: Reference) -> Data:
        return self._ask("GET", job)

    def why(self, workload: Reference) -> Data:
        return self._server.request("GET", f"{self._path_of(workload)}/why")

    def cancel(self, job: Reference) -> list[int]:
        """The ids of the jobs that had not finished."""
        return list(self._ask("POST", job, "/cancel")["jobs"])

    def wait(self, job: Reference, timeout: float | None = None) -> list[Data]:
        """The job, or each job of an array, once finished. Raises TimeoutError if it is late."""
        until = None if timeout is None else time.monotonic() + timeout
        finished = []
        for each in self.jobs(job):
            pauses = _pauses()
            while each["state"] not in FINISHED:
                if until is not None and time.monotonic() >= until:
                    raise TimeoutError(f"{each['name']} ({each['id']}) is still {each['state']}")
                time.sleep(next(pauses))
                each = self._server.poll("/jobs", until, name=each["id"])["items"][0]
            finished.append(each)
        return finished

    def logs(self, workload: Reference) -> str:
        """What a job or service has written so far, on both streams."""
        return b"".join(each["data"] for each in self.output(workload)).decode(errors="replace")

    def follower(self) -> AbstractContextManager[str]:
        """A key for `submit` and `output`. In `with`, what it has yet to read is not trimmed."""
        return following(self._server)

    def output(
        self,
        workload: Reference,
        follow: bool = False,
        decisions: bool = False,
        follower: str | None = None,
    ) -> Iterator[Data]:
        """Pieces of output, each with `role`, `replica`, `stream`, `gap` and the bytes as `data`.

        `follow` goes on until it has finished. `decisions` mixes those in, without `data`.
        """
        if follow and not follower:
            self._path_of(workload)  # With no server to begin with, it does not wait for one.
            with self.follower() as own:
                yield from self.output(workload, follow, decisions, own)
            return
        until = None if follower else 0.0
        path, poll = patiently(lambda: self._path_of(workload), until), self._server.poll
        cursor, last_told, pauses = 0, 0, _pauses()
        while True:
            page = poll(f"{path}/logs", until, cursor=cursor, follower=follower)
            told = poll(f"{path}/decisions", until, cursor=last_told) if decisions else {}
            for decision in told.get("items", ()):
                last_told = decision["id"]
                yield decision
            for piece in page["items"]:
                yield piece | {"data": b64decode(piece["data"])}
            cursor = page["next"]
            if page["more"] or told.get("next"):
                continue
            if page["complete"] or not follow:
                return
            pauses = _pauses() if page["items"] else pauses
            time.sleep(next(pauses))

    def cp(
        self,
        job: Reference,
        path: str | os.PathLike[str],
        destination: str | os.PathLike[str],
        *,
        checkpoint: bool = False,
        role: str | None = None,
        replica: int | None = None,
    ) -> Data:
        """Fetch a file or folder from a job's folder, or else from its checkpoint folder.

        The answer has the local `path`, counts of `files` and `bytes`, `notes`, and in `missing`
        whatever could not be fetched.
        """
        from tidecell.client.downloads import download

        query = {"checkpoint": checkpoint, "role": role, "replica": replica}
        source = os.fspath(path) or "."
        return download(self._server, self.jobs(job), os.fspath(destination), path=source, **query)

    def decisions(self, workload: Reference | None = None) -> list[Data]:
        """The story of one job or service, or every decision and notice."""
        under = "" if workload is None else self._path_of(workload)
        return list(self._server.pages(f"{under}/decisions"))

    def services(self, service: Reference | None = None) -> list[Data]:
        """All services and functions, or those of a name."""
        return list(self._server.pages("/services", name=service))

    def service(self, service: Reference) -> Data:
        return self._ask("GET", service, under="services")

    def resolve(self, service: Reference) -> list[Data]:
        """The endpoints that are ready, each with its `address` and `weight`."""
        return list(self._server.pages(f"/services/{self.service(service)['id']}/endpoints"))

    def scale(self, service: Reference, replicas: int) -> Data:
        return self._ask("POST", service, "/scale", "services", {"replicas": replicas})

    def import_history(self, service: Reference, samples: Iterable[tuple[float, float]]) -> Data:
        """Teach its forecast from Unix times, each with the load until the next."""
        return self._ask("POST", service, "/history", "services", {"samples": list(samples)})

    def events(self) -> list[Data]:
        return list(self._server.pages("/events"))

    def event(self, name: str) -> Data:
        """An event with its plan, or the one suggested for it."""
        return self._server.request("GET", f"/events/{segment(name)}")

    def approve(self, event: str, replicas: Mapping[str, int] | None = None) -> Data:
        """Book an event's seats. `replicas` overrules its plan for some services."""
        body = json.dumps({"replicas": dict(replicas or {})}).encode()
        return self._server.request("POST", f"/events/{segment(event)}/approve", body)

    def review(self, event: str, back: int = 0) -> Data:
        """How its latest occurrence went, or the one so many before."""
        return self._server.request("GET", f"/events/{segment(event)}/review", back=back)

    def documents(self, kind: str) -> list[Data]:
        """The documents in force of a kind that describes the cluster."""
        return list(self._server.pages(f"/documents/{kind_of(kind)}"))

    def nodes(self) -> list[Data]:
        return list(self._server.pages("/nodes"))

    def signals(self, node: str) -> Data:
        """The node's latest sample. A signal that is missing is None."""
        return self._server.request("GET", f"/nodes/{segment(node)}/signals")

    def checks(self, node: str) -> list[Data]:
        """What the node can and cannot enforce and measure."""
        return list(self._server.pages(f"/nodes/{segment(node)}/checks"))

    def tenants(self) -> list[Data]:
        return list(self._server.pages("/tenants"))

    def queue(self, limit: int | None = None) -> list[Data]:
        """The jobs that wait, in order."""
        return list(islice(self._server.pages("/queue"), limit))

    def status(self) -> Data:
        return self._server.request("GET", "/status")

    def cordon(self, node: str) -> Data:
        return self._server.request("POST", f"/nodes/{segment(node)}/cordon")

    def uncordon(self, node: str) -> Data:
        return self._server.request("POST", f"/nodes/{segment(node)}/uncordon")

    def drain(self, node: str) -> Data:
        return self._server.request("POST", f"/nodes/{segment(node)}/drain")

    def mark(self, node: str, broken: bool, gpus: Iterable[int] = ()) -> Data:
        """Mark a node, or some of its GPUs, as broken or as mended."""
        body = json.dumps({"broken": broken, "gpus": list(gpus)}).encode()
        return self._server.request("POST", f"/nodes/{segment(node)}/health", body)

    def pause(self) -> Data:
        return self._server.request("POST", "/pause")

    def resume(self) -> Data:
        return self._server.request("POST", "/resume")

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
        content = None if body is None else json.dumps(body).encode()
        path = f"/{under}/{segment(name)}{action}"
        return self._server.request(method, path, content, tenant=tenant or None)

    def _path_of(self, workload: Reference) -> str:
        """A service is unfinished, so it is later than any job that had its name."""
        if self.services(workload):
            return f"/services/{self.service(workload)['id']}"
        return f"/jobs/{self.job(workload)['id']}"


def _deletion(kind: str, deleted: list[Data], dry_run: bool) -> Data:
    shared = {"kind": kind, "result": "deleted", "count": 1}
    receipts = [
        shared | {key: each.get(key) for key in ("id", "name", "tenant")} for each in deleted
    ]
    return {"documents": receipts, "warnings": [], "dry_run": dry_run, "plan": [], "waits": []}


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)
