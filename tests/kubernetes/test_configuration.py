"""Configuration that comes from ConfigMaps."""

import signal

from tests.kubernetes.objects import an, node, nodes, pod
from tests.live import eventually

CONFIG_MAPS = "/api/v1/namespaces/tidecell/configmaps"
LAB = "{kind: Tenant, name: lab, namespaces: [a], guarantee: {cell: node, count: %d}}"
OPS = "{kind: Tenant, name: ops, namespaces: [b]}"


def config_map(name, **files):
    made = an("v1", "ConfigMap", name, "tidecell", data={f"{k}.yaml": v for k, v in files.items()})
    made["metadata"]["labels"] = {"tidecell.io/configuration": "true"}
    return made


def says(cluster, name, status, saying=""):
    """Wait until its annotations and an event do."""

    def is_said():
        notes = cluster.plane.get(f"{CONFIG_MAPS}/{name}")["metadata"].get("annotations", {})
        message = notes.get("tidecell.io/message", "")
        return notes.get("tidecell.io/status") == status and saying in message and message

    message = eventually(is_said)
    query = {"fieldSelector": f"involvedObject.name={name},reason=Configuration{status}"}
    events = cluster.plane.get("/api/v1/namespaces/tidecell/events", **query)["items"]
    assert message in [each["message"] for each in events]


def tenants_in(tidecell):
    return {each["name"] for each in tidecell.http("GET", "/v1/documents/Tenant").json()["items"]}


def tenant_of(tidecell, name):
    return eventually(lambda: [j["tenant"] for j in tidecell.client.jobs() if j["name"] == name])[0]


def test_config_maps_are_applied_whole_and_own_their_documents(cluster):
    # The first configuration needs a node that has yet to join.
    cluster.apply(config_map("teams", lab=LAB % 2, ops=OPS), pod("early", "a"), pod("other"))
    tidecell = cluster.up(nodes(1))
    says(cluster, "teams", "Refused", "lab")
    cluster.runs("other")
    cluster.waits("early", saying="configuration")
    assert tenants_in(tidecell) == set()
    assert "tidecell_configuration_refused 1.0" in tidecell.http("GET", "/metrics").text
    assert len(tidecell.alerts("configuration_refused")) == 1

    cluster.end("other")
    cluster.add(node("n2"))
    says(cluster, "teams", "Applied", "2 documents")
    cluster.runs("early")
    assert tenant_of(tidecell, "a.early") == "lab"
    assert "tidecell_configuration_refused 0.0" in tidecell.http("GET", "/metrics").text

    # What the cluster owns is changed only there. The rest is still the API's.
    refusal = tidecell.cli("apply", "-f", tidecell.write(LAB % 1), code=2).stderr
    assert "ConfigMap tidecell/teams" in refusal
    assert "ConfigMap tidecell/teams" in tidecell.cli("delete", "tenant", "ops", code=2).stderr
    tidecell.apply(f"{LAB % 2}\n---\n{{kind: Tenant, name: own}}")

    # A typing error keeps the last good configuration, also over a restart, and stops no pod.
    cluster.apply(config_map("teams", lab=LAB % 1, ops="kind: Tenant\nname: ops\nnamspaces: [b]"))
    says(cluster, "teams", "Refused", "tidecell/teams/ops.yaml:3")
    tidecell.down(signal.SIGKILL)
    cluster.apply(pod("late", "b"), pod("unlisted"))
    tidecell.up()
    cluster.runs("late")
    cluster.runs("unlisted")
    assert tenant_of(tidecell, "b.late") == "ops"
    cluster.end("late")
    cluster.apply(config_map("teams", lab=LAB % 1, job="{kind: Job, name: j, image: i}"))
    says(cluster, "teams", "Refused", "a Job is no configuration")

    unlabelled = an("v1", "ConfigMap", "unlabelled", "tidecell", data={"a": "no: document"})
    cluster.apply(unlabelled, config_map("teams", lab=LAB % 1, ops="# Gone.\n"))
    says(cluster, "teams", "Applied", "1 document")
    assert tenants_in(tidecell) == {"lab", "own"}
    audit = tidecell.http("GET", "/v1/audit").json()["items"]
    assert [each["detail"] for each in audit if "tidecell/teams" in each["target"]] == [
        "Tenant lab created; Tenant ops created",
        "Tenant lab changed; Tenant ops deleted",
    ]

    # A ConfigMap that is deleted takes nothing with it, nor does a new one of its name.
    tidecell.down()
    cluster.plane.api.delete(f"{CONFIG_MAPS}/teams").raise_for_status()
    cluster.apply(config_map("teams", ops=OPS), pod("first", "b"))
    tidecell.up()
    assert tenant_of(tidecell, "b.first") == "ops"
    assert tenants_in(tidecell) == {"lab", "ops", "own"}
    tidecell.apply(LAB % 2)
    cluster.plane.api.delete(f"{CONFIG_MAPS}/teams").raise_for_status()
    eventually(lambda: len(tidecell.alerts("configuration_released")) == 2)
    tidecell.apply("{kind: Tenant, name: ops, namespaces: [b], max_priority: P2}")
