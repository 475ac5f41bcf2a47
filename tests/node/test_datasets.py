"""A machine's caches of datasets, and the copies that are made of them."""

import os
import shutil
from types import SimpleNamespace

import pytest

from tests.live import soon
from tidecell.node.datasets import manifests
from tidecell.node.datasets.caches import Caches, CacheState
from tidecell.node.datasets.manifests import BadCopyError, Manifest
from tidecell.node.runs import Order, Runs
from tidecell.specs import Dataset
from tidecell.transfer.packing import entries

MI = 2**20


@pytest.fixture
async def machine(tmp_path, monkeypatch):
    """Its disk has 10Mi, with a to d of 2Mi each, used in that order."""
    folder, evicted = tmp_path / "datasets", []

    def disk_usage(_):
        used = sum(each.stat().st_size for each in folder.glob("*/data"))
        return SimpleNamespace(total=10 * MI, free=10 * MI - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    runs = Runs(tmp_path / "runs", lambda _: None, lambda _: None)
    caches = Caches(folder, tmp_path / "caches", runs, evicted.append)
    for number, name in enumerate("abcd"):
        (folder / name).mkdir(parents=True)
        (folder / name / "data").write_bytes(os.urandom(2 * MI))
        caches.mark(name, CacheState.WHOLE)
        os.utime(caches.records / f"{name}.state", (number, number))
    yield SimpleNamespace(caches=caches, runs=runs, evicted=evicted, folder=folder)
    for name in runs.names():
        runs.release(name)
    await soon(lambda: not runs.confinements())


@pytest.mark.anyio
@pytest.mark.parametrize(("size", "gone"), [("1Mi", ""), ("2Mi", "a"), ("5Mi", "ab"), ("1Ti", "")])
async def test_only_as_many_go_as_make_room_and_the_least_recently_used_first(machine, size, gone):
    await machine.caches.make_room(Dataset(name="new", size=size), keep=())
    assert machine.evicted == list(gone)
    assert {each.name for each in machine.folder.iterdir()} == set("abcd") - set(gone)


@pytest.mark.anyio
async def test_none_goes_that_is_read_sent_or_wanted_or_that_is_not_ours(machine, tmp_path):
    caches = machine.caches
    machine.runs.start("1", Order("sleep 600", "/", {"PATH": os.defpath}, tmp_path / "log", "r"))
    caches.began("1", ["a"])
    os.utime(caches.records / "a.state", (0, 0))
    (caches.records / "d.state").unlink()
    with caches.pinned("b"):
        await caches.make_room(Dataset(name="new", size="2Mi"), keep=["c"])
    assert machine.evicted == []
    await caches.make_room(Dataset(name="new", size="2Mi"), keep=())
    assert machine.evicted == ["b"]
    assert (caches.has_lost(["a", "b"]), caches.has_lost(["b"])) == (True, False)

    caches.touch("1")  # As when it exits.
    machine.runs.release("1")
    await soon(lambda: not machine.runs.confinements())
    await caches.make_room(Dataset(name="new", size="4Mi"), keep=())
    assert machine.evicted[2:] == ["c"]


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source" / "part").mkdir(parents=True)
    for name in ("one", "two", os.fsdecode(b"\xff odd\n")):
        (folder / name).write_text(ascii(name))
    folder.chmod(0o750)
    (tmp_path / "source/link").symlink_to("part/one")
    return tmp_path / "source"


def copy(source, contents, target, had=None):
    asked = []

    def read(paths):
        asked.extend(paths)
        return entries(source, {path: f"./{path}" for path in paths})

    return manifests.copy(contents, target, had or Manifest(), read), asked


def test_a_copy_is_mended_with_only_the_files_that_differ(source, tmp_path):
    contents, target = Manifest.of(source).contents, tmp_path / "copy"
    copy(source, contents, target)[0].save(tmp_path / "manifest")
    manifest = Manifest.load(tmp_path / "manifest")
    (target / "added").touch()
    os.utime(target / "part/two")
    assert manifest.faults_in(target) == []

    before = (target / "part/one").stat()
    (target / "part/one").write_text("'eno'")
    os.utime(target / "part/one", ns=(before.st_atime_ns, before.st_mtime_ns))
    (target / "link").unlink()
    assert manifest.faults_in(target) == ["link", "part/one"]
    del contents["part/two"]
    assert copy(source, contents, target, manifest)[1] == ["link", "part/one"]
    (target / "added").unlink()
    assert Manifest.of(target).contents == contents
    assert (target / "part").stat().st_mode & 0o777 == 0o750


def test_a_file_that_arrives_damaged_never_takes_its_place(source, tmp_path):
    contents = Manifest.of(source).contents
    (source / "part/two").write_text("'owt'")
    with pytest.raises(BadCopyError, match="part/two"):
        copy(source, contents, tmp_path / "copy")
    assert not (tmp_path / "copy/part/two").exists()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("target", ["/scratch/data", "../../elsewhere"])
def test_data_that_is_not_in_the_folder_cannot_be_copied(source, tmp_path, target):
    assert Manifest.of(source).can_be_copied()
    (source / "part/out").symlink_to(target)
    assert not Manifest.of(source).can_be_copied()
    (tmp_path / "empty/folder").mkdir(parents=True)
    assert not Manifest.of(tmp_path / "empty").can_be_copied()
