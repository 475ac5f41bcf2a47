"""Real PyTorch, under torchrun and without it."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests import loading, training
from tests.live import eventually, pid_in
from tests.rays import need_offline, quiet_environment

SUM_OF_RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("sum", int(total))
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def _offline(live):
    need_offline()
    live.env = quiet_environment(live.folder / "home") | {"TIDECELL_STATE": str(live.state)}


def processes_of(live, kind):
    folder = str(live.state / "running" / kind)
    return [p for p in psutil.process_iter() if folder in variable_of(p, "TIDECELL_RUN_DIR")]


def variable_of(process, name):
    try:
        return process.environ().get(name, "")
    except psutil.Error:
        return ""


def test_the_example_shrinks_for_a_gold_service_and_grows_back_without_failing(live):
    done = training.start(live)
    training.trains_on(live, 3)
    live.client.scale("lobby", 2)
    training.trains_on(live, 1)

    live.down(signal.SIGKILL)
    live.up(gpus=3)
    live.client.scale("lobby", 0)
    training.trains_on(live, 3)

    # The replica that has rank 0 is lost without a word, as with its machine.
    [first] = [p for p in processes_of(live, "attempts") if variable_of(p, "RANK") == "0"]
    before = len(training.story(live))
    psutil.Process(pid_in(Path(variable_of(first, "TIDECELL_RUN_DIR"), "pid"))).kill()
    eventually(lambda: any(size == 3 for size, _ in training.story(live)[before:]))
    done.touch()

    job = live.finished("train")
    assert [job[key] for key in ("state", "starts", "failures")] == ["succeeded", 1, 0]
    steps = [step for _, step in training.story(live)]
    assert steps == sorted(steps)
    assert "finished at step" in live.client.logs("train")
    eventually(lambda: not processes_of(live, "meetings"))


def test_a_trainer_with_loader_workers_is_evicted_saves_and_resumes_at_its_step(live):
    loading.write_into(live.up(gpus=3).folder)
    for name, command in loading.COMMANDS.items():
        live.cli("run", "-d", "--name", name, "--gpu", 1, "--grace", "2m", "--", *command)
    for name in loading.COMMANDS:
        loading.trains(live.client, name)
    live.cli("run", "--gpu", 3, "--priority", "P0", "--", "true")
    for name in loading.COMMANDS:
        job = live.finished(name)
        assert loading.last_step_of(live.client.logs(name)) > 3
        assert [job[key] for key in ("state", "starts", "evictions")] == ["succeeded", 2, 1]


def test_a_rigid_gang_needs_no_flags_with_torchrun_or_without(live):
    live.up().write(SUM_OF_RANKS, "ranks.py")
    for launcher in (sys.executable, "torchrun"):
        ran = live.cli("run", "--replicas", 2, "--cpu", 0.1, "--", launcher, "ranks.py")
        assert ran.stdout.count("sum 3") == 2


def test_workers_that_keep_failing_fail_the_job(live):
    options = ["--replicas", "1..2", "--gpu", 2, "--cpu", 0.1]
    live.up().cli("run", "-d", "--name", "job", *options, "--", "torchrun", "--no-python", "false")
    assert live.finished("job")["state"] == "failed"
    assert "with no resize" in live.client.logs("job")


def test_a_ray_of_its_own_runs_on_the_local_back_end_too(live):
    program = "import ray; ray.init(); print('has', ray.cluster_resources()['GPU'])"
    options = ["--ray", "--replicas", 2, "--gpu", 1, "--cpu", 0.1]
    assert "has 2.0" in live.up().cli("run", *options, "--", "python3", "-c", program).stdout


def test_a_program_on_its_own_ray_still_has_its_actors_while_it_saves(live):
    program = """
        import time, ray, tidecell
        Actor = ray.remote(num_gpus=1, num_cpus=0)(type("Actor", (), {"state": lambda _: 21}))
        actors = [Actor.remote(), Actor.remote()]
        ray.get([actor.state.remote() for actor in actors])
        tidecell.stop_requested()
        print("ready")
        while not tidecell.stop_requested():
            time.sleep(0.05)
        time.sleep(2)
        print("saved", sum(ray.get([actor.state.remote() for actor in actors])))
    """
    live.up().write(program, "tune.py")
    options = ["--name", "job", "--ray", "--replicas", 2, "--gpu", 1, "--cpu", 0.1, "--grace", "2m"]
    live.cli("run", "-d", *options, "--", "sh", "-c", "python3 tune.py; true")
    live.writes("job", "ready")
    live.client.cancel("job")
    live.finished("job")
    assert "saved 42" in live.client.logs("job")
