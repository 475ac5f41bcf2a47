"""A CPU cgroup for each of pytest's workers.

Batch jobs run in idle time. Without a group, one worker's would starve while the others are busy.
"""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

from tidecell.node.cgroups import Cgroups, label_of, version_of


def groups_for(label):
    """None with version 2, which would need a group that has no other process."""
    return Cgroups(label) if version_of(Path("/sys/fs/cgroup")) == 1 else None


def sweep_groups_of(state):
    if groups := groups_for(label_of(state)):
        groups.sweep(kept=())


def own_group():
    """None unless groups can be made in it."""
    groups = groups_for("tests")
    return groups and groups.parents.get("cpu")


def worker_count():
    """Tests wait about as much as they compute, so a core has time for two."""
    return len(os.sched_getaffinity(0)) * (2 if own_group() else 1)


@contextmanager
def group_of_its_own():
    if not (parent := own_group()):
        yield
        return
    group = parent / f"tidecell-tests-{os.getpid()}"
    group.mkdir(exist_ok=True)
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
