import os
import shutil
from dataclasses import replace
from unittest.mock import ANY

import pytest

from tests.live import is_gone, kill_replicas, soon
from tidecell.backends.local import LocalBackend
from tidecell.messages.actions import CancelFetch, Fetch, Launch, Stop
from tidecell.messages.inputs import Cause, Exited, Fetched, Started
from tidecell.node.gpus import Gpus
from tidecell.specs import Dataset, Job
from tidecell.specs.places import beside_state

pytestmark = pytest.mark.anyio


def launch_of(command, **fields):
    job = Job(name="j", command=command, **fields)
    return Launch("1.1", 1, job, "main", 0, "local", (), 2500, 0, 0, None, {"main": ["local"]})


@pytest.fixture
def told():
    return []


@pytest.fixture
async def backend(tmp_path, told):
    backend = LocalBackend(tmp_path, Gpus((2, 5), "A100"), told.append)
    yield backend
    backend.close()
    kill_replicas(tmp_path)


async def exit_in(told):
    return await soon(lambda: next((each for each in told if isinstance(each, Exited)), None))


async def variables(backend, told, launch, environment):
    backend.launch(launch, environment)
    assert await exit_in(told) == Exited("1.1", Cause.EXITED, 0, at=ANY)
    text = b"".join(each.data for each in backend.read_log(1, 0).outputs).decode()
    return dict(line.split("=", 1) for line in text.splitlines())


async def test_a_replica_gets_the_submitters_variables_under_its_own(backend, told, tmp_path):
    (tmp_path / "key").write_text("from a file\n")
    env = {"B": "job", "KEY": {"file": "key"}, "CUDA_VISIBLE_DEVICES": "0"}
    launch = replace(launch_of(["/usr/bin/env"], env=env, workdir=str(tmp_path)), gpus=(1,))
    submitters = {"A": "mine", "B": "mine", "TIDECELL_TOKEN": "t", "TIDECELL_ARRAY_INDEX": "9"}
    got = await variables(backend, told, launch, submitters)
    assert [got[name] for name in ("A", "B", "KEY")] == ["mine", "job", "from a file"]
    assert (got["CUDA_VISIBLE_DEVICES"], got["OMP_NUM_THREADS"]) == ("5", "2")
    assert not got.keys() & {"TIDECELL_TOKEN", "TIDECELL_ARRAY_INDEX"}


async def test_without_an_environment_it_gets_none_of_the_servers_secrets(
    backend, told, monkeypatch
):
    monkeypatch.setenv("CLOUD_SECRET", "s")
    got = await variables(backend, told, launch_of(["env"]), None)
    assert "CLOUD_SECRET" not in got
    assert got["CUDA_VISIBLE_DEVICES"] == ""


async def test_a_launch_in_flight_is_answered_for_and_can_be_withdrawn(backend, told, tmp_path):
    backend.launch(launch_of("true"), {})
    assert backend.survey() == {"1.1"}
    backend.stop(Stop("1.1", "local", 30))
    assert told == [Exited("1.1", Cause.STOPPED, None)]
    assert backend.survey() == set()


async def test_an_exit_is_told_again_until_it_is_released(backend, told):
    backend.launch(launch_of("exit 3"), {})
    exited = await exit_in(told)
    told.clear()
    assert (backend.survey(), told) == ({"1.1"}, [exited])
    backend.release("1.1")
    assert backend.survey() == set()


async def test_a_machine_that_cannot_launch_is_at_fault(backend, told, tmp_path):
    shutil.rmtree(tmp_path / "running")
    backend.launch(launch_of("true"), {})
    assert await exit_in(told) == Exited("1.1", Cause.NODE_FAULT, None)


async def test_a_cancelled_fetch_dies_and_only_its_successor_answers(backend, told, tmp_path):
    pid = beside_state(tmp_path) / "datasets/replays/pid"
    backend.fetch(Fetch("local", Dataset(name="replays", size=0, fetch="echo $$ > pid; sleep 600")))
    first = int(await soon(lambda: pid.exists() and pid.read_text()))
    backend.launch(launch_of("true", datasets=["replays"]), {})  # As if placed for an older one.
    assert await exit_in(told) == Exited("1.1", Cause.LOST, None)
    told.clear()
    backend.cancel_fetch(CancelFetch("local", "replays"))
    backend.fetch(Fetch("local", Dataset(name="replays", size=0, fetch="true")))
    await soon(lambda: told and not list((tmp_path / "running/fetches").iterdir()))
    assert told == [Fetched("local", "replays", True)]
    assert is_gone(first)
    assert not pid.exists()


async def fetches(backend, told, command):
    told.clear()
    backend.fetch(Fetch("local", Dataset(name="d", size=0, fetch=command)))
    [news] = await soon(lambda: [each for each in told if isinstance(each, Fetched)])
    return news.succeeded


async def test_a_dataset_holds_nothing_of_an_earlier_or_a_failed_fetch(backend, told, tmp_path):
    folder = beside_state(tmp_path) / "datasets/d"
    for command, left in (("touch a", ["a"]), ("touch b", ["b"]), ("touch half; false", [])):
        assert await fetches(backend, told, command) == bool(left)
        assert [each.name for each in folder.iterdir()] == left
    await soon(lambda: list(folder.parent.iterdir()) == [folder])


async def test_a_fetch_leaves_the_files_that_were_put_there_by_hand(backend, told, tmp_path):
    (folder := beside_state(tmp_path) / "datasets/d").mkdir(parents=True)
    (folder / "mine").touch()
    for command in ("false", "touch a", "touch b"):
        await fetches(backend, told, command)
    assert {each.name for each in folder.iterdir()} == {"mine", "a", "b"}


async def test_a_dataset_that_is_being_read_changes_only_for_a_whole_one(backend, told, tmp_path):
    folder = beside_state(tmp_path) / "datasets/d"
    await fetches(backend, told, "touch a")
    backend.launch(launch_of("sleep 600", datasets=["d"]), {"PATH": os.defpath})
    await soon(lambda: any(isinstance(each, Started) for each in told))
    for command, left in (("touch half; false", "a"), ("test -e ../d/a && touch b", "b")):
        await fetches(backend, told, command)
        assert [each.name for each in folder.iterdir()] == [left]
