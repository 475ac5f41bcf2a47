"""A CPU cgroup for each of pytest's workers.

Batch jobs run in idle time. Without a group, one worker's would starve while the others are busy.
"""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

from tidecell.node.cgroups import Cgroups, version_of


def own_group():
    """None unless groups can be made in it. Version 2 would need one with no other process."""
    if version_of(Path("/sys/fs/cgroup")) == 2:
        return None
    return Cgroups("tests").parents.get("cpu")


def worker_count():
    """Tests wait about as much as they compute, so a core has time for two."""
    return len(os.sched_getaffinity(0)) * (2 if own_group() else 1)


@contextmanager
def group_of_its_own():
    if not (parent := own_group()):
        yield
        return
    group = parent / f"tidecell-tests-{os.getpid()}"
    group.mkdir()
    (group / "cgroup.procs").write_text("0")
    try:
        yield
    finally:
        (parent / "cgroup.procs").write_text("0")
        for each, _, _ in os.walk(group, topdown=False):
            with suppress(OSError):
                Path(each).rmdir()


@contextmanager
def ahead_of_the_others():
    """For a test that measures waits for the CPU, which other workers must not cause."""
    shares = own_group() / "cpu.shares"
    usual = shares.read_text()
    shares.write_text(str(64 * int(usual)))
    try:
        yield
    finally:
        shares.write_text(usual)
