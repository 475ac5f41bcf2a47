"""What `sacct` shows of a job's steps."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from tidecell.slurm.accounting import BATCH, StepRecord, steps_in_log
from tidecell.slurm.amounts import format_size
from tidecell.slurm.api import Api, RefusalError
from tidecell.slurm.jobs import Job, own_job
from tidecell.slurm.times import format_duration, format_moment
from tidecell.specs.hostlists import compress_hosts

# The fields that add up over a job's steps.
CPU_TIMES: dict[str, Callable[[StepRecord], float]] = {
    "SystemCPU": lambda step: step.system_time,
    "TotalCPU": lambda step: step.user_time + step.system_time,
    "UserCPU": lambda step: step.user_time,
}


class Row(NamedTuple):
    """A job's own row has all its steps, and a step's row that one alone."""

    job: Job
    steps: list[StepRecord]
    is_step: bool = False


def has_steps(job: Job) -> bool:
    return bool(job.note("user") and job["started_at"])


def recorded_steps(api: Api, job: Job) -> list[StepRecord] | None:
    """None if the caller may not read them, as one job may not another's."""
    if job["id"] == own_job():
        from tidecell.slurm.running.wire import Agents

        if agents := Agents.named_in(os.environ):
            with agents.call(0, do="account") as wire:
                return [StepRecord(*each) for each in wire.answer()["steps"]]
    try:
        return steps_in_log(api, job["id"], job["starts"] - 1)
    except RefusalError:
        return None


def with_batch(job: Job, steps: list[StepRecord]) -> list[StepRecord]:
    """The script's row is known from the job's, if its record is not at hand."""
    if not (has_steps(job) and job.note("output")) or any(each.id == BATCH for each in steps):
        return steps
    size = 1, job.cpus // job["replicas"], round(job["gpu"])
    batch = StepRecord(BATCH, 0, BATCH, job["nodes"][:1], *size, job["started_at"])
    if job.state in ("COMPLETED", "FAILED"):
        batch = batch._replace(ended_at=job["finished_at"], status=job["exit_code"] or 0)
    return [batch, *steps]


def shown_of(job: Job, step: StepRecord, unit: str) -> dict[str, object]:
    """By title. As in Slurm, a step leaves the other fields empty."""
    ended_at = step.ended_at or job["finished_at"]
    elapsed = max(0, int((ended_at or time.time()) - step.began_at))
    status, gpus = step.status or 0, f",gres/gpu={step.gpus}" * bool(step.gpus)
    shown: dict[str, object] = {
        "JobID": f"{job.id}.{step.id}",
        "JobIDRaw": f"{job['id']}.{step.id}",
        "JobName": step.name,
        "AllocTRES": f"cpu={step.cpus},node={len(step.nodes)}{gpus}",
        "CPUTime": format_duration(elapsed * step.cpus, True),
        "CPUTimeRAW": elapsed * step.cpus,
        "Elapsed": format_duration(elapsed, True),
        "ElapsedRaw": elapsed,
        "End": format_moment(ended_at, "Unknown"),
        "ExitCode": f"{max(0, status)}:{max(0, -status)}",
        "NodeList": compress_hosts(step.nodes),
        "NTasks": step.tasks,
        "State": _state_of(job, step) if ended_at else "RUNNING",
    }
    shown |= dict.fromkeys(("AllocCPUS", "NCPUS", "ReqCPUS"), step.cpus)
    shown |= dict.fromkeys(("AllocNodes", "NNodes", "ReqNodes"), len(step.nodes))
    shown |= dict.fromkeys(("Eligible", "Start", "Submit"), format_moment(step.began_at, ""))
    if step.most_memory:
        sizes = {"MaxRSS": step.most_memory, "AveRSS": step.mean_memory}
        shown |= {title: format_size(n >> 10 << 10, unit or "K") for title, n in sizes.items()}
    return shown


def format_cpu_time(title: str, steps: list[StepRecord]) -> str:
    """Under an hour it is minutes, seconds and thousandths."""
    thousandths = round(1000 * sum(map(CPU_TIMES[title], steps)))
    minutes, rest = divmod(thousandths, 60_000)
    if thousandths and minutes < 60:
        return f"{minutes:02}:{rest / 1000:06.3f}"
    return format_duration(thousandths / 1000, True)


def _state_of(job: Job, step: StepRecord) -> str:
    if step.status == 0:
        return "COMPLETED"
    if job.state == "OUT_OF_MEMORY" and (step.id == BATCH or step.status in (None, -9)):
        return job.state
    was_stopped = step.id == BATCH and job.state not in ("FAILED", "RUNNING")
    return "CANCELLED" if was_stopped or step.status is None or step.status < 0 else "FAILED"
