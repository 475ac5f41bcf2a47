"""`salloc`: hold nodes while a command runs here, or a shell on the first of them."""

import os
import signal
import subprocess
from pathlib import Path

from tidecell.slurm.allocations import allocated
from tidecell.slurm.arguments import Options
from tidecell.slurm.commands.srun import environment_in, run_step
from tidecell.slurm.options import HETEROGENEOUS, SALLOC, from_variables, merged, review
from tidecell.slurm.program import say
from tidecell.slurm.running.tasks import exit_code_of
from tidecell.specs.errors import InputError


def main(arguments: list[str]) -> int:
    typed, command = SALLOC.parse(arguments)
    if command[:1] == [":"]:
        raise InputError(HETEROGENEOUS)
    options = merged([from_variables("SALLOC_"), typed])
    review(options, SALLOC)
    tell = (lambda _: None) if "quiet" in options else say
    with allocated(options, Path(command[0]).name if command else "interactive") as allocation:
        tell(f"Granted job allocation {allocation.id}")
        environment = environment_in(allocation.variables)
        if command:
            allocation.code = _run_here(command, environment, options.get("chdir"))
        else:
            # On the node, since a shell here would see GPUs that are not the job's.
            step = Options({"ntasks": "1", "overlap": "", "preserve-env": ""})
            step |= {"pty": ""} if os.isatty(0) else {}
            step |= {"chdir": options["chdir"]} if "chdir" in options else {}
            allocation.code = run_step(step, [os.environ.get("SHELL", "/bin/sh")], environment)
        tell(f"Relinquishing job allocation {allocation.id}")
        return allocation.code


def _run_here(command: list[str], environment: dict[str, str], folder: str | None) -> int:
    try:
        process = subprocess.Popen(command, env=environment, cwd=folder)
    except OSError as error:
        raise InputError(f"Unable to run {error.filename}: {error.strerror}") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the command too.
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: process.send_signal(number))
    return exit_code_of(process.wait())
