"""`sbatch`: submit a batch script."""

import shlex
import sys
import time
from pathlib import Path

from tidecell.slurm import scripts
from tidecell.slurm.allocations import wait_for
from tidecell.slurm.amounts import parse_open_mode
from tidecell.slurm.api import Api, Data
from tidecell.slurm.arguments import Options
from tidecell.slurm.arrays import parse_array
from tidecell.slurm.jobs import Job
from tidecell.slurm.options import HETEROGENEOUS, SBATCH, from_variables, merged, review
from tidecell.slurm.program import say
from tidecell.slurm.submitting import Submission
from tidecell.slurm.times import format_moment
from tidecell.specs.errors import InputError


def main(arguments: list[str]) -> int:
    typed, words = SBATCH.parse(arguments)
    script, name = _script_of(typed, words)
    written = Options() if "wrap" in typed else scripts.options_in(script, "ignore-pbs" in typed)
    if "wrap" in written:
        raise InputError("--wrap is for the command line, and not for a script")
    options = merged([written, from_variables("SBATCH_"), typed])
    review(options, SBATCH)
    api = Api()
    submission = Submission(api, options, name, is_batch=True)
    if array := options.read("array", parse_array):
        submission.make_array(*array)
    streams = {
        "input": options.get("input") or "/dev/null",
        "output": options.get("output") or ("slurm-%A_%a.out" if array else "slurm-%j.out"),
        "error": options.get("error"),
    }
    streams = {key: "/dev/null" if each == "none" else each for key, each in streams.items()}
    mode = options.read("open-mode", parse_open_mode)
    plan = submission.plan._replace(script=script, arguments=tuple(words[1:]), open_mode=mode)
    submission.plan = plan._replace(**streams)  # type: ignore[arg-type]
    path = words and str(Path(words[0]).absolute())
    submission.annotate(
        command=f"{path} {shlex.join(words[1:])}".strip() if path else None, **streams
    )
    change = submission.send(dry_run="test-only" in options)
    id_ = change["documents"][0]["id"]
    if change["dry_run"]:
        _tell_of_start(change)
        return 0
    if "parsable" in options or "quiet" not in options:
        print(id_ if "parsable" in options else f"Submitted batch job {id_}", flush=True)
    return max(map(_exit_code_of, wait_for(api, id_)), default=1) if "wait" in options else 0


def _script_of(options: Options, words: list[str]) -> tuple[str, str]:
    """With the name that its job gets by default."""
    if words[:1] == [":"]:
        raise InputError(HETEROGENEOUS)
    if "wrap" in options:
        if words:
            raise InputError("Script arguments not permitted with --wrap option")
        return f"#!/bin/sh\n{options['wrap']}\n", "wrap"
    if not words:
        return scripts.cleaned(sys.stdin.buffer.read(scripts.LARGEST + 1)), "sbatch"
    try:
        with Path(words[0]).open("rb") as file:
            return scripts.cleaned(file.read(scripts.LARGEST + 1)), Path(words[0]).name
    except OSError as error:
        raise InputError(f"Unable to open file {words[0]}: {error.strerror}") from None


def _tell_of_start(change: Data) -> None:
    id_, wait = change["documents"][0]["id"], next(iter(change["waits"]), None)
    start = wait["estimated_start"] if wait else time.time()
    why = f": {wait['reason']['message']}" if wait else ""
    say(f"Job {id_} to start at {format_moment(start, 'Unknown')}{why}")


def _exit_code_of(job: Job) -> int:
    """A job that Tidecell ended gives 1."""
    return 0 if job.state == "COMPLETED" else int(job["exit_code"] or 1)
