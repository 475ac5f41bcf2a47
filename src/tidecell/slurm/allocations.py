"""Nodes that are held for `salloc`, or for `srun` outside a job, for as long as that runs."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import NamedTemporaryFile

from tidecell.client.errors import ServerError
from tidecell.slurm import credentials
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Options
from tidecell.slurm.jobs import Job, JobId, find_jobs
from tidecell.slurm.program import say
from tidecell.slurm.running.wire import Agents, BrokenError
from tidecell.slurm.submitting import Submission
from tidecell.specs.errors import InputError

_TIME_TO_LISTEN = 60.0
_FOR_A_RESTART = 3600.0


@dataclass(slots=True)
class Allocation:
    """The job ends with `code`."""

    id: int
    variables: dict[str, str]
    code: int = 1


@contextmanager
def allocated(options: Options, name: str) -> Iterator[Allocation]:
    """The first agent ends the job when the connection to it closes, however that happens."""
    api = Api()
    submission = Submission(api, options, name, is_batch=False)
    id_ = submission.send()["documents"][0]["id"]
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        first = Agents(
            [_first_address(api, id_, "quiet" in options)], submission.plan.key_for(id_, 0)
        )
        wire = first.call(0, _TIME_TO_LISTEN, do="hold")
        variables = wire.answer()["variables"]
    except BaseException as error:
        with suppress(InputError, ServerError):
            Api().post("/jobs/cancel", {"jobs": [str(id_)]})
        if isinstance(error, BrokenError):
            raise InputError(
                f"job {id_} began, but {error}; `tidecell logs {id_}` may say more"
            ) from None
        raise
    with wire, NamedTemporaryFile(prefix="tidecell-") as private:
        credentials.credentials_in(os.environ)._replace(key=first.key.hex()).write_to(private)
        allocation = Allocation(id_, variables | {credentials.VARIABLE: private.name})
        try:
            yield allocation
        finally:
            with suppress(BrokenError):
                wire.send(code=allocation.code)
                wire.receive()


def pauses() -> Iterator[None]:
    """For a loop that asks the server until something has happened."""
    began = time.monotonic()
    while True:
        yield
        time.sleep(min(2.0, 0.02 + (time.monotonic() - began) / 10))


def wait_for(api: Api, id_: int) -> list[Job]:
    """Until the job, or all of the array, has finished."""
    api.patience = _FOR_A_RESTART
    unfinished = {"id": id_, "limit": 1, "state": ["waiting", "starting", "running", "stopping"]}
    for _ in pauses():
        if not api.get("/job-summaries", **unfinished)["items"]:
            break
    return find_jobs(api, [JobId(id_)])


def _first_address(api: Api, id_: int, is_quiet: bool) -> str:
    api.patience, has_waited = _FOR_A_RESTART, False
    for _ in pauses():
        job = api.get(f"/jobs/{id_}")
        if job["outcome"]:
            why = job["reason"]["message"] if job["reason"] else job["outcome"]
            raise InputError(f"Job allocation {id_} has been revoked: {why}")
        if job["state"] == "running":
            break
        if job["state"] == "waiting" and not (has_waited or is_quiet):
            say(f"job {id_} queued and waiting for resources")
            has_waited = True
    if has_waited:
        say(f"job {id_} has been allocated resources")
    return str(next(each["address"] for each in job["replicas"] if each["replica"] == 0))
