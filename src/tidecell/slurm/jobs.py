"""Jobs as Slurm names and describes them, whether `sbatch` submitted them or not."""

import getpass
import os
import re
import socket
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from tidecell.slurm.amounts import format_size
from tidecell.slurm.api import Api, Data
from tidecell.slurm.arrays import format_indexes, parse_array
from tidecell.slurm.patterns import file_name
from tidecell.slurm.program import warn
from tidecell.specs.errors import InputError, quote
from tidecell.specs.hostlists import compress_hosts

NOTE = "slurm/"  # Begins the annotations that keep what a job has no key for.
KEPT_FOR = 300  # `squeue` shows a finished job for so long, as by Slurm's MinJobAge.
UNFINISHED = ["waiting", "starting", "running", "stopping"]
# In the order in which `squeue` sorts them. Tidecell has no job in those after DEADLINE.
STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "OUT_OF_MEMORY": "OOM",
    "DEADLINE": "DL",
    "BOOT_FAIL": "BF",
    "CONFIGURING": "CF",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
    "SUSPENDED": "S",
}

_ENDINGS = {
    "succeeded": ("COMPLETED", "None"),
    "failed": ("FAILED", "NonZeroExitCode"),
    "preempted": ("PREEMPTED", "Preempted"),
    "lost": ("NODE_FAIL", "NodeDown"),
    "timed_out": ("TIMEOUT", "TimeLimit"),
    "cancelled": ("CANCELLED", "None"),
    "expired": ("DEADLINE", "DeadLine"),
}
_WAITS = {
    "release": "JobHeldUser",
    "admin": "JobHeldAdmin",
    "delay": "BeginTime",
    "dependency": "Dependency",
    "turn": "JobArrayTaskLimit",
}
_JOB_ID = re.compile(r"([0-9]{1,15})(?:_([0-9]+|\[[^\]]+\]|\*))?(?:\.([0-9]{1,9}|batch))?")
_LONGEST_NOTE = 1024
_IDS_AT_ONCE, _CHANGES_AT_ONCE = 200, 1000


class JobId(NamedTuple):
    """`12`, `12_3`, `12_[3-5]` or `12.0`. An array's own id stands for all of it."""

    number: int
    indexes: frozenset[int] | None = None
    step: str | None = None

    def covers(self, job: "Job") -> bool:
        if self.indexes is None:
            return self.number in (job["id"], job["array_id"])
        return job["array_id"] == self.number and job["array_index"] in self.indexes


class Job:
    """One summary from the API. It may stand for several waiting jobs of an array."""

    __slots__ = ("_data", "folded", "reason", "state")

    def __init__(self, data: Data) -> None:
        self._data = data
        self.folded: list[int] = []
        if data["finished_at"] is not None:
            ending = ("OUT_OF_MEMORY", "OutOfMemory") if data["over_memory"] else None
            self.state, self.reason = ending or _ENDINGS[data["outcome"]]
            if data["reason"] == "dependency_failed":
                self.reason = "DependencyNeverSatisfied"
            elif not data["starts"]:
                self.reason = self.note("reason", self.reason)
        elif data["state"] == "stopping":
            self.state, self.reason = "COMPLETING", "None"
        elif data["started_at"]:
            self.state, self.reason = "RUNNING", "None"
        else:
            self.state, self.reason = "PENDING", _WAITS.get(data["waits_for"], "Resources")

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def note(self, key: str, otherwise: str = "") -> str:
        return str(self._data["annotations"].get(NOTE + key, otherwise))

    @property
    def id(self) -> str:
        array = self["array_id"]
        if array is None:
            return str(self["id"])
        return f"{array}_[{self.indexes}]" if self.folded else f"{array}_{self['array_index']}"

    @property
    def indexes(self) -> str:
        if not self.folded:
            return "N/A" if self["array_id"] is None else str(self["array_index"])
        limit = self["array_limit"]
        return format_indexes(self.folded) + (f"%{limit}" if limit else "")

    @property
    def name(self) -> str:
        return self.note("name") or self["array"] or self["name"]

    @property
    def user(self) -> str:
        return self["owner"] or self.note("user") or own_account()

    @property
    def qos(self) -> str:
        return self.note("qos") or ("normal" if self["priority"] == "P2" else self["priority"])

    @property
    def rank(self) -> int:
        """As a Slurm priority: higher is sooner, and 0 is held."""
        return 0 if self["waits_for"] in ("release", "admin") else 4 - int(self["priority"][1])

    @property
    def node_list(self) -> str:
        nodes = self["nodes"] if self.state != "PENDING" else ()
        return compress_hosts(nodes) if nodes[1:] else "".join(nodes)

    @property
    def node_count(self) -> int:
        return len(self["nodes"]) or int(self["replicas"])

    @property
    def cpus(self) -> int:
        return max(1, round((self["cpu"] or 1) * self["replicas"]))

    @property
    def elapsed(self) -> float:
        return 0.0 if self.state == "PENDING" else float(self["run_time"])

    @property
    def ends_at(self) -> float | None:
        began, limit = self["started_at"], self["time_limit"]
        return self["finished_at"] or (began and limit and began + limit) or None

    @property
    def exit_code(self) -> str:
        """A signal counts as 128 more, as in a shell, so that no failure's code begins with 0."""
        return f"{self['exit_code'] or 0}:0"

    @property
    def starts_at(self) -> float | None:
        return self["delayed_until"] if self.state == "PENDING" else self["started_at"]  # type: ignore[no-any-return]

    @property
    def gres(self) -> str:
        model = f"{self['gpu_model'].lower()}:" * bool(self["gpu_model"])
        return f"gres:gpu:{model}{self['gpu']:g}" if self["gpu"] else "N/A"

    @property
    def tres(self) -> str:
        count = self["replicas"]
        parts = [f"cpu={self.cpus}"]
        parts += [f"mem={format_size(self['memory'] * count)}"] if self["memory"] else []
        parts += [f"node={self.node_count}"]
        return ",".join(parts + [f"gres/gpu={self['gpu'] * count:g}"] * bool(self["gpu"]))

    @property
    def dependency(self) -> str:
        stated = self.note("dependency") or ",".join(f"afterok:{id_}" for id_ in self["after"])
        return f"{stated}(unfulfilled)" if self["after"] else "(null)"

    def file(self, stream: str) -> str:
        """Where its `output`, `error` or `input` is. Empty unless it is a batch job."""
        if not (output := self.note("output")):
            return ""
        pattern = self.note(stream) or ("/dev/null" if stream == "input" else output)
        variables = {"JOB_ID": self["id"], "JOB_NAME": self.name, "JOB_USER": self.user}
        if self["array_id"] is not None:
            variables |= {"ARRAY_JOB_ID": self["array_id"], "ARRAY_TASK_ID": self["array_index"]}
        name = file_name(pattern, {f"SLURM_{key}": str(each) for key, each in variables.items()})
        return name if name.startswith("/") else f"{self['workdir']}/{name}"


def parse_ids(texts: Iterable[str]) -> list[JobId]:
    found = []
    for word in (each for text in texts for each in re.findall(r"(?:\[.*?\]|[^,\s])+", text)):
        try:
            if not (match := _JOB_ID.fullmatch(word)):
                raise ValueError(word)
            indexes = None if match[2] in (None, "*") else frozenset(parse_array(match[2])[0])
        except ValueError:
            raise InputError(f"Invalid job id {quote(word)}") from None
        found.append(JobId(int(match[1]), indexes, match[3]))
    return found


def parse_states(names: Iterable[str]) -> set[str]:
    by_name = {code: state for state, code in STATES.items()} | {state: state for state in STATES}
    found: set[str] = set()
    for name in map(str.upper, names):
        if name != "ALL" and name not in by_name:
            raise InputError(f"Invalid job state specified: {name}")
        found |= STATES.keys() if name == "ALL" else {by_name[name]}
    return found


def find_jobs(
    api: Api, ids: list[JobId] | None = None, users: Iterable[str] = (), **filters: Any
) -> list[Job]:
    """By id. With `ids` only those, and with `users` only theirs."""
    numbers = sorted({each.number for each in ids or ()})
    parts = [numbers[at : at + _IDS_AT_ONCE] for at in range(0, len(numbers), _IDS_AT_ONCE)]
    owners = {_owner_named(api, name) for name in users}
    found = {
        data["id"]: Job(data)
        for owner in owners or [None]
        for part in ([None] if ids is None else parts)
        for data in api.items("/job-summaries", limit=None, id=part, user=owner, **filters)
    }
    jobs = [found[id_] for id_ in sorted(found)]
    if ids and any(each.indexes is not None for each in ids):
        by_number: dict[int, list[JobId]] = {}
        for each in ids:
            by_number.setdefault(each.number, []).append(each)
        return [
            job
            for job in jobs
            if any(e.covers(job) for k in ("id", "array_id") for e in by_number.get(job[k], ()))
        ]
    return jobs


def change_jobs(
    api: Api, action: str, jobs: list[Job], whole: Collection[int] = (), **terms: Any
) -> None:
    """`whole` are the ids of arrays of which all is meant. Those go by name, which is quicker."""

    def reference(job: Job) -> str:
        is_whole = job["array_id"] in whole and job.note("user")  # No other will have its name.
        return f"{job['tenant']}/{job['array']}" if is_whole else str(job["id"])

    # Waiting jobs go first, or they would start in the room that the others leave.
    ordered = sorted(jobs, key=lambda job: (job.state != "PENDING", -job["id"]))
    ids = list(dict.fromkeys(map(reference, ordered)))
    # With states named, a job that has finished meanwhile is passed over and not refused.
    terms = terms if action == "rerun" else {"states": UNFINISHED} | terms
    for at in range(0, len(ids), _CHANGES_AT_ONCE):
        answer = api.post(f"/jobs/{action}", {"jobs": ids[at : at + _CHANGES_AT_ONCE], **terms})
        for warning in answer["warnings"]:
            warn(warning["message"])


def narrowed(jobs: list[Job], **wanted: Iterable[str]) -> list[Job]:
    """Those that have one of the values for each of `account`, `partition`, `name` and so on."""
    values: dict[str, Callable[[Job], Iterable[str]]] = {
        "account": lambda job: (job["tenant"], job["tenant"].rpartition("/")[2]),
        "name": lambda job: (job.name,),
        "nodes": lambda job: job["nodes"],
        "partition": lambda job: (job["pool"],),
        "qos": lambda job: (job.qos, job.qos.lower()),
        "state": lambda job: (job.state,),
        "wckey": lambda job: (job.note("wckey"),),
    }
    for key, listed in wanted.items():
        if choices := set(map(printable, listed)):
            jobs = [job for job in jobs if not choices.isdisjoint(values[key](job))]
    return jobs


def folding_arrays(jobs: Iterable[Job]) -> Iterator[Job]:
    """Of an array's jobs that have yet to start, the first then stands for all that wait alike."""
    firsts: dict[tuple[int, str], Job] = {}
    for job in jobs:
        if job["array_id"] is not None and job.state == "PENDING" and not job["starts"]:
            first = firsts.setdefault((job["array_id"], job.reason), job)
            first.folded.append(job["array_index"])
            if first is not job:
                continue
        yield job


def printable(text: str) -> str:
    """As it is kept in an annotation, which other users' tables show."""
    return "".join(each if each.isprintable() else "?" for each in text[:_LONGEST_NOTE])


def own_job() -> int | None:
    """The job that this process is part of."""
    text = os.environ.get("TIDECELL_JOB_ID", "")
    return int(text) if text.isdecimal() else None


@cache
def own_account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def own_host() -> str:
    return socket.gethostname().partition(".")[0]


def _owner_named(api: Api, name: str) -> str:
    """`-u $USER` means the caller, whatever Tidecell calls them."""
    is_own = name in (own_account(), str(os.getuid()))
    return str(api.user["name"]) if is_own else name
