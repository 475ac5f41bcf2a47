"""The batch script's process, with its output files."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from tidecell.slurm.patterns import file_name
from tidecell.slurm.plans import Plan
from tidecell.slurm.running.children import Child
from tidecell.slurm.running.tasks import signal_group
from tidecell.specs.errors import InputError

_LOGIN_BASH = re.compile(r"\bbash\b.* (-[a-z]*l|--login)")


def open_output(name: str | Path, appends: bool) -> int:
    """Always for appending, since tasks and other jobs may write to the same file."""
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        return os.open(
            name, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * (not appends), 0o666
        )
    except OSError as error:
        raise InputError(f"cannot write to {name}: {error.strerror}") from None


class Batch:
    """Building it starts the script, or raises InputError."""

    def __init__(
        self, plan: Plan, environment: dict[str, str], folder: Path, commands: Path
    ) -> None:
        assert plan.script
        script = folder / "slurm_script"
        script.write_bytes(os.fsencode(plan.script))
        script.chmod(0o700)
        # Slurm would empty the files at a requeue, and lose what says why there was one.
        is_again = "SLURM_RESTART_COUNT" in environment
        appends = plan.open_mode == "append" if plan.open_mode else is_again
        output = file_name(plan.output, environment)
        error = file_name(plan.error or plan.output, environment)
        self._output = open_output(output, appends)
        self._error = self._output if error == output else open_output(error, appends)
        # It is given to its interpreter, since the folder may be on a disk that runs nothing.
        interpreter = plan.script.partition("\n")[0][2:].strip().split(None, 1)
        path = f"{commands}{os.pathsep}{environment.get('PATH', os.defpath)}"
        environment = environment | {"PATH": path}
        if _LOGIN_BASH.search(" ".join(interpreter)):
            environment["BASH_ENV"] = _after_login(folder, commands, environment.get("BASH_ENV"))
        try:
            with ExitStack() as stack:
                process = subprocess.Popen(
                    [*interpreter, script, *plan.arguments],
                    stdin=stack.enter_context(Path(file_name(plan.input, environment)).open("rb")),
                    stdout=self._output,
                    stderr=self._error,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as fault:
            self.note(message := f"cannot start the script: {fault.filename}: {fault.strerror}")
            raise InputError(message) from None
        self.shell = Child(process)

    def signal_all(self, number: int = 0) -> bool:
        """Returns whether the shell or any of its children is left. By default it only looks."""
        return signal_group(self.shell.pid, number)

    def note(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._error, os.fsencode(f"slurmstepd: error: {text}\n"))


def _after_login(folder: Path, commands: Path, its_own: str | None) -> str:
    """A file for bash to read after its profiles, since Debian's give PATH a new value."""
    lines = [f'export PATH={shlex.quote(str(commands))}:"$PATH"', "unset BASH_ENV"]
    if its_own:
        lines += [
            f"export BASH_ENV={shlex.quote(its_own)}",
            '[ ! -r "$BASH_ENV" ] || . "$BASH_ENV"',
        ]
    file = folder / "after_login"
    file.write_bytes(os.fsencode("\n".join([*lines, ""])))
    return str(file)
