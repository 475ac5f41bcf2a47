"""What holds on every back end. Each has a subclass, whose fixture `host` is a `Host`."""

import json
import signal
from dataclasses import dataclass, field

import pytest

from tests.contract_entering import Entering
from tests.live import Live, eventually, until_exists
from tests.rays import need_offline
from tests.serving import fetch
from tidecell import InputError

GANG = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(1)
dist.all_reduce(total)
print(f"we are {int(total)}.")
dist.destroy_process_group()
"""


@dataclass
class Host:
    live: Live
    everything: dict  # The fields of a job of one replica that leaves no room for a second.
    fields: dict = field(default_factory=dict)  # What each workload needs there.

    def submit(self, name, *command, **fields):
        return self.live.submit(name, *command, **self.fields | fields)

    def deploy(self, **fields):
        own = {"resources": {"cpu": 0.01}, "workdir": str(self.live.folder / "work")}
        (self.live.folder / "work").mkdir(exist_ok=True)
        self.live.apply(json.dumps(own | self.fields | fields))
        return eventually(lambda: self.live.client.service(fields["name"])["url"])

    def output(self, job):
        self.live.finished(job)
        return self.live.client.logs(job)


class Contract(Entering):
    def test_a_job_gives_its_output_and_its_exit_code_after_its_retries(self, host):
        script = "echo $GREETING $TIDECELL_JOB_NAME $TIDECELL_RESTARTS; printf unended >&2; exit 7"
        job = host.submit("retried", script, env={"GREETING": "$(hi)"}, retries=1)
        assert host.output(job).count("unended") == 2
        assert [f"$(hi) retried {n}\n" in host.output(job) for n in range(3)] == [True, True, False]
        assert [host.live.finished(job)[key] for key in ("exit_code", "failures")] == [7, 2]

    def test_a_gang_agrees_on_its_addresses_and_ranks(self, host):
        script = "echo $RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT $TIDECELL_ADDRESSES_MAIN"
        job = host.submit("ranks", f"{script}; exec sleep 600", replicas=2, gpu=1)
        eventually(lambda: host.live.client.logs(job).count("\n") == 2)
        first, second = sorted(line.split() for line in host.live.client.logs(job).splitlines())
        assert (first[:2], second[:2], first[2:]) == (["0", "2"], ["1", "2"], second[2:])
        assert first[2] == first[3].split(",")[0] != first[3].split(",")[1]

        host.live.reaches(job, "running")
        slots = host.live.cli("get", "hosts", job).stdout.splitlines()
        assert sum(int(line.rpartition(":")[2]) for line in slots) == 2
        host.live.client.cancel(job)
        assert host.live.finished(job)["state"] == "cancelled"

    def test_a_job_that_is_stopped_saves_and_later_resumes(self, host):
        program = """if True:
            import os, pathlib, time, tidecell
            model = pathlib.Path(os.environ["TIDECELL_CHECKPOINT_DIR"], "model")
            print("found", model.exists(), tidecell.stop_requested(), flush=True)
            while not tidecell.stop_requested():
                time.sleep(0.02)
            model.touch()
        """
        job = host.submit("saver", ["python3", "-c", program], **host.everything)
        host.live.writes(job, "found False False")
        urgent = host.submit("urgent", "echo urgent", priority="P0", **host.everything)
        assert host.output(urgent) == "urgent\n"
        host.live.writes(job, "found True False")
        assert [host.live.client.job(job)[key] for key in ("evictions", "failures")] == [1, 0]

    def test_a_job_counts_as_resumable_once_it_has_written_a_checkpoint(self, host):
        client, folder = host.live.client, "$TIDECELL_CHECKPOINT_DIR/steps"
        [settings] = client.documents("settings") or [{"kind": "Settings"}]
        host.live.apply(json.dumps(settings | {"sample_every": 0.2}))
        prepare = f"mkdir {folder}; ln -s /etc/passwd {folder}/link; echo prepared"
        idler = host.submit("idler", f"{prepare}; sleep 600")
        host.live.writes(idler, "prepared")
        saver = host.submit("saver", f"{prepare}; echo 1 > {folder}/1; sleep 600")
        eventually(lambda: client.job(saver)["resumable"])
        assert "yes: it has written a checkpoint" in host.live.cli("describe", saver).stdout
        assert not client.job(idler)["resumable"]
        host.live.apply(json.dumps(settings))

    def test_one_that_ignores_its_time_limit_is_killed_after_its_grace(self, host):
        job = host.submit("stubborn", "trap '' TERM; sleep 600", time_limit=1, grace=1)
        assert host.live.finished(job)["outcome"] == "timed_out"

    def test_a_job_that_timed_out_is_rerun_for_longer_and_goes_on_from_its_checkpoint(self, host):
        script = """
            cd $TIDECELL_CHECKPOINT_DIR; step=$(cat step 2>/dev/null || echo 0); echo from $step
            echo $((step + 1)) > step; [ $step = 1 ] && exec sleep 9; exec sleep 600
        """
        job = host.submit("trains", script, time_limit=8)
        assert host.live.finished(job)["outcome"] == "timed_out"
        host.live.cli("rerun", "trains", "--time-limit", "10m")
        assert host.output(job) == "from 0\nfrom 1\n"
        assert [host.live.finished(job)[key] for key in ("state", "starts")] == ["succeeded", 2]

    def test_a_time_limit_is_put_off_as_the_job_runs(self, host, tmp_path):
        client = host.live.client
        job = host.submit("extended", f"echo up; {until_exists(tmp_path / 'go')}", time_limit=8)
        host.live.writes(job, "up")
        restarts = len(client.update(job, time_limit="1h", priority="P3")["warnings"])
        assert restarts == (client.status()["backend"] == "kubernetes")
        eventually(lambda: (now := client.job(job))["run_time"] > 10 or now["outcome"])
        eventually(lambda: client.logs(job).count("up") > restarts or client.job(job)["outcome"])
        (tmp_path / "go").touch()
        ended = host.live.finished(job)
        assert (ended["state"], ended["priority"]) == ("succeeded", "P3")
        assert (ended["starts"], ended["evictions"], ended["failures"]) == (1 + restarts, 0, 0)

    def test_a_held_job_saves_is_changed_and_goes_on_once_released(self, host):
        saved = "$TIDECELL_CHECKPOINT_DIR/saved"
        script = f"trap 'touch {saved}; exit 1' TERM; [ -e {saved} ] && echo resumed; echo up; "
        job = host.submit("pauses", script + "sleep 600 & wait")
        host.live.writes(job, "up")
        host.live.cli("hold", "pauses")
        host.live.reaches(job, "waiting")
        assert "is waiting: it is held" in host.live.cli("why", job).stdout
        host.live.cli("update", job, "--gpu", 1)
        host.live.cli("release", job)
        host.live.writes(job, "resumed")
        assert [host.live.client.job(job)[key] for key in ("gpu", "failures")] == [1, 0]

    def test_an_elastic_job_is_resized_in_place_and_a_sweep_is_cancelled_by_pattern(self, host):
        client = host.live.client
        job = host.submit("resized", "echo up; exec sleep 600", replicas="1..3")
        eventually(lambda: client.logs(job).count("up") == 3)
        host.live.cli("update", job, "--replicas", "1..2")
        eventually(lambda: [each["replica"] for each in client.job(job)["replicas"]] == [0, 1])
        first = host.submit("swept", array="1-7:3%1")
        host.live.reaches(first, "running")
        assert client.cancel("swe*", states="waiting") == [first + 1, first + 2]
        assert [client.job(job)[key] for key in ("state", "starts")] == ["running", 1]

    def test_an_actor_is_replaced_alone_and_its_peers_find_it(self, host, tmp_path):
        program = """if True:
            import json, time, tidecell
            while True:
                print(json.dumps(tidecell.addresses("actor")), flush=True)
                time.sleep(0.2)
        """
        mark = f"{tmp_path}/crashed-$TIDECELL_REPLICA"
        actor = f"[ -e {mark} ] || {{ touch {mark}; exit 1; }}; touch {mark}-again; exec sleep 600"
        small, client = {"resources": {"cpu": 0.01}}, host.live.client
        roles = {
            "learner": small | {"leader": True, "command": ["python3", "-c", program]},
            "actor": small | {"replicas": 2, "command": actor},
            "extra": small | {"on_failure": "ignore", "command": "exit 1"},
        }
        job = host.submit("rl", roles=roles)
        eventually(lambda: len(list(tmp_path.glob("crashed-*-again"))) == 2)

        def is_found():
            seen = json.loads(("[]\n" + client.logs(job, role="learner")).split("\n")[-2])
            real = [each["address"] for each in client.job(job)["replicas"]]
            is_named = client.status()["backend"] == "kubernetes"
            return (
                len(real) == 3 and all(real) and (len(seen) == 2 if is_named else seen == real[:2])
            )

        eventually(is_found)
        host.live.cli("update", job, "--role", "actor", "--replicas", 3)
        eventually((tmp_path / "crashed-2-again").exists)
        assert [client.job(job)[key] for key in ("state", "starts", "failures")] == [
            "running",
            1,
            0,
        ]

    def test_a_killed_server_loses_and_repeats_nothing(self, host, tmp_path):
        script = f"echo before; {until_exists(tmp_path / 'go')}; echo after; touch {tmp_path}/done"
        job, stays = host.submit("ends", f"{script}; exit 3"), host.submit("stays")
        host.live.writes(job, "before")
        host.live.reaches(stays, "running")

        host.live.down(signal.SIGKILL)
        (tmp_path / "go").touch()
        eventually((tmp_path / "done").exists)
        host.live.up()
        assert (host.output(job), host.live.finished(job)["exit_code"]) == ("before\nafter\n", 3)
        assert [host.live.client.job(stays)[key] for key in ("state", "starts")] == ["running", 1]

    def test_a_service_is_served_scaled_and_deleted(self, host):
        command = "exec python3 -m http.server --bind $TIDECELL_HOST $PORT"
        url = host.deploy(kind="Service", name="files", command=command, drain=0)
        assert fetch(url)[0] == 200
        host.live.client.scale("files", 2)
        eventually(lambda: len({e["address"] for e in host.live.client.resolve("files")}) == 2)
        host.live.writes("files", "GET / ")
        host.live.client.delete("service", "files")
        assert host.live.client.services() == []

    def test_a_function_wakes_for_a_request(self, host):
        url = host.deploy(kind="Function", name="kind", handler="builtins:repr")
        status, text = fetch(url)
        assert (status, "Request object" in text) == (200, True)
        host.live.client.delete("function", "kind")

    def test_a_dataset_is_fetched_before_the_job_that_reads_it(self, host, tmp_path):
        fetching = f"echo $TIDECELL_DATASET > {tmp_path}/fetched"
        dataset = {"kind": "Dataset", "name": "replays", "size": "1Gi", "fetch": fetching}
        host.live.apply(json.dumps(dataset | host.fields))
        job = host.submit("reader", f"cat {tmp_path}/fetched", datasets="replays", gpu=1)
        assert host.output(job) == "replays\n"

    def test_map_gives_each_inputs_output(self, host, tmp_path):
        fields = {"cpu": 0.01, "workdir": tmp_path, "upload": False} | host.fields
        results = host.live.client.map(["echo"], "abc", batch=2, **fields)
        assert [each["stdout"] for each in results] == ["a\n", "b\n", "c\n"]

    def test_torchruns_agents_meet_at_a_rendezvous_with_no_flags(self, host):
        need_offline()
        command = ["torchrun", "--no-python", "python3", "-c", GANG]
        job = host.submit("elastic", command, replicas=2, rendezvous=True)
        assert host.output(job).count("we are 2.") == 2
        assert host.live.finished(job)["state"] == "succeeded"

    def test_a_key_of_another_back_end_is_refused(self, host):
        foreign = {"runtime_env": {"pip": ["x"]}} if host.fields else {"pull_secrets": "hub"}
        with pytest.raises(InputError, match="needs --backend"):
            host.submit("foreign", **foreign)

    def test_a_node_is_drained_while_its_check_fails_or_hangs(self, host, tmp_path):
        client, script = host.live.client, tmp_path / "check"
        node = client.nodes()[0]["name"]

        def becomes(state, command):
            script.write_text(f"[ $TIDECELL_NODE = {node} ] || exit 0\n{command}")
            eventually(lambda: client.health(node)["state"] == state)
            return client.health(node)["incidents"][-1]["reason"]["message"]

        script.touch()
        check = {"kind": "HealthCheck", "command": f"sh {script}", "every": 1, "timeout": 3}
        host.live.apply(json.dumps(check | host.fields))
        try:
            assert "exited with code 3" in becomes("draining", "exit 3")
            assert "repaired" in becomes("ready", "[ $TIDECELL_CHECK = return ] || sleep 2")
            assert "did not finish within 3s" in becomes("draining", "sleep 600")
        finally:
            client.delete("healthcheck", "default")
        assert client.health(node)["state"] == "ready"

    def test_a_silent_job_is_restarted_and_one_that_writes_is_not(self, host):
        writes = "for i in 1 2 3 4 5 6 7 8 9 10; do echo $i; sleep 0.5; done"
        script = f"[ $TIDECELL_RESTARTS = 0 ] && exec sleep 600; {writes}"
        job = host.live.finished(host.submit("hangs", script, max_silence="3s"))
        assert (job["state"], job["starts"], job["failures"]) == ("succeeded", 2, 0)
        assert 0 < host.live.client.job(job["id"])["goodput"] < 0.8
