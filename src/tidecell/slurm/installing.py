"""Writing the programs that stand for Slurm's commands."""

import shlex
import sys
from pathlib import Path

from tidecell.client.slurm_traces import COMMANDS, MARK
from tidecell.specs.errors import InputError

_LONGEST_SHEBANG = 127
_BODY = "from tidecell.slurm.program import run\n\nrun({command!r})\n"


def install_commands(folder: Path) -> tuple[str, ...]:
    """Native jobs get a PATH without that folder, so it may have nothing else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        found = {each.name for each in folder.iterdir()}
        if others := found - {MARK, *COMMANDS} if MARK in found else found:
            raise InputError(
                f"{folder} has other files, such as {min(others)}; name a folder for Slurm's "
                "commands alone, since native jobs get a PATH without it"
            )
        (folder / MARK).touch()
        for command in COMMANDS:
            (folder / command).write_text(_shebang() + _BODY.format(command=command))
            (folder / command).chmod(0o755)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    return COMMANDS


def _shebang() -> str:
    """A job's PYTHONPATH and folder are its own, so Python is told to look at neither."""
    direct = f"#!{sys.executable} -EP\n"
    if len(direct) <= _LONGEST_SHEBANG and " " not in sys.executable:
        return direct
    # The shell runs the second line, and Python takes it for a string.
    return f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} -EP \"$0\" \"$@\"\n' '''\n"
