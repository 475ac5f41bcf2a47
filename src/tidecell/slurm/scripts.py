"""Batch scripts, and the options in their #SBATCH lines."""

import os
import re
import shlex
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from pathlib import Path

from tidecell.slurm.arguments import Options
from tidecell.slurm.options import HETEROGENEOUS, SBATCH
from tidecell.slurm.program import warn
from tidecell.specs.errors import InputError

LARGEST = 4 * 2**20  # As in Slurm.

_DIRECTIVE = re.compile(r"#(?:SBATCH(?=[\s-]|$)|SLURM(?=\s+-))")  # The second is the old one.
_MEANT_AS_ONE = re.compile(r"\s*#sbatch\s*-", re.IGNORECASE)
# Slurm sets some of these, and many sites' prologs the first.
_NOT_SET = re.compile(
    r"\$\{?(SLURM_(?:TMPDIR|TASK_PID|TOPOLOGY_ADDR|STEP_RESV_PORTS))\b(?!:?[-=?+])"
)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")


def cleaned(data: bytes) -> str:
    """The script as it is to run. One that was saved on Windows loses its mark and its CRs."""
    if len(data) > LARGEST:
        raise InputError(f"Batch script is over {LARGEST >> 20} MB")
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise InputError("Batch script is in UTF-16; save it as UTF-8")
    data = data.removeprefix(BOM_UTF8)
    if not data.strip():
        raise InputError("Batch script is empty!")
    if b"\0" in data:
        raise InputError("Batch script contains a NUL character; to run a program, use --wrap")
    if not data.startswith(b"#!"):
        raise InputError(
            "This does not look like a batch script. The first line must start with #! followed "
            "by the path to an interpreter. For instance: #!/bin/sh"
        )
    first_end = re.search(rb"\r\n?|\n", data)
    return os.fsdecode(data.replace(first_end[0], b"\n") if first_end else data)


def options_in(script: str, ignores_pbs: bool = False) -> Options:
    """Those before its first command. It warns of any that Slurm would pass over."""
    words: list[str] = []
    is_header, passed_over, foreign = True, [], None
    for number, line in enumerate(script.split("\n"), 1):
        is_header = is_header and line.lstrip()[:1] in ("", "#")
        if is_header and _DIRECTIVE.match(line):
            words += _words_of(line, number)
        elif _MEANT_AS_ONE.match(line):
            passed_over.append(number)
        elif is_header and line.startswith(("#PBS ", "#BSUB ")):
            foreign = line.split()[0]
    options, _ = SBATCH.parse(words)
    if foreign and not (ignores_pbs or "ignore-pbs" in options):
        if not options:
            raise InputError(f"{foreign} lines are not supported by Tidecell; write #SBATCH ones")
        warn(f"its {foreign} lines have no effect")
    if passed_over:
        warn(
            f"#SBATCH in line {passed_over[0]} has no effect: as in Slurm, it must begin its line, "
            "in capitals, before the first command"
        )
    for name in ("output", "error", "input", "chdir"):
        if re.search(r"^~|\$[{(A-Za-z]", options.get(name, "")):
            warn(f"as in Slurm, --{name}={options[name]} is taken as it is, with nothing expanded")
    for name in sorted({*_NOT_SET.findall(script)} - os.environ.keys()):
        if f"{name}=" not in script:
            warn(f"the script uses ${name}, which Tidecell does not set")
    return options


def batch_script_in(command: Sequence[str], folder: Path) -> str | None:
    """The script that a command runs, alone or by a shell, if that has #SBATCH lines."""
    words = [word for word in command if not word.startswith("-")]
    by_shell = words[1:] and Path(words[0]).name in _SHELLS
    for name in words[1:2] if by_shell else words[:1]:
        try:
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    if re.search(rb"(?:^|[\r\n])(?:\xef\xbb\xbf)?#SBATCH[ \t]*-", file.read(2**16)):
                        return name
        except (OSError, ValueError):
            continue  # It may be a shell's own command, or a file that only the job can read.
    return None


def _words_of(line: str, number: int) -> list[str]:
    try:
        words = shlex.split(_DIRECTIVE.sub("", line, count=1).replace("\xa0", " "), comments=True)
        others = SBATCH.parse(words)[1]
    except (ValueError, InputError) as error:
        raise InputError(f"line {number} of the batch script: {error}") from None
    if others and others[0] in ("hetjob", "packjob", ":"):
        raise InputError(f"line {number} of the batch script: {HETEROGENEOUS}")
    if others:
        hint = "; its dash is not a plain -" * (others[0][:1] in ("\u2013", "\u2014", "\u2212"))
        raise InputError(
            f"Invalid directive found in batch script: {others[0]} (line {number}){hint}"
        )
    return words
