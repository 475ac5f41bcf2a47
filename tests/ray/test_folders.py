"""A node's copies of a job's folders, with no running Ray."""

import os
import shutil
import time

from tidecell.backends.ray.folders import Folders
from tidecell.backends.ray.versions import (
    MOST_CARRIED,
    Held,
    Version,
    merge,
    too_large,
    versions_in,
)


def start(tmp_path, node, replica, number, *others):
    """A replica's folder at that start of its job, with what the other folders have."""
    folder = Folders(tmp_path / node, node).at(tmp_path / node / f"jobs/1/main.{replica}")
    folder.begin(number, None)
    copies = {str(each.path): each for each in (folder, *others)}
    inventories = {key: {each.path.name: each.written()} for key, each in copies.items()}
    latest, seen = merge(versions_in(inventories, False), folder.author), folder.written()
    wanted = {path: held for path, held in latest.items() if held.version != seen.get(path)}
    staged = tmp_path / f"staged-{number}"
    for path, held in wanted.items():
        if held.version.kind in ("file", "link"):
            (staged / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(copies[held.node].path / path, staged / path, follow_symlinks=False)
    folder.update({path: held.version for path, held in wanted.items()}, staged, seen)
    return folder


def test_a_later_start_wins_whatever_the_clocks_say_and_whichever_replica_saved(tmp_path):
    first = start(tmp_path, "a", 0, 0)
    (first.path / "model").write_text("early")
    os.utime(first.path / "model", (2**32, 2**32))
    second = start(tmp_path, "b", 1, 1, first)
    (second.path / "model").write_text("late")
    assert (start(tmp_path, "a", 0, 2, second).path / "model").read_text() == "late"


def test_a_folder_may_become_a_link_and_a_link_a_folder(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("not the job's")
    first = start(tmp_path, "a", 0, 0)
    (first.path / "x").mkdir()
    (first.path / "x/file").touch()
    (first.path / "y").symlink_to(outside)
    second = start(tmp_path, "b", 0, 1, first)
    for old, new in ("xz", "yx", "zy"):
        (second.path / old).rename(second.path / new)
    again = start(tmp_path, "a", 0, 2, second).path
    assert ((again / "x").readlink(), (again / "y/file").read_text()) == (outside, "")
    assert (outside / "file").read_text() == "not the job's"


def test_the_newest_checkpoints_go_first_and_each_whole():
    def part(stamp):
        return Held(Version(0, stamp, "file", MOST_CARRIED // 5, ()), "a", "checkpoint")

    wanted = {f"step-{step}/{name}": part(step) for step in (1, 2, 3) for name in "ab"}
    assert too_large(wanted) == {"step-1"}


def test_a_finished_jobs_files_go_with_its_history_and_its_checkpoints_stay(tmp_path):
    folders = Folders(tmp_path, "a")
    for job in (1, 2):
        for name in ("main.0", "checkpoint"):
            (folder := folders.at(folders.home(job) / name)).begin(0, None)
            (folder.path / "model").touch()
    folders.forget(time.time() - 3600, unfinished=set())
    assert len(list(tmp_path.rglob("model"))) == 4
    folders.forget(time.time() + 3600, unfinished={2})
    assert [sorted(folders.inventory(job)) for job in (1, 2)] == [
        ["checkpoint"],
        ["checkpoint", "main.0"],
    ]
