"""Turning the options of `sbatch`, `salloc` and `srun` into a job and its agents' plan."""

import os
import re
import time
from math import ceil, inf
from pathlib import Path
from typing import Any

from tidecell.client.requests import environment_to_send
from tidecell.client.slurm_traces import path_without_commands
from tidecell.slurm import CLUSTER, amounts, arrays
from tidecell.slurm.api import Api, Data, RefusalError
from tidecell.slurm.arguments import Options
from tidecell.slurm.dependencies import BY_INDEX, KEYS, dependencies_of, pair_by_index
from tidecell.slurm.exporting import exported, passes_all
from tidecell.slurm.hardware import Choice, Hardware
from tidecell.slurm.jobs import (
    NOTE,
    JobId,
    change_jobs,
    find_jobs,
    own_account,
    own_host,
    printable,
)
from tidecell.slurm.layouts import lay_out
from tidecell.slurm.plans import AGENT, KILL_WAIT, Plan
from tidecell.slurm.program import warn
from tidecell.slurm.running.variables import RANKS
from tidecell.slurm.times import parse_limit, parse_moment
from tidecell.specs import inheritance
from tidecell.specs.errors import InputError, quote, suggest

_NOTED = "begin comment constraint cpus-per-task dependency exclude nodelist qos wckey"
_TOLD_BY_NAME = """
    cpus-per-task cpus-per-gpu distribution gpu-bind gpus gpus-per-node gpus-per-task
    ntasks-per-gpu ntasks-per-node
"""
# The options that a job is told of, and the ends of their variables' names.
_TOLD = {name: name.upper().replace("-", "_") for name in _TOLD_BY_NAME.split()}
_TOLD |= {"constraint": "JOB_CONSTRAINTS", "dependency": "JOB_DEPENDENCY"}
_TOLD |= {"segment": "JOB_SEGMENT_SIZE", "open-mode": "OPEN_MODE"}
_TOLD_IN_MEGABYTES = {"mem-per-cpu": "MEM_PER_CPU", "mem-per-gpu": "MEM_PER_GPU"}
_COUNTING_TASKS = {"ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"}
_IN_SLURMS_WORDS = {
    "unknown_pool": "Invalid partition name specified",
    "unknown_tenant": "Invalid account or account/partition combination specified",
    "unknown_job": "Job dependency problem",
    "dependency_failed": "Job dependency problem",
}
_LEAST_MEMORY = 100 * 2**20  # The agent and `srun` count against the job's limit.


class Submission:
    """One job, with a replica for each node."""

    def __init__(self, api: Api, options: Options, name: str, is_batch: bool) -> None:
        self._api, self._options = api, options
        self._name = options.get("job-name") or name
        self._choice = Choice(Hardware(api), options, amounts.gpus_in(options).model)
        self._layout = lay_out(options, self._choice.sizes, len(self._choice.named))
        if 0 < len(self._choice.named) < self._layout.nodes:
            raise InputError(
                "a --nodelist of fewer nodes than the job's is not supported by Tidecell"
            )
        self._notice = options.read("signal", amounts.parse_notice)
        self._limit = options.read("time", parse_limit) or inf
        self._is_batch = is_batch
        self.job = self._identity() | self._resources() | self._timing() | self._stopping()
        self.annotate(name=self._name, user=own_account(), tasks=str(self._layout.tasks))
        self.annotate(**{name: options[name] for name in _NOTED.split() if name in options})
        self._environment = self._exported()
        self.plan = self._plan()

    def annotate(self, **notes: str | None) -> None:
        self.job.setdefault("annotations", {}).update(
            (NOTE + key, printable(text)) for key, text in notes.items() if text
        )

    def make_array(self, indexes: list[int], limit: int | None) -> None:
        self.job |= {"array": arrays.as_native(indexes), "array_limit": limit}
        self.plan = self.plan._replace(array=self.job["array"])

    def send(self, dry_run: bool = False) -> Data:
        """The server's whole answer."""
        environment, job = self._environment | self.plan.packed(), dict(self.job)
        # An array has one list of dependencies, so it is held until each job has its own.
        if paired := job.pop(BY_INDEX, None):
            job["hold"] = True
        try:
            change = self._api.post(
                "/jobs", {"job": job, "environment": environment, "dry_run": dry_run}
            )
        except RefusalError as error:
            if error.code == "dependency_failed" and self._is_batch and not dry_run:
                return self._send_in_vain(error)
            raise InputError(self._explained(error)) from None
        for warning in change["warnings"]:
            warn(warning["message"])
        if paired and not dry_run:
            id_ = change["documents"][0]["id"]
            pair_by_index(self._api, id_, paired, job.get("after", []))
            if not self.job["hold"]:
                change_jobs(self._api, "release", find_jobs(self._api, [JobId(id_)]), {id_})
        return change

    def _send_in_vain(self, error: RefusalError) -> Data:
        """A pipeline needs this job's id, however soon the one before it has ended."""
        waits = (*KEYS.values(), BY_INDEX)
        self.job = {k: v for k, v in self.job.items() if k not in waits} | {"hold": True}
        # It is stored without its dependencies, so a rerun must not run the script.
        self.job["command"] = "echo its dependency was never met: submit it again >&2; exit 1"
        self.annotate(reason="DependencyNeverSatisfied")
        change = self.send()
        id_ = change["documents"][0]["id"]
        change_jobs(self._api, "cancel", find_jobs(self._api, [JobId(id_)]), {id_})
        warn(f"job {id_} is cancelled, since {str(error).replace(self.job['name'], 'it')}")
        return change

    def _identity(self) -> Data:
        options = self._options
        # Names repeat in Slurm, and a tenant's unfinished jobs must each have their own.
        stem = re.sub("[^A-Za-z0-9._]+", "-", self._name).strip("-._")[:40] or "job"
        job: Data = {
            "name": f"{stem}-{os.urandom(4).hex()}",
            "command": AGENT,
            "workdir": os.path.normpath(_own_folder() / options.get("chdir", "")),
            "upload": False,
            "own_token": True,
            "hold": "hold" in options,
        }
        if account := options.get("account"):
            job["tenant"] = tenant_named(account, self._api)
        return job | qos_named(options.get("qos", ""), self._api)

    def _resources(self) -> Data:
        layout, choice, options = self._layout, self._choice, self._options
        resources: Data = {"cpu": layout.cpus}
        if layout.gpus:
            resources["gpu"] = layout.gpus
        if choice.models:
            resources["gpu_model"] = "|".join(sorted(choice.models))
        memory = layout.memory and max(layout.memory, _LEAST_MEMORY)
        sizes = {"memory": memory, "disk": options.read("tmp", amounts.parse_size)}
        resources |= {name: size for name, size in sizes.items() if size}
        gres = options.read("gres", amounts.parse_gres) or ()
        if custom := {"-".join(filter(None, kind)): n for *kind, n in gres if kind[0] != "gpu"}:
            resources["custom"] = custom
        job: Data = {"replicas": layout.nodes, "resources": resources}
        job |= {"strategy": "strict_spread"} if layout.nodes > 1 else {}
        job |= {"pool": choice.pool} if choice.pool else {}
        job |= {"selector": choice.selector} if choice.selector else {}
        if segment := options.read("segment", amounts.parse_positive):
            if layout.nodes % segment:
                raise InputError(f"--segment={segment} does not divide its {layout.nodes} nodes")
            job |= {"segment": segment} if segment > 1 else {}
        return job

    def _timing(self) -> Data:
        options, now = self._options, time.time()
        job: dict[str, Any] = {"time_limit_each_start": True}
        if "time" in options:
            job["time_limit"] = None if self._limit == inf else self._limit
        if (begin := options.read("begin", parse_moment) or 0) > time.time():
            job["delay"] = ceil(begin - now)
        if deadline := options.read("deadline", parse_moment):
            job["max_wait"] = round(deadline - now - (0 if self._limit == inf else self._limit))
            if job["max_wait"] < job.get("delay", 0):
                raise InputError("it could not finish its --time by its --deadline")
        if "immediate" in options:
            job["max_wait"] = options.read("immediate", lambda text: int(text or 1))
        stated = options.get("dependency", "")
        return job | dependencies_of(stated, self._name, self._api, "array" in options)

    def _stopping(self) -> Data:
        """Only a script that asks for a requeue or a signal is ready to be stopped."""
        may_requeue = self._is_batch and "no-requeue" not in self._options
        is_ready = may_requeue and ("requeue" in self._options or self._notice is not None)
        job: Data = {"resumable": is_ready} | ({} if is_ready else {"borrow": False})
        job |= {} if may_requeue else {"requeue": False}
        if self._notice:
            before = self._notice.before
            job |= {"warn_before": before, "warn_signal": "USR1", "grace": max(KILL_WAIT, before)}
        return job

    def _exported(self) -> dict[str, str]:
        own = environment_to_send()
        if own.keys() & {"SLURM_JOB_ID", "SLURM_PLAN_0"}:
            # They describe the job that this is called from.
            own = {k: v for k, v in own.items() if not k.startswith(("SLURM_", "SLURMD_"))}
        wish = self._options.get("export", "") if self._is_batch else ""
        kept = {name: own[name] for name in (inheritance.VARIABLE,) if name in own}
        environment = exported(wish, own) | kept
        environment.pop("TIDECELL_URL", None)
        if "PATH" in environment:
            environment["PATH"] = path_without_commands(environment["PATH"])
        return environment

    def _plan(self) -> Plan:
        # A shell drops such variables as bash's exported functions, and Tidecell sets the ranks'.
        fragile = {
            name: value
            for name, value in self._environment.items()
            if not (name.isascii() and name.isidentifier()) or name in RANKS
        }
        notice = self._notice
        return Plan(
            secret=os.urandom(32).hex(),
            server=self._api.way_back(),
            variables=fragile | {f"SLURM_{name}": text for name, text in self._told().items()},
            tasks=self._layout.tasks,
            cpus=self._layout.cpus,
            signal=notice.number if notice else None,
            signals_shell=bool(notice and notice.to_shell),
            grace=self.job.get("grace", KILL_WAIT),
            # A signal that was due from the first moment would find no handler set.
            earliest_warning=min(30, self._limit / 2)
            if notice and notice.before >= self._limit
            else 0,
        )

    def _told(self) -> dict[str, str]:
        options, layout = self._options, self._layout
        told = {
            "CLUSTER_NAME": CLUSTER,
            "JOB_NAME": self._name,
            "JOB_USER": own_account(),
            "JOB_QOS": options.get("qos", "normal"),
            "JOB_ACCOUNT": self.job.get("tenant", ""),
            "JOB_PARTITION": self.job.get("pool", ""),
            "SUBMIT_DIR": str(_own_folder()),
            "SUBMIT_HOST": own_host(),
        }
        told |= {end: options[name] for name, end in _TOLD.items() if name in options}
        for name, end in _TOLD_IN_MEGABYTES.items():
            if size := options.read(name, amounts.parse_size):
                told[end] = str(size >> 20)
        if "mem" in options and layout.memory:
            told["MEM_PER_NODE"] = str(layout.memory >> 20)
        if options.keys() & _COUNTING_TASKS:
            told["NTASKS"] = told["NPROCS"] = str(layout.tasks)
        if "overcommit" in options:
            told["OVERCOMMIT"] = "1"
        if self._is_batch and not passes_all(options.get("export", "")):
            told["EXPORT_ENV"] = options["export"]
        return told

    def _explained(self, error: RefusalError) -> str:
        what = "Batch job submission failed" if self._is_batch else "Unable to allocate resources"
        message = str(error).replace(self.job["name"], "the job")
        if "own_token needs" in message:
            return f"{what}: Slurm's commands need the local or the Ray back end"
        hint = "with --requeue a job may borrow" if self._is_batch else "it never borrows"
        message = message.replace("it has borrow: false", hint)
        cannot_run = "Requested node configuration is not available" * ("never run" in message)
        return ": ".join(
            filter(None, (what, _IN_SLURMS_WORDS.get(error.code, cannot_run), message))
        )


def tenant_named(account: str, api: Api) -> str:
    """An account is a tenant's whole name, or the last part of just one."""
    tenants = [each["name"] for each in api.items("/tenants")]
    ending = [each for each in tenants if each.lower().rpartition("/")[2] == account.lower()]
    if account not in tenants and ending[1:]:
        raise InputError(f"the account {quote(account)} could be any of {', '.join(ending)}")
    return account if account in tenants or not ending else str(ending[0])


def qos_named(qos: str, api: Api) -> dict[str, str]:
    """A priority or a profile. Slurm's default, `normal`, is Tidecell's unless it is a profile."""
    if re.fullmatch("[Pp][0-3]", qos):
        return {"priority": qos.upper()}
    profiles = [each["name"] for each in api.items("/documents/Profile")] if qos else []
    if qos in profiles:
        return {"profile": qos}
    if qos.lower() not in ("", "normal"):
        known = ["normal", "P0", "P1", "P2", "P3", *profiles]
        raise InputError(f"Invalid qos specification {quote(qos)}{suggest(qos, known)}")
    return {}


def _own_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise InputError("the current folder no longer exists") from None
