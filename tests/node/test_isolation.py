import os
import sys

import pytest

from tests.harness import SHARED, World, nodes
from tests.live import kill_replicas, output_in, soon
from tidecell.messages.inputs import Cause
from tidecell.node import oom
from tidecell.node.cgroups import Cgroups
from tidecell.node.isolation import Confinement, Isolation
from tidecell.node.runs import Order, Runs

HYPERTHREADED = [{core, core + 4} for core in range(4)]


def launches(world):
    return {launch.job.name: launch for launch in world.alive.values()}


def test_whole_cores_come_with_their_hyperthreads_and_one_core_is_always_left(tmp_path):
    world = World(nodes(1, gpu=0, labels=SHARED))
    for name in ("bots", "chat"):
        world.deploy(name, cpu=3, whole_cores=True)
    world.submit("job")
    isolation, held = Isolation(Cgroups("x", tmp_path), HYPERTHREADED), {}
    for name, launch in launches(world).items():
        held[name] = isolation.confine(launch, held.values())
    assert (held["bots"].cpus, held["job"].cpus) == ([2, 3, 6, 7], [0, 1, 4, 5])
    assert (held["chat"].cpus, held["chat"].owns_cpus) == ([0, 1, 4, 5], False)


@pytest.mark.anyio
async def test_with_no_cgroups_a_job_is_nice_and_dies_first(tmp_path):
    world, ended = World(nodes(1, gpu=0)), []
    world.submit("job", priority="P3")
    held = Isolation(Cgroups("x", tmp_path), HYPERTHREADED).confine(launches(world)["job"], [])
    held.oom_score = oom.score_of(held, oom.Footprint(), total=2**30)
    command, env = "nice; cat /proc/self/oom_score_adj /proc/self/autogroup", dict(os.environ)
    runs = Runs(tmp_path / "runs", lambda _: None, lambda *ending: ended.append(ending))
    runs.start("r", Order(command, "/", env, tmp_path / "log", "main", confinement=held))
    await soon(lambda: ended)
    runs.close()
    kill_replicas(tmp_path)
    nice, score, *session = output_in(tmp_path / "log").decode().splitlines()
    assert (nice, score) == ("5", "1000")
    assert all(line.endswith("nice 5") for line in session)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("booked", "cause"), [(2**30, Cause.OUT_OF_MEMORY), (2**25, Cause.OVER_MEMORY)]
)
async def test_a_kill_for_memory_is_a_jobs_fault_only_beyond_its_booking(tmp_path, booked, cause):
    """A folder stands in for its cgroup, and records a kill by the machine and not by a limit."""
    (group := tmp_path / "group").mkdir()
    (group / "memory.events").write_text("oom 0\noom_kill 1\n")
    held, ended = Confinement(groups={"memory": str(group)}, memory=booked), []
    command = (sys.executable, "-c", "import os; b'x' * 2**26; os.kill(0, 9)")
    runs = Runs(tmp_path / "runs", lambda _: None, ended.append)
    runs.start("r", Order(command, "/", {}, tmp_path / "log", "main", confinement=held))
    await soon(lambda: ended)
    runs.close()
    assert ended[0].cause is cause
