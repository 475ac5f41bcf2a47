"""Tidecell's own jobs, as pods whose commands the stand-in kubelet really runs."""

import signal
import time

import pytest

from tests.kubernetes.objects import an, container, job, nodes
from tests.live import eventually, until_exists
from tidecell import InputError
from tidecell.backends.kubernetes.files.storage import fittings_of


def only_pod(cluster):
    [found] = eventually(lambda: cluster.running(None))
    return found


def test_run_gives_the_output_and_the_exit_code_and_leaves_no_pod(cluster):
    tidecell = cluster.up(nodes(1))
    script = "echo '$(TIDECELL_ROLE) $$' ${MINE:-not sent}; echo oops >&2; exit 7"
    arguments = ["--name", "once", "--image", "local/shell", "--gpu", 2, "--", "sh", "-c", script]
    ran = tidecell.cli("run", *arguments, code=7, env=tidecell.env | {"MINE": "sent"})
    assert ran.stdout == "$(TIDECELL_ROLE) $$ not sent\noops\n"

    eventually(lambda: not cluster.pods())
    assert tidecell.cli("logs", "once").stdout == ran.stdout
    with pytest.raises(InputError, match="image"):
        tidecell.apply("{kind: Job, name: bare, command: 'true'}")


def test_ranks_are_told_each_others_names(cluster):
    tidecell = cluster.up(nodes(2))
    tidecell.apply("""
        kind: Job
        name: ppo
        image: local/trainer
        command: echo $TIDECELL_ROLE $TIDECELL_REPLICA $TIDECELL_ADDRESSES_ACTOR; exec sleep 600
        roles:
          learner: {resources: {gpu: 8}, image: local/learner}
          actor: {replicas: 2, resources: {gpu: 4}}
    """)
    eventually(lambda: tidecell.client.logs("ppo").count("\n") == 3)
    lines = sorted(line.split() for line in tidecell.client.logs("ppo").splitlines())
    assert [line[:2] for line in lines] == [["actor", "0"], ["actor", "1"], ["learner", "0"]]

    [addresses] = {line[2] for line in lines}
    specs = [each["spec"] for each in cluster.pods()]
    actors = [each for each in specs if "trainer" in each["containers"][0]["image"]]
    assert [address.split(".")[:2] for address in addresses.split(",")] == [
        [each["hostname"], each["subdomain"]] for each in actors
    ]
    assert [each["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for each in actors] == [
        "4",
        "4",
    ]
    service = cluster.plane.get("/api/v1/namespaces/tidecell-jobs/services/tidecell")["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= cluster.pods()[0]["metadata"]["labels"].items()

    tidecell.cli("cancel", "ppo")
    eventually(lambda: not cluster.pods())


def test_secrets_volumes_and_the_pod_override(cluster):
    tidecell = cluster.up(nodes(1, taints=[{"key": "spot", "effect": "NoSchedule"}]))
    cluster.apply(
        an("v1", "Secret", "hub", "tidecell-jobs", stringData={"token": "s3cret"}),
        an("v1", "ConfigMap", "rules", "tidecell-jobs", data={"size": "19"}),
    )
    tidecell.apply("""
        kind: Job
        name: full
        image: local/trainer
        pull_secrets: [registry]
        command: echo $TOKEN $(cat /rules/size) $EXTRA; exec sleep 600
        env: {TOKEN: {secret: hub, key: token}}
        volumes: {/rules: {config_map: rules}, /scratch: {secret: hub, read_only: true}}
        pod:
          spec:
            tolerations: [{key: spot, operator: Exists}]
            containers: [{name: main, env: [{name: EXTRA, value: "007"}]}]
    """)
    tidecell.writes("full", "s3cret 19 007")
    spec = only_pod(cluster)["spec"]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    mounts = {each["mountPath"]: each for each in spec["containers"][0]["volumeMounts"]}
    assert mounts["/scratch"]["readOnly"]
    assert "s3cret" not in str(spec)


def test_an_evicted_job_resumes_from_its_checkpoint_with_the_same_image(cluster):
    tidecell = cluster.up(nodes(1), "{kind: Tenant, name: lab, namespaces: [a]}")
    tidecell.apply("""
        kind: Job
        name: train
        image: local/trainer:latest
        resources: {gpu: 8}
        command: |
          cd $TIDECELL_CHECKPOINT_DIR; touch model
          trap 'echo step 5 > model; echo saved; exit 1' TERM
          echo start $TIDECELL_RESTARTS $(cat model); sleep 600 & wait
    """)
    tidecell.writes("train", "start 0")
    pinned = cluster.kubelet.image_id("local/trainer:latest")
    cluster.kubelet.pushes["local/trainer:latest"] = "newer"

    cluster.apply(job("urgent", 1, "a", gpu=8, priorityClassName="tidecell-p0"))
    cluster.runs("urgent")
    cluster.end("urgent")
    tidecell.writes("train", "start 1")
    assert tidecell.client.logs("train") == "start 0\nsaved\nstart 1 step 5\n"
    assert [tidecell.client.job("train")[key] for key in ("evictions", "failures")] == [1, 0]
    assert only_pod(cluster)["spec"]["containers"][0]["image"].endswith(pinned.partition("@")[2])


def test_killing_the_server_loses_and_repeats_no_output(cluster):
    tidecell = cluster.up(nodes(1))
    gate = tidecell.folder / "go"
    tidecell.submit(
        "job", f"echo before; {until_exists(gate)}; echo after; exit 3", image="local/sh"
    )
    tidecell.writes("job", "before")

    tidecell.down(signal.SIGKILL)
    gate.touch()
    eventually(lambda: not cluster.running(None))
    tidecell.up()
    assert [tidecell.finished("job")[key] for key in ("exit_code", "starts")] == [3, 1]
    assert tidecell.client.logs("job") == "before\nafter\n"


def test_a_time_limit_holds_and_real_end_times_are_kept_while_the_server_is_down(cluster):
    tidecell = cluster.up(nodes(1))
    gate = tidecell.folder / "go"
    saves = "trap 'echo saved; exit 0' TERM; sleep 600"
    tidecell.submit("ends", until_exists(gate), image="local/sh")
    tidecell.reaches("ends", "running")
    tidecell.submit("limited", saves, image="local/sh", time_limit=2)
    eventually(lambda: len(cluster.pods()) == 2)

    tidecell.down(signal.SIGKILL)
    gate.touch()
    eventually(
        lambda: {each["status"]["phase"] for each in cluster.pods()} == {"Failed", "Succeeded"}
    )
    all_ended = time.time()
    time.sleep(2)  # A kubelet gives whole seconds, and news under a second old counts as of now.
    tidecell.up()
    ends, limited = map(tidecell.finished, ("ends", "limited"))
    assert (ends["state"], limited["outcome"]) == ("succeeded", "timed_out")
    assert max(ends["finished_at"], limited["finished_at"]) <= all_ended + 1
    assert "saved" in tidecell.client.logs("limited")


def test_a_pod_that_someone_deletes_is_started_again_and_told_if_no_claim_kept_its_work(cluster):
    tidecell = cluster.up(nodes(1), "{kind: Tenant, name: lab, namespaces: [b]}")
    cluster.apply(fittings_of("b")[0])
    command = "echo start $TIDECELL_RESTARTS; exec sleep 600"
    tidecell.submit("job", command, image="local/sh", tenant="lab")
    tidecell.writes("job", "start 0")
    cluster.kubectl("-n", "b", "delete", "pods", "--all", "--wait=false")
    tidecell.writes("job", "start 1")
    assert "tidecell export namespaces" in tidecell.client.logs("job")
    assert tidecell.client.job("job")["failures"] == 0


def test_a_tenants_jobs_run_in_its_namespace_once_the_role_is_bound_there(cluster):
    tenants = "{kind: Tenant, name: lab, namespaces: [a]}\n---\n{kind: Tenant, name: lab/vision}"
    tidecell = cluster.up(nodes(1), tenants)
    cluster.may_be_forbidden = "/namespaces/a/"
    tidecell.submit("early", image="local/sh", tenant="lab/vision")
    assert tidecell.finished("early")["exit_code"] == 126
    assert "forbidden" in tidecell.client.logs("early")

    cluster.allow_workloads("a")
    tidecell.submit("late", image="local/sh", tenant="lab/vision")
    assert only_pod(cluster)["metadata"]["namespace"] == "a"


def test_other_containers_come_out_of_the_booking_and_do_not_outlive_the_command(cluster):
    tidecell = cluster.up(nodes(1))

    def beside(cpu):
        others = {"containers": [container("proxy", cpu=cpu)]}
        return {"spec": others | {"initContainers": [container("setup", cpu=3)]}}

    gate = tidecell.folder / "go"
    fields = {"image": "local/sh", "memory": "4Gi", "pod": beside(1)}
    tidecell.submit("job", f"{until_exists(gate)}; exit 3", cpu=4, **fields)
    main, _ = only_pod(cluster)["spec"]["containers"]
    assert [main["resources"]["requests"][key] for key in ("cpu", "memory")] == [
        "3",
        str(3 * 2**30),
    ]
    gate.touch()
    assert tidecell.finished("job")["exit_code"] == 3
    eventually(lambda: not cluster.pods())

    # One GPU comes with 8 CPUs.
    tidecell.client.submit("true", name="greedy", image="trainer", gpu=1, pod=beside(40))
    assert tidecell.finished("greedy")["exit_code"] == 126
    assert "40 CPUs" in tidecell.client.logs("greedy")

    tidecell.submit("typo", image="missing/trainer")
    tidecell.writes("typo", "ErrImagePull: no such image")
    tidecell.client.cancel("typo")
    assert tidecell.finished("typo")["state"] == "cancelled"


def test_a_full_quota_or_a_node_that_turns_its_pod_away_does_not_fail_a_job(cluster):
    tidecell = cluster.up(nodes(1))
    cluster.apply(an("v1", "ResourceQuota", "full", "tidecell-jobs", spec={"hard": {"pods": 0}}))
    tidecell.submit("job", "echo ran", image="local/sh")
    tidecell.writes("job", "quota")

    cluster.kubelet.rejections.append("NodeShutdown")
    cluster.plane.api.delete("/api/v1/namespaces/tidecell-jobs/resourcequotas/full")
    assert [tidecell.finished("job")[key] for key in ("state", "failures")] == ["succeeded", 0]
    assert "NodeShutdown" in tidecell.client.logs("job")
    assert tidecell.client.job("job")["starts"] < 8
