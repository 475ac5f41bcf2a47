"""`scancel`: cancel jobs, or signal their tasks."""

import os
import signal

from tidecell.slurm.amounts import parse_signal
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Grammar, Options
from tidecell.slurm.hardware import hosts_in
from tidecell.slurm.jobs import (
    UNFINISHED,
    Job,
    JobId,
    change_jobs,
    find_jobs,
    narrowed,
    own_account,
    own_job,
    parse_ids,
    parse_states,
)
from tidecell.slurm.plans import AGENT
from tidecell.slurm.program import say
from tidecell.specs.errors import InputError

_FILTERS = ("account", "name", "partition", "qos", "wckey")
_GRAMMAR = Grammar(
    "scancel [OPTIONS] [JOB_ID[_INDEX][.STEP]]...",
    """A/account= b/batch M/clusters= ctld f/full H/hurry me n/name|jobname= w/nodelist=
    p/partition= q/qos= Q/quiet s/signal= t/state= u/user= v/verbose wckey=""",
    "i/interactive R/reservation= sibling=",
)


def main(arguments: list[str]) -> int:
    options, words = _GRAMMAR.parse(arguments, mixed=True)
    options.fill_from_variables(
        "SCANCEL_", f"batch full interactive state user {' '.join(_FILTERS)}"
    )
    _GRAMMAR.check_supported(options)
    ids, api = parse_ids(words), Api()
    number = options.read("signal", parse_signal)
    # An empty filter, as from a variable that is not set, must not come to mean every job.
    for name in (*_FILTERS, "nodelist", "state", "user"):
        if name in options and not options.listed(name):
            raise InputError(f"--{name} is empty")
    if not (ids or options.keys() & {*_FILTERS, "me", "nodelist", "state", "user"}):
        raise InputError("No job identification provided")
    found = _unfinished(api, options, ids)
    jobs, code = _chosen(found, options), 0
    for id_ in ids if "quiet" not in options else ():
        if not any(map(id_.covers, jobs)) and not find_jobs(api, [id_]):
            say(f"error: Kill job error on job id {id_.number}: Invalid job id specified")
            code = 1
    whole = [each for each in ids if each.step is None]
    doomed = [job for job in jobs if not ids or any(each.covers(job) for each in whole)]
    scope = "all" if "full" in options else "shell" if "batch" in options else "steps"
    signals = [
        (job, number or signal.SIGKILL, "shell" if each.step == "batch" else each.step)
        for each in ids
        for job in jobs
        if each.step and each.covers(job)
    ]
    if number is None or (number == signal.SIGKILL and scope == "steps"):
        arrays = {job["array_id"] for job in doomed} - {None}
        arrays &= {each.number for each in whole if each.indexes is None} if ids else arrays
        spared = {job["array_id"] for job in {*found} - {*doomed}}
        change_jobs(api, "cancel", doomed, arrays - spared)
    else:
        signals += [(job, number, scope) for job in doomed]
    for job, each, to in signals:
        if job.state == "RUNNING":
            _signal(job, each, str(to))
        elif not job["array_id"] and ids and "quiet" not in options:
            say(f"error: Kill job error on job id {job.id}: it is {job.state}")
            code = 1
    return code


def _unfinished(api: Api, options: Options, ids: list[JobId]) -> list[Job]:
    """As in Slurm, filters alone choose among the caller's own jobs, unless that is an admin."""
    is_open = ids or api.user["role"] == "admin"
    users = options.listed("user") or ([] if is_open and "me" not in options else [own_account()])
    return find_jobs(api, ids or None, users, state=UNFINISHED)


def _chosen(jobs: list[Job], options: Options) -> list[Job]:
    return narrowed(
        jobs,
        state=parse_states(options.listed("state")),
        nodes=options.read("nodelist", hosts_in) or (),
        **{name: options.listed(name) for name in _FILTERS},
    )


def _signal(job: Job, number: int, to: str) -> None:
    """Its agents take orders only from inside the job, where their key is."""
    from tidecell.client.client import Client
    from tidecell.slurm.running.wire import Agents

    if not job.note("user"):
        raise InputError(f"job {job.id} is a native one; signal it with `tidecell exec`")
    if job["id"] == own_job() and (agents := Agents.named_in(os.environ)):
        agents.tell(do="signal", number=number, to=int(to) if to.isdecimal() else to)
        return
    with Client() as client:
        result = client.exec(job["id"], f"{AGENT} {number:d} {to}")
    if result["exit_code"]:
        raise InputError(f"some nodes of job {job.id} did not get the signal")
