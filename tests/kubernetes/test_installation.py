"""The shipped manifests, and the quotas that go with them."""

import json
import shutil
import subprocess
import time

import pytest

from tests.kubernetes.control_plane import ACCOUNT, DEPLOY
from tests.kubernetes.objects import DEDICATED, deployment, nodes, pod
from tests.live import eventually
from tests.node.pods import Folders


def template_of(cluster, path):
    return cluster.plane.get(f"/apis/apps/v1/namespaces/tidecell/{path}")["spec"]["template"]


def may(cluster, verb, resource, namespace):
    asked = {"verb": verb, "resource": resource, "namespace": namespace}
    review = {"spec": {"user": ACCOUNT, "resourceAttributes": asked}}
    answer = cluster.plane.api.post(
        "/apis/authorization.k8s.io/v1/subjectaccessreviews", json=review
    )
    return answer.json()["status"]["allowed"]


def test_the_account_makes_pods_only_where_it_is_told_to_and_reads_no_secrets(cluster):
    assert may(cluster, "create", "pods", "tidecell-jobs")
    for namespace in ("default", "kube-system", "tidecell"):
        assert not may(cluster, "create", "pods", namespace)
        assert not may(cluster, "delete", "pods", namespace)
        assert not may(cluster, "get", "secrets", namespace)
        assert not may(cluster, "list", "secrets", namespace)
    assert not may(cluster, "patch", "nodes", "")


def test_the_servers_command_is_understood_and_never_uses_the_users_kubeconfig(cluster, tmp_path):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(cluster.plane.account.read_text())
    [main] = template_of(cluster, "deployments/tidecell")["spec"]["containers"]
    arguments = [each.replace("0.0.0.0", "127.0.0.1") for each in main["command"][1:]]
    arguments = [each for each in arguments if not each.startswith("--tls-")]
    arguments += ["--port=0", "--health-port=0"]
    env = {"HOME": str(tmp_path), "TIDECELL_STATE": str(tmp_path / "state")}
    assert "--kubeconfig" in cluster.tidecell.cli(*arguments, code=2, env=env).stderr


def test_an_agent_that_runs_as_the_daemon_set_says_lends_and_throttles(cluster, tmp_path):
    shared = nodes(1, gpu=0, taints=[DEDICATED], labels={"allow-co-locate": "true"})
    tidecell = cluster.up(shared, "{kind: Settings, sample_every: 0.1}")
    groups = Folders(tmp_path / "n1/sys/fs/cgroup", driver="cgroupfs")
    bursty = groups.pod("none").parent
    cluster.start_agents("n1")
    eventually(lambda: tidecell.http("GET", "/v1/nodes/n1/signals").is_success)
    assert tidecell.client.checks("n1")

    def group_of(app):
        [found] = eventually(lambda: cluster.running(app))
        files = {"cpu.stat": "usage_usec 0", "memory.stat": "anon 0", "memory.current": "0"}
        return groups.group(bursty / f"pod{found['metadata']['uid']}", files)

    cluster.apply(deployment("web", 1, cpu=60))
    web = group_of("web")
    tidecell.apply("{kind: Service, name: web, adopt: {deployment: default/web}, autoscale: false}")
    tidecell.submit("loan", image="trainer", cpu=30, pod={"metadata": {"labels": {"app": "loan"}}})
    loan = group_of("loan")
    assert (
        cluster.running("loan")[0]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "0"
    )

    def is_held():
        """While the service uses 55 CPUs."""
        (web / "new").write_text(f"usage_usec {int((time.monotonic() - began) * 55e6)}")
        (web / "new").replace(web / "cpu.stat")
        return (loan / "cpu.max").read_text()[:1].isdigit()

    began = time.monotonic()
    eventually(is_held)
    assert (web / "cpu.max").read_text() == "max 100000"


def test_exported_quotas_hold_other_schedulers_pods_to_a_tenants_limit(cluster):
    tenant = "{kind: Tenant, name: lab, namespaces: [a], limit: {gpu: 4, cpu: 8.5, memory: 1Ti}}"
    quotas = cluster.up(nodes(1), tenant).cli("export", "quotas").stdout
    cluster.kubectl("apply", "-f", "-", stdin=quotas)
    cluster.kubectl("-n", "a", "wait", "quota/tidecell", "--for=jsonpath={.status.used}")

    cluster.apply(pod("within", "a", gpu=4, schedulerName="default-scheduler"))
    with pytest.raises(AssertionError, match="exceeded quota"):
        cluster.apply(pod("beyond", "a", gpu=1, schedulerName="default-scheduler"))


def test_the_standby_component_is_accepted_and_prepares_a_state_folder(cluster, tmp_path):
    deploy = shutil.copytree(DEPLOY, tmp_path / "deploy")
    with (deploy / "kustomization.yaml").open("a") as file:
        file.write("components: [standby]\n")
    only = ["--dry-run=server", "-o", "json"]
    rendered = cluster.kubectl("kustomize", str(deploy)).split("\n---\n")
    [server] = [each for each in rendered if "\nkind: Deployment\n" in each]
    spec = json.loads(cluster.kubectl("apply", "-f", "-", *only, stdin=server))["spec"]
    first, main = (spec["template"]["spec"][key][0] for key in ("initContainers", "containers"))
    assert spec["replicas"] == 2
    variables = {"TIDECELL_STATE", "TIDECELL_DATABASE", "TIDECELL_POD_NAME"}
    assert {each["name"] for each in main["env"]} == variables
    services = [each for each in rendered if "\nkind: Service\n" in each]
    assert ["tidecell.io/leader" in each for each in services] == [True, True]

    tidecell = cluster.tidecell
    env = tidecell.env | {"SHARED": str(tmp_path / "claim"), "TOKEN": "from-the-secret"}
    subprocess.run(first["command"], env=env, check=True)
    assert cluster.up(nodes(1)).http("GET", main["readinessProbe"]["httpGet"]["path"]).is_success
    assert (tidecell.state / "token").read_text() == "from-the-secret\n"
    assert (tidecell.state / "jobs").resolve() == tmp_path / "claim/jobs"
