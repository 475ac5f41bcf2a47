"""`sacct`: jobs that have finished too. It has a row for each job, and none for steps."""

import os
from functools import partial

from tidecell.slurm import CLUSTER
from tidecell.slurm.amounts import format_size
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Grammar, Options
from tidecell.slurm.hardware import hosts_in
from tidecell.slurm.jobs import (
    Job,
    find_jobs,
    folding_arrays,
    narrowed,
    own_account,
    parse_ids,
    parse_states,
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
# Slurm has these only for steps, and leaves them empty in a job's own row.
_OF_STEPS = """AveCPU AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize MaxDiskRead MaxDiskWrite
    MaxPages MaxRSS MaxRSSNode MaxRSSTask MaxVMSize MaxVMSizeNode MinCPU NTasks TRESUsageInAve
    TRESUsageInMax TRESUsageInTot SystemCPU TotalCPU UserCPU"""


def _state(job: Job) -> str:
    return "REQUEUED" if job.state == "COMPLETING" and not job["outcome"] else job.state


def _fields(unit: str) -> list[Field[Job]]:
    """Where a shortened name could be several, it is the first."""

    def moment(key: str, job: Job) -> str:
        return format_moment(job[key], "None" if job["finished_at"] else "Unknown")

    def memory(job: Job) -> str:
        return format_size(job["memory"] * job["replicas"], unit) if job["memory"] else "0?"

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
    jobs = _chosen(options)
    print_accounts(
        fields, wanted, jobs if "array" in options else list(folding_arrays(jobs)), options
    )
    return 0


def _chosen(options: Options) -> list[Job]:
    """Without ids or a start, those that were unfinished at some time today."""
    ids = parse_ids(options.listed("jobs") and [options["jobs"]]) or None
    start, end = (
        options.read(name, partial(parse_moment, is_past=True)) for name in ("starttime", "endtime")
    )
    if start is None and not ids:
        start = parse_moment("today")
    api = Api()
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
