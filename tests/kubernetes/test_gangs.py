"""Gangs that are guessed, and gangs whose pods are not all made at once."""

import json
from base64 import b64encode
from contextlib import contextmanager
from datetime import timedelta

import pytest

from tests.kubernetes import https, sets
from tests.kubernetes.audit import node_of
from tests.kubernetes.objects import ZONE, an, deployment, job, name_of, node, nodes, on, pod
from tests.live import eventually

HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


@pytest.fixture
def cluster(cluster):
    cluster.apply(*sets.DEFINITIONS)
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    yield cluster
    cluster.kubectl("delete", "jobsets,leaderworkersets", "--all")


@contextmanager
def jobset_webhook(cluster, known):
    """The real Job controller then has its followers turned away until their leader is bound."""
    by_name = {name_of(each): each for each in known}

    def review(_, body):
        asked = json.loads(body)
        request = asked.pop("request")
        patch = sets.admitted(request["object"], cluster.pods(), by_name)
        response = {"uid": request["uid"], "allowed": patch is not None}
        if patch:
            text = b64encode(json.dumps(patch).encode()).decode()
            response |= {"patchType": "JSONPatch", "patch": text}
        yield json.dumps(asked | {"response": response}).encode()

    server, plane = https.Server(cluster.plane, review), cluster.plane
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    hook = {
        "name": "jobset.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [rule | {"resources": ["pods"]}],
        "objectSelector": {"matchLabels": {f"{sets.JOBSET}/restart-attempt": "0"}},
        "clientConfig": {
            "url": f"https://127.0.0.1:{server.server_port}/",
            "caBundle": b64encode(plane.certificate.read_bytes()).decode(),
        },
    }
    kind = "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"
    plane.api.post(HOOKS, json=an(*kind, "jobset", webhooks=[hook])).raise_for_status()
    notes = {sets.EXCLUSIVE: ZONE, sets.INDEX: "1", f"{sets.JOBSET}/job-key": "none"}
    trial = pod("trial", labels=hook["objectSelector"]["matchLabels"], annotations=notes)
    path = "/api/v1/namespaces/default/pods?dryRun=All"
    try:
        eventually(lambda: plane.api.post(path, json=trial).is_error)
        yield
    finally:
        plane.api.delete(f"{HOOKS}/jobset")
        server.close()


def test_a_job_that_could_never_run_whole_is_no_gang(cluster):
    limited = "{kind: Tenant, name: a, namespaces: [a], limit: {cpu: 2}}"
    tidecell = cluster.up([node("n1"), node("n2", gpu=0)], limited + "\n---\n" + QUICK)
    cluster.apply(job("sweep", 10, gpu=1), job("capped", 3, "a"))
    cluster.apply(job("picky", 2, cpu=33, **on("n2")))
    cluster.runs("sweep", 8), cluster.runs("capped", 2), cluster.runs("picky")
    assert cluster.describes(cluster.pods("sweep")[0], "NoGang", "one by one")

    tidecell.down()
    tidecell.up()
    cluster.kubelet.end(cluster.running("sweep")[0])
    eventually(lambda: len(cluster.accepted("binding")) == 12)
    assert cluster.accepted("eviction") == []


QUICK = "{kind: Settings, gang_timeout: 0}"


def test_a_job_set_starts_whole_and_one_that_is_ordered_stage_by_stage(cluster):
    cluster.up(nodes(3))
    cluster.apply(pod("blocker", gpu=8))
    cluster.runs("blocker")
    whole = sets.job_set("whole", {"name": "w", "replicas": 3})
    cluster.apply(whole, *sets.child_jobs(whole, "w", 1, gpu=8))
    cluster.waits("whole", 3, saying="GPU")
    assert cluster.placed("whole") == []
    cluster.end("blocker")
    assert cluster.runs("whole", 3) == ["n1", "n2", "n3"]

    after = {"dependsOn": [{"name": "fetch", "status": "Complete"}]}
    staged = sets.job_set(
        "staged", {"name": "fetch", "replicas": 1}, {"name": "w", "replicas": 2} | after
    )
    cluster.apply(staged, *sets.child_jobs(staged, "fetch", 1))
    cluster.runs("staged")
    cluster.end("staged")
    cluster.kubelet.end(cluster.running("whole")[0])
    cluster.apply(*sets.child_jobs(staged, "w", 1, gpu=8))
    cluster.waits("staged", 2, saying="GPU")
    cluster.end("whole")
    cluster.runs("staged", 2)


def test_each_job_of_an_exclusive_job_set_gets_a_zone_with_room_for_its_followers(cluster):
    zones = {"n1": "x", "n2": "y", "n3": "y", "n4": "z", "n5": "z"}
    known = [node(name, labels={ZONE: zone}) for name, zone in zones.items()]
    cluster.up(known)
    slices = sets.job_set("slices", {"name": "w", "replicas": 2})
    with jobset_webhook(cluster, known):
        cluster.apply(slices, *sets.child_jobs(slices, "w", 2, ZONE, gpu=8))
        assert cluster.runs("slices", 4) == ["n2", "n3", "n4", "n5"]
    pairs = {(p["metadata"]["labels"]["job-name"], zones[node_of(p)]) for p in cluster.pods()}
    assert (len(pairs), cluster.accepted("eviction")) == (2, [])


def test_a_leader_is_bound_only_with_room_held_for_its_workers(cluster):
    tidecell = cluster.up(nodes(3))
    cluster.apply(sets.leader_worker_set("llm", 3, "LeaderReady", gpu=8))
    cluster.apply(*(sets.member("llm", 3, group, 0, gpu=1) for group in (0, 1)))
    cluster.runs("llm-0")
    cluster.waits("llm-1", saying="GPU")
    tidecell.down()
    tidecell.up()
    cluster.apply(pod("thief", gpu=8))
    cluster.waits("thief")
    cluster.apply(*(sets.member("llm", 3, 0, index, gpu=8) for index in (1, 2)))
    assert cluster.runs("llm-0", 3) == ["n1", "n2", "n3"]
    eventually(lambda: tidecell.state_of("default.llm-0") == "running")

    cluster.kubectl("delete", "pod", "thief")
    cluster.kubectl("delete", "pod", "-l", "app=llm-0")
    cluster.runs("llm-1")
    eventually(lambda: tidecell.gpus_in_use() == 17)
    cluster.kubectl("delete", "pod", "llm-1")
    eventually(lambda: tidecell.gpus_in_use() == 0)

    cluster.apply(sets.leader_worker_set("eager", 2, "LeaderCreated", gpu=8))
    cluster.apply(*(sets.member("eager", 2, g, i, gpu=8) for i in (0, 1) for g in (0, 1)))
    cluster.runs("eager-0", 2)
    cluster.waits("eager-1", 2, saying="GPU")
    assert cluster.placed("eager-1") == []


def test_a_job_is_no_gang_if_a_quota_or_a_deployment_keeps_it_from_being_whole(cluster):
    cluster.up(nodes(1), QUICK)
    two = {"hard": {"requests.cpu": "2"}}
    cluster.apply(an("v1", "ResourceQuota", "two", "a", spec=two), deployment("model", 1, gpu=1))
    eventually(lambda: cluster.plane.get("/api/v1/namespaces/a/resourcequotas/two")["status"])
    cluster.runs("model")
    cluster.apply(job("capped", 4, "a"), job("sweep", 8, gpu=1))
    cluster.runs("sweep", 7), cluster.runs("capped", 2)
    assert cluster.accepted("eviction") == []


def test_a_job_that_loses_a_pod_goes_on_without_it(cluster):
    cluster.up(nodes(1), QUICK)
    cluster.apply(job("sweep", 3, gpu=2), pod("next", gpu=2))
    cluster.runs("sweep", 3), cluster.runs("next")
    cluster.apply(pod("last", gpu=2))
    cluster.waits("last")
    cluster.kubelet.lag = timedelta(minutes=1)
    cluster.kubelet.end(cluster.running("sweep")[0], code=1)
    cluster.runs("last")
    cluster.waits("sweep", saying="GPU")
    assert (len(cluster.running("sweep")), cluster.accepted("eviction")) == (2, [])


def test_a_job_that_would_fail_if_evicted_whole_loses_only_the_pods_that_are_in_the_way(cluster):
    tidecell = cluster.up(nodes(1))
    plain = job("sweep", 8, gpu=1)
    del plain["spec"]["podFailurePolicy"]
    cluster.apply(plain, an("scheduling.k8s.io/v1", "PriorityClass", "high", value=1000))
    cluster.runs("sweep", 8)
    cluster.apply(pod("urgent", gpu=1, priorityClassName="high"))
    cluster.runs("urgent")
    assert (len(cluster.running("sweep")), len(cluster.accepted("eviction"))) == (7, 1)
    assert tidecell.gpus_in_use() == 8
