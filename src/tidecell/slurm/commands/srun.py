"""`srun`: start tasks in this job's allocation, or else in a new one."""

import os
from collections.abc import Mapping
from pathlib import Path

from tidecell.slurm import options as table
from tidecell.slurm.allocations import allocated
from tidecell.slurm.amounts import parse_open_mode
from tidecell.slurm.arguments import Options
from tidecell.slurm.program import warn
from tidecell.slurm.running.launcher import Launcher
from tidecell.slurm.running.steps import is_cyclic, is_known_binding
from tidecell.slurm.running.wire import Agents, BrokenError
from tidecell.specs.errors import InputError

# The allocation has dealt with these, so its one step has all of it.
_SPENT = ("nodes", "nodelist", "nodefile", "exclude", "time", "immediate")
_SPENT_GPUS = ("gpus", "gpus-per-node", "gres")
_OF_A_STEP = {
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_WAIT": "wait",
    "SRUN_ERROR": "error",
    "SRUN_INPUT": "input",
    "SRUN_OUTPUT": "output",
}


def main(arguments: list[str]) -> int:
    typed, command = table.SRUN.parse(arguments)
    if not command:
        raise InputError("No command given to execute.")
    if ":" in command and (
        command[0] == ":" or "".join(command[command.index(":") + 1 :])[:1] == "-"
    ):
        raise InputError(table.HETEROGENEOUS)
    if typed.get("pty"):
        raise InputError("a port in --pty is not supported by Tidecell")
    own = os.environ.get("SLURM_JOB_ID")
    agents = Agents.named_in(os.environ) if own else None
    if typed.get("jobid", own) != own or ("jobid" in typed and not agents):
        remedy = f"`tidecell exec -it {typed['jobid']}` enters it"
        raise InputError(f"--jobid of another job is not supported by Tidecell; {remedy}")
    given = Options(
        (name, os.environ[each]) for each, name in _OF_A_STEP.items() if os.environ.get(each)
    )
    given |= {"label": ""} if os.environ.get("SLURM_LABELIO") else {}
    options = table.merged(
        [given, typed] if agents else [table.from_variables("SLURM_"), given, typed]
    )
    table.review(options, table.SRUN)
    options.read("open-mode", parse_open_mode)
    is_cyclic(options.get("distribution", ""))
    if not is_known_binding(options.get("gpu-bind", "")):
        warn(table.no_effect(["gpu-bind"], "Tidecell knows none, single, per_task and map_gpu"))
    if agents:
        _note_what_a_step_lacks(options)
        return run_step(options, command, os.environ)
    with allocated(options, Path(command[0]).name) as allocation:
        step = Options(each for each in options.items() if each[0] not in _SPENT + _SPENT_GPUS)
        allocation.code = run_step(step, command, environment_in(allocation.variables))
        return allocation.code


def environment_in(variables: Mapping[str, str]) -> dict[str, str]:
    """This process's, as one of that allocation's and of no other."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SLURMD_"))}
    return {**own, **variables}


def run_step(options: Options, command: list[str], environment: Mapping[str, str]) -> int:
    agents = Agents.named_in(environment)
    assert agents
    try:
        return Launcher(agents, options, environment).run(command)
    except BrokenError as error:
        job = environment.get("SLURM_JOB_ID")
        raise InputError(
            f"Unable to create step for job {job}, which may have ended: {error}"
        ) from None


def _note_what_a_step_lacks(options: Options) -> None:
    if "dependency" in options:
        raise InputError("--dependency between steps is not supported by Tidecell")
    if names := [each for each in table.names_in(table.OF_ALLOCATIONS) if each in options]:
        warn(table.no_effect(names, "this is a step of a job that has its nodes"))
    if names := [each for each in table.MEMORY if options.get(each, "0") != "0"]:
        warn(table.no_effect(names, "a job's steps share its memory"))
