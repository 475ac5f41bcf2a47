"""On a folder that stands in for the machine. `make test-vm` has a real systemd."""

import getpass
import os
import socket

import pytest

from tidecell.node import systemd


def started_in(root, group):
    (root / "proc/self").mkdir(parents=True)
    (root / "run/systemd/system").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text(f"0::{group.format(os.getuid())}\n")


@pytest.mark.parametrize("lingers", [True, False])
def test_work_under_a_users_manager_outlives_a_logout_only_with_lingering(tmp_path, lingers):
    started_in(tmp_path, "/user.slice/user-{0}.slice/user@{0}.service/app.slice/run.scope")
    (lingering := tmp_path / "var/lib/systemd/linger").mkdir(parents=True)
    (lingering / (getpass.getuser() if lingers else "someone-else")).touch()
    [check] = systemd.logout_checks(tmp_path)
    assert (check.works, "loginctl enable-linger" in check.detail) == (lingers, not lingers)


def test_a_system_unit_belongs_to_no_login(tmp_path):
    started_in(tmp_path, "/tidecell.slice/tidecell.service")
    assert systemd.logout_checks(tmp_path) == []


def test_systemd_is_told_when_the_server_answers(live):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0tidecell-test-{os.getpid()}")
        live.env["NOTIFY_SOCKET"] = f"@tidecell-test-{os.getpid()}"
        live.up()
        manager.settimeout(60)
        assert manager.recv(100) == b"READY=1"
