"""The nodes that a pod's volumes allow, and the writes that bind a claim."""

import asyncio

import msgspec
import pytest

from tests.backends.kubernetes.listed import Listed, decoded
from tests.kubernetes.objects import ZONE, node, nodes, pod, using
from tests.kubernetes.storage import (
    DRIVER,
    SELECTED_NODE,
    attaches,
    attachment,
    capacity,
    ephemeral,
    free_volume,
    reports_capacity,
    storage_class,
    waiting_claim,
)
from tidecell.backends.kubernetes.client.api import ApiError
from tidecell.backends.kubernetes.cluster.cache import Resident
from tidecell.backends.kubernetes.placement.constraints import constraints_of
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.volumes import binding
from tidecell.backends.tasks import Tasks

BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"


def available(*arguments, **fields):
    return free_volume(*arguments, **fields) | {"status": {"phase": "Available"}}


def bound(name, **fields):
    holder = {"namespace": "default", "name": name}
    claim = waiting_claim(name, "fast", volumeName=name) | {"status": {"phase": "Bound"}}
    return free_volume(name, "fast", claimRef=holder, **fields), claim


def mounting(*claims):
    return {"volumes": [using(each)["volumes"][0] | {"name": each} for each in claims]}


class Storage(Listed):
    def __init__(self, *items, machines=None):
        super().__init__()
        self.predicates = Predicates(self.cache)
        self.matcher = self.predicates.volumes.matcher
        self.show(*machines or nodes(3), storage_class("local"), storage_class("fast", DRIVER))
        self.show(*items)

    def node_constraint(self, **fields):
        return self.predicates.node_constraint(constraints_of(decoded(**fields)), frozenset())

    def allowed(self, **fields):
        return sorted(
            {name for _, name in self.cache.nodes.items} - self.node_constraint(**fields).barred
        )

    def place(self, name, node, **fields):
        made = decoded(name, **fields)
        self.cache.put(name, resident := Resident(node, made, constraints_of(made)))
        return self.predicates.before(resident)


@pytest.mark.parametrize(
    "unfit",
    [
        {"size": 4},
        {"storageClassName": "other"},
        {"accessModes": ["ReadOnlyMany"]},
        {"volumeMode": "Block"},
        {"volumeAttributesClassName": "gold"},
        {"labels": {"disk": "hdd"}},
        {"claimRef": {"namespace": "default", "name": "another"}},
        {"claimRef": {"namespace": "default", "name": "data", "uid": "an earlier one"}},
    ],
)
def test_a_volume_must_match_its_claim_in_every_way(unfit):
    fit = {"size": 5, "labels": {"disk": "ssd"}}
    storage = Storage(
        waiting_claim("data", "local", 5, selector={"matchLabels": {"disk": "ssd"}}),
        available("good", "local", "n1", **fit),
        available("bad", "local", "n2", **fit | unfit),
        free_volume("released", "local", "n3", **fit) | {"status": {"phase": "Released"}},
    )
    assert storage.allowed(**using("data")) == ["n1"]


def test_a_volume_that_names_the_claim_is_the_only_one_for_it():
    own = available("own", "fast", "n2", 9, claimRef={"namespace": "default", "name": "data"})
    storage = Storage(waiting_claim("data", "fast"), own, available("snug", "fast"))
    assert storage.allowed(**using("data")) == ["n2"]
    assert storage.place("pod", "n2", **using("data")) is None
    assert storage.matcher.assumed["default", "data"].volume == "own"


def test_a_volume_is_for_one_claim_until_its_pod_loses_its_place():
    volumes = [available(f"{n}-{i}", "local", n) for n, i in (("n1", 1), ("n1", 2), ("n2", 1))]
    storage = Storage(*volumes, *(waiting_claim(name, "local") for name in "abc"))
    assert storage.allowed(**mounting("a", "b")) == ["n1"]
    assert storage.place("c", "n1", **using("c")) is None
    assert (storage.allowed(**mounting("a", "b")), storage.allowed(**using("a"))) == (
        [],
        ["n1", "n2"],
    )
    assert "lack of a free volume" in storage.place("both", "n1", **mounting("a", "b"))
    for name in ("both", "c"):
        storage.cache.put(name, None)
    assert (storage.allowed(**mounting("a", "b")), storage.matcher.assumed) == (["n1"], {})


def test_capacity_counts_only_for_a_driver_that_reports_it():
    reports = [capacity("fast", "n1", 10), capacity("fast", "n2", 99, maximumVolumeSize="9Gi")]
    storage = Storage(waiting_claim("data", "fast", 10), *reports, capacity("local", "n3", 99))
    assert storage.allowed(**using("data")) == ["n1", "n2", "n3"]
    storage.show(reports_capacity())
    assert storage.allowed(**using("data")) == ["n1"]
    storage.show(available("spare", "fast", "n3", 10))
    assert storage.allowed(**using("data")) == ["n1", "n3"]


def test_an_old_volumes_labels_give_its_zones():
    machines = [*(node(zone, labels={ZONE: zone}) for zone in "xyz"), node("unlabelled")]
    storage = Storage(*bound("old", labels={BETA_ZONE: "x__y"}), machines=machines)
    assert storage.allowed(**using("old")) == ["unlabelled", "x", "y"]


def test_attachments_count_each_volume_once_and_outlast_their_pods():
    storage = Storage(*bound("a"), *bound("b"), *(attaches(f"n{i}", 1) for i in (1, 2, 3)))
    storage.show(pod("one", nodeName="n1", **using("a")), attachment("a", "n1"))
    storage.show(attachment("b", "n2"))
    assert storage.allowed(**using("a")) == ["n1", "n3"]
    storage.delete("Pod", "one")
    assert storage.allowed(**using("b")) == ["n2", "n3"]
    assert "limit on attached volumes" in storage.place("two", "n1", **using("b"))


def test_an_in_tree_class_counts_towards_the_driver_that_serves_it():
    gp2 = storage_class("gp2", "kubernetes.io/aws-ebs")
    storage = Storage(gp2, waiting_claim("data", "gp2"), attaches("n1", 1, "ebs.csi.aws.com"))
    inline = {"volumes": [{"name": "disk", "awsElasticBlockStore": {"volumeID": "vol-1"}}]}
    storage.show(pod("old", nodeName="n1", **inline))
    assert storage.allowed(**using("data")) == ["n2", "n3"]


def test_only_readers_share_a_disk_on_a_node():
    def target(read_only):
        return {"volumes": [{"name": "disk", "iscsi": {"iqn": "iqn.a", "readOnly": read_only}}]}

    storage = Storage(pod("r", nodeName="n1", **target(True)))
    assert storage.place("w", "n2", **target(False)) is None
    assert storage.allowed(**target(True)) == ["n1", "n3"]
    assert storage.allowed(**target(False)) == ["n3"]


@pytest.mark.parametrize(
    ("claim", "fields", "cause"),
    [
        (waiting_claim("data", "typo"), using("data"), "storage class typo does not exist"),
        (waiting_claim("data", "fast", volumeName="x"), using("data"), "data, which is not bound"),
        (waiting_claim("data", "") | {"status": {"phase": "Lost"}}, using("data"), "lost its"),
        (waiting_claim("other", "fast"), ephemeral("fast"), "pod-scratch, which has yet to be"),
        (waiting_claim("pod-scratch", "fast"), ephemeral("fast"), "was not made for this pod"),
    ],
)
def test_a_claim_that_is_not_ready_rules_out_every_node(claim, fields, cause):
    node_constraint = Storage(claim).node_constraint(**fields)
    assert (len(node_constraint.barred), cause in node_constraint.why) == (3, True)


def test_pods_on_many_nodes_wait_to_see_where_their_shared_volume_reaches():
    claims = (
        waiting_claim("one", "fast"),
        waiting_claim("many", "fast", accessModes=["ReadWriteMany"]),
    )
    storage = Storage(*claims)
    assert storage.place("first", "n2", **mounting("one", "many")) is None
    assert (storage.allowed(**using("one")), storage.allowed(**using("many"))) == (["n2"], [])


def bind(storage, answer):
    """The fault, where the API server's answer to each patch is `answer(patch)`."""

    async def insist(method, path, patch, kind):
        answer(patch)

    async def run():
        binder = binding.VolumeBinder(storage, storage.cache, storage.matcher, Tasks(), list)
        fault = await binder.bind([("default", "data")])
        await asyncio.sleep(0)
        return fault

    storage.insist = insist
    assert storage.place("pod", "n1", **using("data")) is None
    return asyncio.run(run())


def test_a_pod_gives_up_its_place_if_its_volume_takes_too_long(monkeypatch):
    monkeypatch.setattr(binding, "TIME_TO_BIND", 0.25)
    storage, patches = Storage(waiting_claim("data", "fast")), []
    assert "its volume claim data was not bound in" in bind(storage, patches.append)
    assert [each["metadata"]["annotations"] for each in patches] == [{SELECTED_NODE: "n1"}]
    storage.cache.put("pod", None)
    assert storage.matcher.assumed == {}


def test_a_volume_that_another_scheduler_took_first_is_not_written_over():
    made = available("disk", "local", "n1")
    made["metadata"]["resourceVersion"] = "7"
    storage, versions = Storage(waiting_claim("data", "local"), made), []

    def conflict(patch):
        versions.append(patch["metadata"]["resourceVersion"])
        made["metadata"]["resourceVersion"] = "8"
        made["spec"]["claimRef"] = {"namespace": "default", "name": "rival", "uid": "rival"}
        items = storage.cache.volumes.items
        items["", "disk"] = msgspec.convert(made, type(items["", "disk"]))
        raise ApiError(409, "the object has been modified")

    assert "lost the volume that was chosen" in bind(storage, conflict)
    assert versions == ["7"]
