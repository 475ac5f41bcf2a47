"""What decides whether a machine may join, with no Ray."""

import os
import pwd
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tidecell import InputError
from tidecell.backends.ray.machines import checks, invitations, keeper, leaving
from tidecell.backends.ray.machines.member import Member, Running, Settings, files_beside
from tidecell.backends.ray.machines.starting import HeadOptions, wants_head
from tidecell.node.accounts import as_owner_of, give_folder
from tidecell.node.gpus import Gpus

HEAD = checks.Facts(tidecell="0.2.0", ray="2.61.0", python="3.11", is_root=True, clock=1000)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tidecell": "0.1.0"}, "has Tidecell 0.1.0 and the head has 0.2.0"),
        ({"ray": "2.61.1"}, "install ray==2.61.0"),
        ({"python": "3.12"}, "install Tidecell with Python 3.11"),
        ({"clock": 1120}, "clock is 2m ahead of the head's"),
        ({"clock": 989}, "clock is 11s behind the head's"),
        ({"is_root": False}, "join as root"),
    ],
)
def test_each_difference_from_the_head_has_its_message(change, said):
    [fault] = checks.mismatches(HEAD.model_copy(update=change), HEAD)
    assert said in fault


def test_root_does_not_join_a_users_head_and_a_few_seconds_do_not_matter():
    [fault] = checks.mismatches(HEAD, HEAD.model_copy(update={"is_root": False, "clock": 1003}))
    assert "join as a user" in fault


def test_gpus_that_would_go_unused_are_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(checks, "find_gpus", Gpus)
    assert checks.checked_gpus(None, tmp_path) == Gpus()
    (card := tmp_path / "sys/bus/pci/devices/0000:17:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    with pytest.raises(InputError, match="an NVIDIA GPU and no driver"):
        checks.checked_gpus(None, tmp_path)
    monkeypatch.setattr(checks, "find_gpus", lambda: Gpus(fault="Driver Not Loaded"))
    with pytest.raises(InputError, match="Driver Not Loaded"):
        checks.checked_gpus(None, tmp_path)
    assert checks.checked_gpus(0, tmp_path) == Gpus()


def test_the_heads_address_is_that_of_its_best_default_route(tmp_path, monkeypatch):
    (tmp_path / "proc/net").mkdir(parents=True)
    (tmp_path / "proc/net/route").write_text(
        "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"
        "docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0\n"
        "wlan0 00000000 016433C6 0003 0 0 600 00000000 0 0 0\n"
        "eth0 00000000 010200C0 0003 0 0 100 00000000 0 0 0\n"
    )
    named = {"docker0": "172.17.0.1", "wlan0": "198.51.100.7", "eth0": "192.0.2.7"}
    found = {name: [SimpleNamespace(family=2, address=each)] for name, each in named.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    assert checks.own_address(tmp_path) == "192.0.2.7"


def test_with_no_address_a_ray_that_is_there_is_still_used(tmp_path, monkeypatch):
    running = []
    monkeypatch.setattr(psutil, "process_iter", lambda _: running)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert wants_head(tmp_path, HeadOptions(), has_had_nodes=False)
    assert not wants_head(tmp_path, HeadOptions(), has_had_nodes=True)
    running.append(SimpleNamespace(info={"name": "raylet"}))
    assert not wants_head(tmp_path, HeadOptions(), has_had_nodes=False)
    running.clear()
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert not wants_head(tmp_path, HeadOptions(), has_had_nodes=False)
    assert wants_head(tmp_path, HeadOptions("127.0.0.1"), has_had_nodes=True)
    Member.head_of(tmp_path).keep(Settings(name="head", files=tmp_path))
    assert wants_head(tmp_path, HeadOptions(), has_had_nodes=True)


def test_ray_is_given_every_guard_whatever_the_user_has_set(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/ann", "RAY_USAGE_STATS_ENABLED": "1"})
    settings = Settings(name="b", files=files_beside(tmp_path / "b"))
    keeper._set_environment(Member(tmp_path / "b"), settings, tmp_path)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"


def test_what_an_earlier_ray_left_or_a_job_that_wrote_nothing_keeps_no_machine(tmp_path):
    (own := Member(tmp_path / "own")).keep(Settings(name="b", files=tmp_path))
    (home := tmp_path / "jobs/1/checkpoint").mkdir(parents=True)
    leaving.note_awaited(own, {home.parent: "train"})
    (attempt := tmp_path / "store/b/running/attempts/1.1").mkdir(parents=True)
    os.utime(attempt, (0, 0))
    with keeper._locked(own):
        own.publish(Running(address="", ray_address=""))
        assert leaving.reason_to_stay(own) is None
        (home / "saved").touch()
        assert "the latest files of train" in leaving.reason_to_stay(own)
        attempt.with_name("2.1").mkdir()
        assert "b runs 1 replica" in leaving.reason_to_stay(own)
    assert leaving.reason_to_stay(own) is None


@pytest.mark.parametrize("form", ["{}", " tidecell join {}\r\n", "12:00:01 tidecell join {}"])
def test_a_line_is_read_as_it_is_pasted(form):
    url = f"https://192.0.2.7:7471/1798867200-{'a' * 32}-{'b' * 40}"
    assert invitations.parse(form.format(url))[:2] == ("192.0.2.7", 7471)


@pytest.mark.skipif(os.geteuid() != 0, reason="switching accounts needs root")
def test_root_follows_no_link_of_a_jobs_to_where_the_job_could_not_go():
    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o755)
        give_folder(own := top / "own", "daemon")
        (own / "out").symlink_to(top)
        with as_owner_of(own):
            (own / "file").touch()
            with pytest.raises(PermissionError):
                (own / "out/file").touch()
        (top / "afterwards").touch()
        assert (own / "file").stat().st_uid == pwd.getpwnam("daemon").pw_uid
        assert (top / "afterwards").stat().st_uid == 0
