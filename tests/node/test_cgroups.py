"""Version 2 on a folder that stands in for its file system. `e2e` uses the machine's own."""

import os
import shutil
from pathlib import Path

import pytest

from tests.harness import SHARED, World, nodes
from tidecell.node.cgroups import Cgroups
from tidecell.node.isolation import Confinement, Isolation


@pytest.fixture
def scope(tmp_path):
    own = tmp_path / "sys/fs/cgroup/user.slice/run.scope"
    own.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/user.slice/run.scope\n")
    for group in (own, own.parents[1]):
        (group / "cgroup.controllers").write_text("cpu memory pids\n")
    (own / "cgroup.subtree_control").touch()
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n")
    return own


def test_the_server_steps_into_a_leaf_and_each_replica_gets_its_limits(tmp_path, scope):
    groups = Cgroups("x", tmp_path)
    assert (scope / "tidecell-server/cgroup.procs").read_text() == str(os.getpid())
    [leaf] = set(groups.make("1.1", "batch", weight=2.5, memory=2**30).values())
    groups.set_quota(leaf, 0.25)
    assert leaf == scope / "tidecell-x-batch/1.1"
    assert (leaf.parent / "cgroup.subtree_control").read_text() == "+cpu +memory"
    assert {file.name: file.read_text() for file in leaf.iterdir()} == {
        "cpu.weight": "250",
        "cpu.max": "25000 100000",
        "memory.max": str(2**30),
        "memory.swap.max": "0",
        "memory.oom.group": "1",
    }
    groups.set_quota(leaf, None)
    assert (leaf / "cpu.max").read_text() == "max 100000"


def confined(world, groups, is_crowded=False):
    isolation, held = Isolation(groups, [{0, 1, 2, 3}]), {}
    isolation.is_crowded = is_crowded
    for launch in world.alive.values():
        held[launch.job.name] = isolation.confine(launch, held.values())
    return isolation, held


def branch_has(held, file):
    return (Path(held.groups["cpu"]).parent / file).read_text()


@pytest.mark.parametrize(("has_idle", "file"), [(True, "cpu.idle"), (False, "cpu.weight")])
def test_batch_work_alone_yields_by_cpu_idle_or_else_by_the_least_weight(
    tmp_path, scope, has_idle, file
):
    world, groups = World(nodes(1, gpu=0, labels=SHARED)), Cgroups("x", tmp_path)
    groups.has_idle = has_idle
    world.submit("batch", cpu=1)
    world.submit("firm", cpu=1, priority="P0")
    world.deploy("bronze", cpu=0.25)
    isolation, held = confined(world, groups)
    batch, firm, bronze = held.values()
    assert branch_has(batch, file) == "1"
    assert [branch_has(each, "cpu.weight") for each in (firm, bronze)] == ["800", "200"]
    isolation.balance([batch, firm])
    assert [branch_has(each, "cpu.weight") for each in (firm, batch)] == ["800", "200"]


def test_in_a_crowd_batch_work_weighs_as_a_process_and_services_far_more(tmp_path, scope):
    world, groups = World(nodes(1, gpu=0, labels=SHARED)), Cgroups("x", tmp_path)
    groups.has_idle = True
    world.submit("batch", cpu=1, priority="P3")
    world.deploy("bronze", cpu=0.25)
    _, held = confined(world, groups, is_crowded=True)
    assert [branch_has(each, "cpu.weight") for each in held.values()] == ["100", "3200"]
    leaf = Path(held["batch"].groups["cpu"])
    assert [(group / "cpu.idle").read_text() for group in (leaf, leaf.parent)] == ["0", "0"]


def test_batch_work_leaves_room_for_an_adopted_service_up_to_its_booking(tmp_path, scope):
    world = World(nodes(1, gpu=0, labels=SHARED))
    world.submit("batch", cpu=1)
    isolation, held = confined(world, Cgroups("x", tmp_path))
    held["game"] = Confinement(online=True, adopts=True, cpu=2)
    for used, cap in ((1.0, "250000"), (3.0, "200000"), (0.0, "max")):
        isolation.leave_room(held, {"game": used})
        assert branch_has(held["batch"], "cpu.max") == f"{cap} 100000"


def test_memory_is_a_limit_only_where_it_is_stated(tmp_path, scope):
    world = World(nodes(1, gpu=8))
    world.submit("stated", gpu=1, memory="1Gi")
    world.submit("implied", gpu=0.1)
    _, held = confined(world, Cgroups("x", tmp_path))
    limited = [name for name, h in held.items() if Path(h.groups["memory"], "memory.max").exists()]
    assert (limited, held["implied"].memory > 0) == (["stated"], True)


def test_a_unit_that_is_given_holds_the_groups_and_the_servers_own_can_restart(
    tmp_path, scope, monkeypatch
):
    work = shutil.copytree(scope, scope.parent / "work.service")
    (work / "cgroup.procs").write_text("77\n")
    monkeypatch.setenv("TIDECELL_CGROUP", "/user.slice/work.service")
    groups = Cgroups("x", tmp_path)
    assert (groups.parents["cpu"], groups.divided) == (work, None)
    assert (work / "tidecell-holder/cgroup.procs").read_text() == "77"
    assert (scope / "cgroup.subtree_control").read_text() == ""


def test_a_server_in_a_new_scope_goes_back_to_where_its_replicas_are(tmp_path, scope):
    earlier = shutil.copytree(scope, scope.parent / "earlier.scope")
    (scope.parent / "cgroup.procs").touch()
    groups = Cgroups("x", tmp_path, earlier={"cpu": earlier, "memory": earlier})
    assert set(groups.make("2.1", "services", 1, 0).values()) == {
        earlier / "tidecell-x-services/2.1"
    }
    assert (earlier / "tidecell-server/cgroup.procs").read_text() == "0"


def test_only_looking_changes_nothing(tmp_path, scope):
    before = {file: file.read_text() for file in scope.iterdir()}
    assert Cgroups("x", tmp_path, only_look=True).faults == {}
    assert {file: file.read_text() for file in scope.iterdir()} == before


def test_a_group_that_others_share_is_left_as_it_is(tmp_path, scope):
    (scope / "cgroup.procs").write_text(f"{os.getpid()}\n1\n")
    before = {file: file.read_text() for file in scope.iterdir()}
    groups = Cgroups("x", tmp_path)
    assert groups.make("1.1", "firm", weight=1, memory=0) == {}
    assert "other processes share it; run `loginctl enable-linger`" in groups.faults["cpu"]
    assert {file: file.read_text() for file in scope.iterdir()} == before
