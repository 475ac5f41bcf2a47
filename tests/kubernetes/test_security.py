"""What a member's job may be, with the API server's own Pod Security beside Tidecell's check."""

import json
from tempfile import NamedTemporaryFile

from tests.kubernetes.objects import nodes, pod
from tests.live import eventually
from tidecell import InputError
from tidecell.backends.kubernetes.pods.render import merge

LAB = "{kind: Tenant, name: lab, namespaces: [a]}\n---\n{kind: Tenant, name: ops, namespaces: [b]}"
ENFORCE = "pod-security.kubernetes.io/enforce"


def main(**context):
    return {"containers": [{"name": "main", "securityContext": context}]}


BEYOND_BASELINE = [
    main(privileged=True),
    main(capabilities={"add": ["CHOWN", "SYS_ADMIN"]}),
    main(seccompProfile={"type": "Unconfined"}),
    main(appArmorProfile={"type": "Unconfined"}),
    main(seLinuxOptions={"type": "spc_t"}),
    {"initContainers": [{"name": "first", "image": "x", "securityContext": {"privileged": True}}]},
    {"containers": [{"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]}]},
    {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]},
    {"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}},
    *({key: True} for key in ("hostPID", "hostIPC", "hostNetwork")),
]
WITHIN_BASELINE = [
    main(runAsUser=0, privileged=False, capabilities={"add": ["CHOWN"], "drop": ["ALL"]}),
    main(seccompProfile={"type": "RuntimeDefault"}, seLinuxOptions={"type": "container_t"}),
    {"securityContext": {"sysctls": [{"name": "net.ipv4.tcp_syncookies", "value": "1"}]}},
    {"hostNetwork": False, "volumes": [{"name": "scratch", "emptyDir": {}}]},
]


def refusal(user, **fields):
    try:
        with NamedTemporaryFile("w", suffix=".yaml") as file:
            print(
                json.dumps({"kind": "Job", "name": "job", "image": "x"} | fields),
                file=file,
                flush=True,
            )
            user.apply(file.name, dry_run=True)
    except InputError as error:
        return str(error)
    return ""


def test_a_member_cannot_reach_the_host_in_the_shipped_namespace_or_one_with_no_label(cluster):
    tidecell = cluster.up(nodes(1), LAB)
    members = tidecell.user("ann"), tidecell.user("bob", tenant="lab")
    for spec in (*BEYOND_BASELINE, *WITHIN_BASELINE):
        made = pod("direct", "tidecell-jobs")
        made["spec"] = merge(made["spec"], spec)
        answer = cluster.plane.api.post(
            "/api/v1/namespaces/tidecell-jobs/pods?dryRun=All", json=made
        )
        is_beyond = spec in BEYOND_BASELINE
        assert (answer.status_code, "PodSecurity" in answer.text) == (
            (403, True) if is_beyond else (201, False)
        ), answer.text
        for member in members:
            assert ("baseline" in refusal(member, pod={"spec": spec})) == is_beyond, spec
    for member in members:
        assert "volumes./host.host_path" in refusal(member, volumes={"/host": {"host_path": "/"}})

    cluster.label("a", {ENFORCE: "privileged"})
    eventually(lambda: not refusal(members[1], pod={"spec": main(privileged=True)}))


def test_service_accounts_others_checkpoints_and_tidecells_secrets_are_out_of_reach(cluster):
    tidecell = cluster.up(nodes(1), LAB + "\n---\n{kind: Tenant, name: in, namespaces: [tidecell]}")
    ann, bob = tidecell.user("ann"), tidecell.user("bob", tenant="lab")
    eve = tidecell.user("eve", tenant="lab/eve")
    assert "Tidecell's own secrets" in refusal(tidecell.client, tenant="in")

    for key in ("serviceAccountName", "serviceAccount"):
        assert "service account 'deployer'" in refusal(bob, pod={"spec": {key: "deployer"}})
    cluster.label("a", annotations={"tidecell.io/service-accounts": "reader, deployer"})
    eventually(lambda: not refusal(bob, pod={"spec": {"serviceAccountName": "deployer"}}))

    for claim in ("tidecell-checkpoints", "tidecell-node-checkpoints", "tidecell-datasets"):
        volume = {"name": "all", "persistentVolumeClaim": {"claimName": claim}}
        assert "others' files" in refusal(ann, volumes={"/all": {"claim": claim}})
        assert "others' files" in refusal(eve, pod={"spec": {"volumes": [volume]}})
    assert not refusal(bob, volumes={"/all": {"claim": "tidecell-checkpoints"}})
    again = {"name": "main", "volumeMounts": [{"name": "tidecell-0", "subPath": None}]}
    assert "Tidecell's own" in refusal(ann, pod={"spec": {"containers": [again]}})


def test_exported_claims_give_a_guarded_namespace_its_datasets(cluster):
    cluster.label("b", {ENFORCE: "baseline"})
    tidecell = cluster.up(nodes(1), "{kind: Tenant, name: ops, namespaces: [b]}")
    fetch = "echo fetched > /var/lib/tidecell/datasets/maps/file"
    dataset = {"kind": "Dataset", "name": "maps", "size": "1Gi", "image": "local/sh"}
    tidecell.apply(json.dumps(dataset | {"fetch": fetch}))
    fields = {"tenant": "ops", "datasets": ["maps"]}
    assert "tidecell export namespaces" in refusal(tidecell.client, **fields)

    cluster.kubectl("apply", "-f", "-", stdin=tidecell.cli("export", "namespaces").stdout)
    eventually(lambda: not refusal(tidecell.client, **fields))
    tidecell.submit("job", "cat $TIDECELL_DATASETS_DIR/maps/file", image="local/sh", **fields)
    assert tidecell.finished("job")["state"] == "succeeded"
    assert tidecell.client.logs("job") == "fetched\n"
