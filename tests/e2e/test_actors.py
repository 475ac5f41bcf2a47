import json
import signal
from pathlib import Path

from tests import actors
from tests.live import eventually, until_exists

SMALL = {"resources": {"cpu": 0.01}}


def test_a_learner_outlasts_actors_that_crash_at_random(live):
    roles = {"learner": SMALL | {"leader": True}, "actor": SMALL | {"replicas": 4}}
    script = "ulimit -c 0; exec python3 -P " + str(Path(actors.__file__))
    job = live.up().submit("rl", script, roles=roles)
    ended, log = live.finished(job), live.client.logs(job)
    assert [ended[key] for key in ("state", "starts", "failures")] == ["succeeded", 1, 0]
    assert (log.count("learner began"), log.count("learner finished")) == (1, 1)
    story = [each for each in live.client.decisions(job) if each["kind"] == "replica_lost"]
    assert {each["reason"]["facts"]["replica"] for each in story} == {0, 1, 2, 3}
    assert "lost a replica: actor replica" in story[0]["message"]


def test_an_actor_that_crashes_while_the_server_is_down_is_replaced_by_the_next(live):
    actor = f"[ -e crash ] && exec sleep 600; {until_exists('crash')}; touch crashed; exit 1"
    roles = {
        "learner": SMALL | {"leader": True, "command": "echo $TIDECELL_PEERS_FILE; sleep 600"},
        "actor": SMALL | {"command": actor},
    }
    job = live.up().submit("rl", roles=roles)
    live.reaches(job, "running")
    file = Path(eventually(lambda: live.client.logs(job).strip()))
    before = json.loads(file.read_text())
    live.down(signal.SIGKILL)
    (live.folder / "crash").touch()
    eventually((live.folder / "crashed").exists)
    live.up()
    eventually(lambda: any(each["kind"] == "replaced" for each in live.client.decisions(job)))
    eventually(lambda: json.loads(file.read_text()) == before)
    assert (live.client.job(job)["starts"], all(map(all, before.values()))) == (1, True)
