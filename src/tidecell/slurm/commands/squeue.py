"""`squeue`: the jobs that wait and run."""

import os
import time
from collections.abc import Callable

from tidecell.slurm.amounts import format_size, parse_positive
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Grammar, Options
from tidecell.slurm.hardware import hosts_in
from tidecell.slurm.jobs import (
    KEPT_FOR,
    STATES,
    UNFINISHED,
    Job,
    find_jobs,
    folding_arrays,
    narrowed,
    own_account,
    parse_ids,
    parse_states,
)
from tidecell.slurm.tables import Field, Table, print_table
from tidecell.slurm.times import format_duration, format_limit, format_moment
from tidecell.specs.errors import InputError

_GRAMMAR = Grammar(
    "squeue [OPTIONS]",
    """A/account+ a/all r/array M/clusters= o/format= O/Format= hide i/iterate= j/jobs|job? local
    l/long me n/name+ noconvert w/nodelist= h/noheader p/partition+ q/qos+ S/sort= start
    t/states|state+ u/user|users+ v/verbose""",
    "federation json L/licenses= P/priority R/reservation= sibling s/steps? yaml",
)
_IN_VARIABLES = "account array name:NAMES partition qos sort states user:USERS"
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_STARTS = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_LIVE = {"PENDING", "RUNNING", "COMPLETING"}
_ORDER = {state: position for position, state in enumerate(STATES)}


def _place(job: Job) -> str:
    return job.node_list if job.reason == "None" else f"({job.reason})"


def _time_left(job: Job) -> str:
    return format_limit(job["time_limit"] and max(0, job["time_limit"] - job.elapsed))


_TABLE = Table[Job](
    {
        "a account": Field("ACCOUNT", lambda job: job["tenant"]),
        "A jobid": Field("JOBID", lambda job: job["id"]),
        "b tres-per-node gres": Field("TRES_PER_NODE", lambda job: job.gres),
        "B batchhost": Field("EXEC_HOST", lambda job: next(iter(job["nodes"]), "n/a")),
        "c mincpus": Field("MIN_CPUS", lambda job: job.cpus // job["replicas"] or 1),
        "C numcpus": Field("CPUS", lambda job: job.cpus),
        "D numnodes": Field("NODES", lambda job: job.node_count),
        "e endtime": Field("END_TIME", lambda job: format_moment(job.ends_at, "N/A")),
        "E dependency": Field("DEPENDENCY", lambda job: job.dependency),
        "f feature": Field("FEATURES", lambda job: job.note("constraint", "(null)")),
        "F arrayjobid": Field("ARRAY_JOB_ID", lambda job: job["array_id"] or job["id"]),
        "i jobarrayid": Field("JOBID", lambda job: job.id),
        "j name": Field("NAME", lambda job: job.name),
        "k comment": Field("COMMENT", lambda job: job.note("comment", "(null)")),
        "K arraytaskid": Field("ARRAY_TASK_ID", lambda job: job.indexes),
        "l timelimit": Field("TIME_LIMIT", lambda job: format_limit(job["time_limit"])),
        "L timeleft": Field("TIME_LEFT", _time_left),
        "m minmemory": Field("MIN_MEMORY", lambda job: format_size(job["memory"] or 0)),
        "M timeused": Field("TIME", lambda job: format_duration(job.elapsed)),
        "n reqnodes": Field("REQ_NODES", lambda job: job.note("nodelist")),
        "N nodelist": Field("NODELIST", lambda job: job.node_list),
        "o command": Field("COMMAND", lambda job: job.note("command", "(null)")),
        "p priority": Field("PRIORITY", lambda job: f"{job.rank / 4:.14f}"),
        "P partition": Field("PARTITION", lambda job: job["pool"]),
        "q qos": Field("QOS", lambda job: job.qos),
        "Q prioritylong": Field("PRIORITY", lambda job: job.rank),
        "r reason": Field("REASON", lambda job: job.reason),
        "R reasonlist": Field("NODELIST(REASON)", _place),
        "S starttime": Field("START_TIME", lambda job: format_moment(job.starts_at, "N/A")),
        "t statecompact": Field("ST", lambda job: STATES[job.state]),
        "T state": Field("STATE", lambda job: job.state),
        "u username": Field("USER", lambda job: job.user),
        "v reservation": Field("RESERVATION", lambda _: "(null)"),
        "V submittime": Field("SUBMIT_TIME", lambda job: format_moment(job["submitted_at"], "")),
        "w wckey": Field("WCKEY", lambda job: job.note("wckey", "(null)")),
        "x excnodes": Field("EXC_NODES", lambda job: job.note("exclude")),
        "y nice": Field("NICE", lambda _: 0),
        "Y schednodes": Field("SCHEDNODES", lambda _: "(null)"),
        "Z workdir": Field("WORK_DIR", lambda job: job["workdir"] or "(null)"),
        "- cpus-per-task": Field("CPUS_PER_TASK", lambda job: job.note("cpus-per-task", "1")),
        "- exit_code": Field("EXIT_CODE", lambda job: job.exit_code),
        "- numtasks": Field("TASKS", lambda job: job.note("tasks") or job["replicas"]),
        "- requeue": Field("REQUEUE", lambda job: int(job["requeue"])),
        "- restartcnt": Field("RESTART_COUNT", lambda job: max(0, job["starts"] - 1)),
        "- stderr": Field("STDERR", lambda job: job.file("error")),
        "- stdout": Field("STDOUT", lambda job: job.file("output")),
        "- tres-alloc tres": Field("TRES_ALLOC", lambda job: job.tres),
    }
)
_SORT_KEYS: dict[str, Callable[[Job], object]] = {
    "i": lambda job: job["id"],
    "l": lambda job: job["time_limit"] or float("inf"),
    "M": lambda job: job.elapsed,
    "m": lambda job: job["memory"] or 0,
    "p": lambda job: job.rank,
    "t": lambda job: _ORDER[job.state],
}


def main(arguments: list[str]) -> int:
    options, words = _GRAMMAR.parse(arguments, mixed=True)
    options.fill_from_variables("SQUEUE_", _IN_VARIABLES)
    if not (options.keys() & {"format", "long", "start"} or os.environ.get("SQUEUE_FORMAT")):
        options.fill_from_variables("SQUEUE_", "Format:FORMAT2")
    _GRAMMAR.check_supported(options)
    if words and "jobs" not in options:
        raise InputError(f"Unrecognized option: {words[0]}")
    options["jobs"] = ",".join(filter(None, [options.get("jobs"), *words]))
    interval = options.read("iterate", parse_positive)
    while True:
        if "noheader" not in options and (interval or "long" in options):
            print(time.ctime())
        _show(Api(), options)
        if not interval:
            return 0
        print(flush=True)
        time.sleep(interval)


def _show(api: Api, options: Options) -> None:
    usual = os.environ.get("SQUEUE_FORMAT", _USUAL)
    usual = _STARTS if "start" in options else _LONG if "long" in options else usual
    prefix, columns = _TABLE.columns(options, usual)
    states = parse_states(options.listed("states")) or (
        {"PENDING"} if "start" in options else _LIVE
    )
    ids = parse_ids([options["jobs"]]) or None
    users = [own_account()] if "me" in options else options.listed("user")
    # Scripts wait for a job by asking until its id is refused.
    recent = {"since": time.time() - KEPT_FOR}
    period = {"state": UNFINISHED} if states <= _LIVE and not ids else recent
    jobs = find_jobs(api, ids, users, **period)
    if ids and not (jobs or ids[1:] or users):
        raise InputError("slurm_load_jobs error: Invalid job id specified")
    wanted = {name: options.listed(name) for name in ("account", "name", "partition", "qos")}
    jobs = narrowed(jobs, state=states, nodes=options.read("nodelist", hosts_in) or (), **wanted)
    jobs = jobs if "array" in options else list(folding_arrays(jobs))
    _TABLE.sort(jobs, options.get("sort", "P,t,-p"), _SORT_KEYS)
    print_table(prefix, columns, jobs, "noheader" not in options)
