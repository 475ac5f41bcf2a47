"""`sacct`: jobs that have finished too, and their steps."""

import os
import sys
import time
from functools import partial

from tidecell.slurm import CLUSTER
from tidecell.slurm.amounts import format_size
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Grammar, Options
from tidecell.slurm.hardware import hosts_in
from tidecell.slurm.jobs import (
    Job,
    JobId,
    find_jobs,
    folding_arrays,
    narrowed,
    own_account,
    parse_ids,
    parse_states,
)
from tidecell.slurm.program import warn
from tidecell.slurm.step_rows import (
    CPU_TIMES,
    Row,
    format_cpu_time,
    has_steps,
    recorded_steps,
    shown_of,
    with_batch,
)
from tidecell.slurm.tables import Field, print_accounts
from tidecell.slurm.times import format_duration, format_limit, format_moment, parse_moment
from tidecell.specs.errors import InputError

_GRAMMAR = Grammar(
    "sacct [OPTIONS]",
    """A/accounts+ L/allclusters X/allocations a/allusers array b/brief M/clusters= delimiter=
    D/duplicates E/endtime= o/format|fields+ h/help e/helpformat j/jobs+ local l/long name+
    noconvert N/nodelist= n/noheader p/parsable P/parsable2 r/partition+ q/qos+ S/starttime=
    s/state+ u/user|uid+ units= v/verbose W/wckeys+""",
    """x/associations= B/batch-script c/completion C/constraints= env-vars f/file= F/flags=
    g/gid|group= json I/ncpus= i/nnodes= R/reason= K/timelimit-max= k/timelimit-min= T/truncate
    yaml""",
)
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = f"{_USUAL},User,QOS,NNodes,NodeList,ReqMem,AllocTRES,Submit,Start,End,Elapsed,Timelimit"
_LONG += ",NTasks,MaxRSS,AveRSS,TotalCPU"
# Slurm has these only for steps, and Tidecell measures some of them.
_OF_STEPS = """AveCPU AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize MaxDiskRead MaxDiskWrite
    MaxPages MaxRSS MaxRSSNode MaxRSSTask MaxVMSize MaxVMSizeNode MinCPU NTasks TRESUsageInAve
    TRESUsageInMax TRESUsageInTot SystemCPU TotalCPU UserCPU"""
_MOST_READ = 200  # Each job's steps take a request.


def _state(job: Job) -> str:
    return "REQUEUED" if job.state == "COMPLETING" and not job["outcome"] else job.state


def _fields(unit: str) -> list[Field[Job]]:
    """Where a shortened name could be several, it is the first."""

    def moment(key: str, job: Job) -> str:
        return format_moment(job[key], "None" if job["finished_at"] else "Unknown")

    def memory(job: Job) -> str:
        return format_size(job["memory"] * job["replicas"], unit) if job["memory"] else "0?"

    def wait(job: Job) -> str:
        until = job["started_at"] or job["finished_at"] or time.time()
        return format_duration(until - job["submitted_at"], True)

    def limit(job: Job) -> object:
        return "UNLIMITED" if job["time_limit"] is None else -int(-job["time_limit"] // 60)

    return [
        Field("JobID", lambda job: job.id, 12),
        Field("JobIDRaw", lambda job: job["id"], 12),
        Field("JobName", lambda job: job.name, -10),
        Field("Account", lambda job: job["tenant"], -10),
        Field("AllocCPUS", lambda job: job.cpus * bool(job["starts"]), -10),
        Field("AllocNodes", lambda job: job.node_count * bool(job["starts"]), -10),
        Field("AllocTRES", lambda job: job.tres * bool(job["starts"]), -10),
        Field("Cluster", lambda _: CLUSTER, -10),
        Field("Comment", lambda job: job.note("comment"), -14),
        Field("Constraints", lambda job: job.note("constraint"), -19),
        Field("CPUTime", lambda job: format_duration(int(job.elapsed) * job.cpus, True), -10),
        Field("CPUTimeRAW", lambda job: int(job.elapsed) * job.cpus, -10),
        Field("DerivedExitCode", lambda job: job.exit_code, -15),
        Field("Elapsed", lambda job: format_duration(job.elapsed, True), -10),
        Field("ElapsedRaw", lambda job: int(job.elapsed), -10),
        Field("Eligible", partial(moment, "submitted_at"), -19),
        Field("End", partial(moment, "finished_at"), -19),
        Field("ExitCode", lambda job: job.exit_code, -8),
        Field("NCPUS", lambda job: job.cpus, -10),
        Field("NNodes", lambda job: job.node_count, -8),
        Field("NodeList", lambda job: job.node_list or "None assigned", -15),
        Field("Partition", lambda job: job["pool"], -10),
        Field("Planned", wait, -10),
        Field("Priority", lambda job: job.rank, -10),
        Field("QOS", lambda job: job.qos, -10),
        Field("Reason", lambda job: job.reason, -22),
        Field("ReqCPUS", lambda job: job.cpus, -8),
        Field("ReqMem", memory, -10),
        Field("ReqNodes", lambda job: job["replicas"], -8),
        Field("ReqTRES", lambda job: job.tres, -10),
        Field("Restarts", lambda job: max(0, job["starts"] - 1), -8),
        Field("Start", partial(moment, "started_at"), -19),
        Field("State", _state, -10),
        Field("StdErr", lambda job: job.file("error"), -20),
        Field("StdOut", lambda job: job.file("output"), -20),
        Field("Submit", partial(moment, "submitted_at"), -19),
        Field("Timelimit", lambda job: format_limit(job["time_limit"], True), -10),
        Field("TimelimitRaw", limit, -10),
        Field("User", lambda job: job.user, -9),
        Field("WCKey", lambda job: job.note("wckey"), -10),
        Field("WorkDir", lambda job: job["workdir"] or "", -20),
        *(Field[Job](title, lambda _: "", -10) for title in _OF_STEPS.split()),
    ]


def main(arguments: list[str]) -> int:
    options = _GRAMMAR.parse_alone(arguments)
    if (unit := options.get("units", "").upper()) not in ("", *"KMGTP"):
        raise InputError("--units is one of K, M, G, T and P")
    fields = _fields(unit or "M" * ("noconvert" in options))
    if "helpformat" in options:
        print(*sorted(each.title for each in fields), sep="\n")
        return 0
    usual = _BRIEF if "brief" in options else _LONG if "long" in options else ""
    stated = f"{usual},{options.get('format', '')}".strip(",") or os.environ.get(
        "SACCT_FORMAT", _USUAL
    )
    wanted = stated.replace(",", " ").split()
    wanted = [each.title for each in fields] if stated.upper() == "ALL" else wanted
    api, ids = Api(), parse_ids(options.listed("jobs") and [options["jobs"]])
    jobs = _chosen(api, options, ids or None)
    jobs = jobs if "array" in options else list(folding_arrays(jobs))
    if "duplicates" in options and any(job["starts"] > 1 for job in jobs):
        warn("--duplicates has no effect: only a job's latest start is shown")
    # Tools that ask only for the states of a large array would be warned at every look.
    measures = (name.lower().partition("%")[0].endswith(("rss", "cpu")) for name in wanted)
    tells = sys.stderr.isatty() or any(measures)
    rows = [Row(j, []) for j in jobs] if "allocations" in options else _rows(api, jobs, ids, tells)
    print_accounts([_of_rows(each, unit) for each in fields], wanted, rows, options)
    return 0


def _of_rows(field: Field[Job], unit: str) -> Field[Row]:
    def value(row: Row) -> object:
        if field.title in CPU_TIMES:
            return format_cpu_time(field.title, row.steps) if row.steps else ""
        if row.is_step and field.title not in ("Account", "Cluster"):
            return shown_of(row.job, row.steps[0], unit).get(field.title, "")
        return field.value(row.job)

    return Field(field.title, value, field.width)


def _rows(api: Api, jobs: list[Job], ids: list[JobId], tells_of_gaps: bool) -> list[Row]:
    begun = [job for job in jobs if has_steps(job)]
    recorded = {job["id"]: recorded_steps(api, job) for job in begun[-_MOST_READ:]}
    if tells_of_gaps and (begun[_MOST_READ:] or None in recorded.values()):
        warn(f"steps are measured for the last {_MOST_READ} jobs, and in a job for that one alone")
    rows, are_named = [], any(each.step for each in ids)
    for job in jobs:
        steps = with_batch(job, recorded.get(job["id"]) or [])
        named = {each.step for each in ids if each.covers(job)} if are_named else {None}
        rows += [Row(job, steps)] if None in named else []
        rows += (Row(job, [each], True) for each in steps if named & {None, each.id})
    return rows


def _chosen(api: Api, options: Options, ids: list[JobId] | None) -> list[Job]:
    """Without ids or a start, those that were unfinished at some time today."""
    start, end = (
        options.read(name, partial(parse_moment, is_past=True)) for name in ("starttime", "endtime")
    )
    if start is None and not ids:
        start = parse_moment("today")
    sees_all = ids or "allusers" in options or api.user["role"] == "admin"
    users = options.listed("user") or ([] if sees_all else [own_account()])
    jobs = find_jobs(api, ids, users, since=start and max(0.0, start))
    states = parse_states(options.listed("state"))
    return [
        job
        for job in narrowed(
            jobs,
            account=options.listed("accounts"),
            nodes=options.read("nodelist", hosts_in) or (),
            wckey=options.listed("wckeys"),
            **{name: options.listed(name) for name in ("name", "partition", "qos")},
        )
        if (end is None or job["submitted_at"] <= end) and (not states or _state(job) in states)
    ]
