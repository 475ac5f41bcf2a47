"""A state folder on a network file system. Only the table of mounts is pretended."""

import os
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.live import until_exists
from tidecell import InputError, ServerError
from tidecell.client.state import StateFolder
from tidecell.specs import mounts

WITH_MOUNTS = """
import pathlib
from tidecell.specs import mounts
mounts.MOUNTS = pathlib.Path("{table}")
"""


@pytest.fixture
def mount(live, monkeypatch):
    monkeypatch.setattr(mounts, "MOUNTS", live.folder / "mounts")

    def mount(kind, options="rw", place=live.folder):
        line = f"server:/home {str(place).replace(' ', chr(92) + '040')} {kind} {options} 0 0"
        mounts.MOUNTS.write_text(f"/dev/sda / ext4 rw 0 0\nauto {place} autofs rw 0 0\n{line}\n")

    return mount


def test_the_nearest_and_latest_mount_counts(live, mount):
    mount("nfs4", place=live.folder / "my home")
    assert mounts.network_mount_of(live.folder / "my home/new").shares_locks
    assert not mounts.network_mount_of(live.folder / "my home2")
    for kind, options in (("nfs", "rw,nolock"), ("lustre", "localflock"), ("fuse.sshfs", "rw")):
        mount(kind, options)
        assert not mounts.network_mount_of(live.state).shares_locks
    mount("fuseblk")
    assert not mounts.network_mount_of(live.state)


def test_on_nfs_a_folder_works_without_the_write_ahead_log(live, mount):
    live.up().reaches(live.submit("runs", until_exists("go")), "running")
    live.server.kill()
    live.server.wait()
    mount("nfs4")
    live.patch(WITH_MOUNTS.format(table=mounts.MOUNTS))
    live.up()
    (live.folder / "go").touch()
    assert live.finished("runs")["starts"] == 1
    assert not [*live.state.glob("*-wal"), *live.state.glob("*-shm")]
    with closing(sqlite3.connect(live.state / "tidecell.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() != ("wal",)
    live.cli("backup", "saved.zip")
    live.cli("restore", "saved.zip", "--state", "restored")


def test_another_machine_takes_no_folder_that_is_in_use(live, mount, monkeypatch):
    def on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return StateFolder(live.state)

    mount("nfs4")
    with on("first").claimed():
        on("first").publish("http://127.0.0.1:1")
        assert on("second").url() is None  # There, that port is someone else's.
        with pytest.raises(ServerError, match="last on first"):
            live.client.status()

    (attempt := live.state / "running/attempts/1.1").mkdir(parents=True)
    with pytest.raises(InputError, match=r"first, which has replicas.*--state"):
        on("second").claimed().__enter__()
    attempt.rmdir()

    on("first").publish("http://127.0.0.1:1")
    mount("nfs", "rw,nolock")
    with pytest.raises(InputError, match="first, which may be running a server"):
        on("second").claimed().__enter__()
    mount("nfs4")  # The lock shows that it has died.
    with on("second").claimed():
        assert on("first").other_host() == "second"

    on("second").publish("http://127.0.0.1:1")
    mount("nfs", "rw,nolock")
    os.utime(live.state / "url", (0, 0))  # So does a long silence.
    with on("third").claimed():
        assert on("second").other_host() == "third"
