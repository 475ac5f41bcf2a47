"""`scontrol`: show things, and requeue, hold, release and update jobs."""

import os
import signal
from math import inf
from urllib.parse import quote as escape

from tidecell.slurm import VERSION, descriptions
from tidecell.slurm.api import Api, Data
from tidecell.slurm.arguments import Grammar, Options
from tidecell.slurm.hardware import hosts_in
from tidecell.slurm.jobs import (
    NOTE,
    UNFINISHED,
    Job,
    change_jobs,
    find_jobs,
    narrowed,
    own_account,
    own_job,
    parse_ids,
    printable,
)
from tidecell.slurm.program import warn
from tidecell.slurm.times import parse_limit, parse_moment
from tidecell.slurm.values import parse_count
from tidecell.specs.errors import InputError, quote

_GRAMMAR = Grammar(
    "scontrol [OPTIONS] show|requeue|requeuehold|hold|release|update|ping ...",
    "a/all M/clusters= d/details h/help hide local o/oneliner Q/quiet v/verbose",
    "json yaml",
)
_NODE_STATES = {"drain": "cordon", "resume": "uncordon", "undrain": "uncordon"}
_ALIASES = {"job": "jobid", "name": "jobname"}


def main(arguments: list[str]) -> int:
    options, words = _GRAMMAR.parse(arguments, mixed=True)
    _GRAMMAR.check_supported(options)
    api, rest = Api(), words[1:]
    match verb := "".join(words[:1]).lower():
        case "show" | "sho" | "sh":
            descriptions.show(api, rest, "oneliner" in options)
        case "requeue" | "requeuehold":
            _requeue(api, _named(api, rest, may_mean_own=True), verb == "requeuehold")
        case "hold" | "uhold":
            _hold(api, _named(api, rest), _whole(rest))
        case "release":
            change_jobs(api, "release", _unfinished(_named(api, rest)), _whole(rest))
        case "update":
            _update(api, rest)
        case "ping":
            api.get("/status")
            print("Slurmctld(primary) at tidecell is UP")
        case "version":
            print(f"slurm {VERSION}")
        case _:
            raise InputError(
                f"the command {quote(verb)} is not supported by Tidecell, which has show, requeue, "
                "requeuehold, hold, release, update and ping"
            )
    return 0


def _named(api: Api, words: list[str], may_mean_own: bool = False) -> list[Job]:
    terms = [word.rpartition("=") for word in words]
    names = [value for key, _, value in terms if key.lower() in ("name", "jobname")]
    ids = parse_ids(value for key, _, value in terms if key.lower() not in ("name", "jobname"))
    jobs = find_jobs(api, ids)
    if names:
        jobs += narrowed(find_jobs(api, users=[own_account()], state=UNFINISHED), name=names)
    if not jobs or not all(any(map(each.covers, jobs)) for each in ids):
        raise InputError("Invalid job id specified")
    # An array's first job has the array's id, and must not requeue the others with itself.
    if may_mean_own and [(each.number, each.indexes) for each in ids] == [(own_job(), None)]:
        return [job for job in jobs if job["id"] == own_job()]
    return jobs


def _whole(words: list[str]) -> set[int]:
    """The ids that are given alone, and so mean all of an array."""
    return {int(word) for word in words if word.isdecimal()}


def _unfinished(jobs: list[Job]) -> list[Job]:
    if not (found := [job for job in jobs if not job["outcome"]]):
        raise InputError(f"Job has already finished for job {jobs[0].id}")
    return found


def _hold(api: Api, jobs: list[Job], whole: set[int]) -> None:
    jobs = _unfinished(jobs)
    change_jobs(api, "hold", jobs, whole, states=["waiting"])
    if running := [job for job in jobs if job["state"] != "waiting"]:
        warn(f"job {running[0].id} has begun, and goes on; `scontrol requeuehold` would stop it")


def _requeue(api: Api, jobs: list[Job], holds: bool) -> None:
    for job in jobs:
        if not job["requeue"]:
            raise InputError(f"Requested operation is presently disabled for job {job.id}")
        if job["outcome"] and not job["finished_at"]:
            raise InputError(f"Job/step already completing or completed for job {job.id}")
    if is_own := any(job["id"] == own_job() for job in jobs):
        # The stop may come before the answer, and the caller would take that for a failure.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Its --begin was a moment, which a rerun would otherwise put off again.
    changes = {"delay": None} if any(job.note("begin") for job in jobs) else {}
    finished = [job for job in jobs if job["finished_at"]]
    change_jobs(api, "rerun", finished, hold=holds, changes=changes)
    change_jobs(
        api, "hold" if holds else "requeue", [job for job in jobs if not job["finished_at"]]
    )
    if is_own:
        from tidecell.slurm.running.wire import Agents

        # A job that is being evicted has saved by now, so it need not use up its grace.
        if agents := Agents.named_in(os.environ):
            agents.tell(do="terminate")


def _update(api: Api, words: list[str]) -> None:
    if words[1:] and words[0].lower() in ("job", "jobid", "node", "nodename"):
        words = [f"{words[0]}={words[1]}", *words[2:]]
    terms = Options()
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"Invalid input: {quote(word)} is not KEY=VALUE")
        if key[-1:] in ("+", "-"):
            key, value = key[:-1], key[-1] + value
        terms[_ALIASES.get(key.lower(), key.lower())] = value
    if "nodename" in terms or "node" in terms:
        _update_nodes(api, terms)
        return
    if "jobid" not in terms:
        raise InputError("update takes JobId=ID or NodeName=NAME, and what to change")
    jobs = _unfinished(_named(api, [terms.pop("jobid")]))
    # Jobs whose changes are alike go in one request.
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        likeness = job["time_limit"], job["annotations"], job["submitted_at"] // 1
        groups.setdefault(repr(likeness), []).append(job)
    for group in groups.values():
        change_jobs(api, "update", group, changes=_changes(api, terms, group[0]))


def _changes(api: Api, terms: Options, job: Job) -> Data:
    from tidecell.slurm import dependencies, submitting

    changes: Data = {}
    notes = {}
    for key, value in terms.items():
        if key == "timelimit":
            changes["time_limit"] = _limit(value, job["time_limit"])
        elif key in ("starttime", "eligibletime"):
            moment = terms.read(key, parse_moment) or 0
            changes["delay"] = max(0.0, moment - job["submitted_at"])
            notes["begin"] = value
        elif key == "partition":
            changes["pool"] = value
        elif key == "arraytaskthrottle":
            changes["array_limit"] = terms.read(key, parse_count) or None
        elif key == "dependency":
            stated = dependencies.dependencies_of(value * (value != "0"), job.name, api)
            changes |= dict.fromkeys(dependencies.KEYS.values()) | stated
            notes[key] = value
        elif key == "qos":
            if "profile" in (stated := submitting.qos_named(value, api)):  # type: ignore[assignment]
                raise InputError("a QOS can be changed only to a priority, from P0 to P3")
            changes["priority"], notes[key] = stated.get("priority"), value
        elif key in ("comment", "jobname", "wckey"):
            notes[key.removeprefix("job")] = value
        else:
            raise InputError(
                f"a change of {quote(key)} is not supported by Tidecell, which changes TimeLimit, "
                "StartTime, Partition, QOS, Dependency, ArrayTaskThrottle, JobName, Comment and "
                "WCKey"
            )
    noted = {NOTE + key: printable(text) for key, text in notes.items()}
    return changes | ({"annotations": job["annotations"] | noted} if noted else {})


def _limit(text: str, old: float | None) -> float | None:
    sign = {"+": 1, "-": -1}.get(text[:1], 0) * (text != "-1")
    limit = Options(time=text[abs(sign) :]).read("time", parse_limit) or inf
    if sign and (old is None or limit == inf):
        raise InputError("only a time limit that there is can be raised or lowered, by some time")
    return (old or 0) + sign * limit if sign else None if limit == inf else limit


def _update_nodes(api: Api, terms: Options) -> None:
    names = terms.read("nodename", hosts_in) or terms.read("node", hosts_in) or ()
    action = _NODE_STATES.get(terms.get("state", "").lower())
    if not action or terms.keys() - {"node", "nodename", "state", "reason"}:
        raise InputError("of a node, Tidecell changes only State=DRAIN and State=RESUME")
    if "reason" in terms:
        warn("Reason has no effect: Tidecell does not keep it")
    for name in names:
        api.post(f"/nodes/{escape(name, safe='')}/{action}")
