"""`tidecell.Client`."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self

from tidecell.client.changing import Changing
from tidecell.client.connection import Connection
from tidecell.client.entering import Entering
from tidecell.client.governing import Data, Governing
from tidecell.client.grants import Grant, grant_job
from tidecell.client.mapping import Mapper
from tidecell.client.requests import as_data, body_of, job_of, kind_of, segment
from tidecell.client.workloads import Reference, growing_pauses
from tidecell.messages.states import FINISHED
from tidecell.specs import InputError


class Client(Entering, Changing, Governing):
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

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
        receipt = self._server.request("POST", "/jobs", {"job": as_data(job)})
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
                pauses = growing_pauses()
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

    def resolve(self, service: Reference) -> list[Data]:
        """The endpoints that are ready, each with its `address` and `weight`."""
        return list(self._server.pages(f"/services/{self.service(service)['id']}/endpoints"))

    def scale(self, service: Reference, replicas: int) -> Data:
        return self._ask("POST", service, "/scale", "services", {"replicas": replicas})

    def start_session(self, service: Reference, max_length: float | str | None = None) -> Data:
        """Take a place on a replica. The answer has its `id`, `host` and `port`.

        It raises InputError if no place is free.
        """
        body = {"service": str(service), "max_length": max_length}
        return self._server.request("POST", "/sessions", body)

    def end_session(self, session: str) -> Data:
        return self._server.request("DELETE", f"/sessions/{segment(session)}")

    def sessions(self, service: Reference) -> list[Data]:
        return list(self._server.pages("/sessions", service=service))

    def import_history(self, service: Reference, samples: Iterable[tuple[float, float]]) -> Data:
        """Teach its forecast from Unix times, each with the load until the next."""
        return self._ask("POST", service, "/history", "services", {"samples": list(samples)})

    def events(self) -> list[Data]:
        return list(self._server.pages("/events"))

    def event(self, name: str) -> Data:
        """An event with its plan, or the one suggested for it."""
        return self._server.request("GET", f"/events/{segment(name)}")

    def approve(
        self, event: str, replicas: Mapping[str, int] | None = None, digest: str | None = None
    ) -> Data:
        """Book an event's seats. `replicas` overrules its plan for some services.

        With the `digest` that `event` gave, it is refused if the event has changed since.
        """
        body = {"replicas": dict(replicas or {}), "digest": digest}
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

    def health(self, node: str) -> Data:
        """The node's faults and repairs, the jobs that failed on it, and its latest check."""
        return self._server.request("GET", f"/nodes/{segment(node)}/health")

    def tenants(self) -> list[Data]:
        return list(self._server.pages("/tenants"))

    def queue(self, limit: int | None = None) -> list[Data]:
        """The jobs that wait, in order."""
        return list(islice(self._server.pages("/queue"), limit))

    def cordon(self, node: str) -> Data:
        return self._server.request("POST", f"/nodes/{segment(node)}/cordon")

    def uncordon(self, node: str) -> Data:
        return self._server.request("POST", f"/nodes/{segment(node)}/uncordon")

    def drain(self, node: str) -> Data:
        return self._server.request("POST", f"/nodes/{segment(node)}/drain")

    def mark(self, node: str, broken: bool, gpus: Iterable[int] = ()) -> Data:
        """Mark a node, or some of its GPUs, as broken or as mended."""
        body = {"broken": broken, "gpus": list(gpus)}
        return self._server.request("POST", f"/nodes/{segment(node)}/health", body)

    def invite(self, expires: float | str = "1h") -> Data:
        """Machines join with the answer's `url`, which is secret, until its `expires_at`."""
        return self._server.request("POST", "/invitations", {"expires": expires})

    def leave(self, node: str, now: bool = False) -> Data:
        """Take out a machine that joined. While work needs it, that is refused unless `now`."""
        return self._server.request("DELETE", f"/nodes/{segment(node)}", now=now)

    def pause(self) -> Data:
        return self._server.request("POST", "/pause")

    def resume(self) -> Data:
        return self._server.request("POST", "/resume")


def _deletion(kind: str, deleted: list[Data], dry_run: bool) -> Data:
    shared = {"kind": kind, "result": "deleted", "count": 1}
    receipts = [
        shared | {key: each.get(key) for key in ("id", "name", "tenant")} for each in deleted
    ]
    return {"documents": receipts, "warnings": [], "dry_run": dry_run, "plan": [], "waits": []}
