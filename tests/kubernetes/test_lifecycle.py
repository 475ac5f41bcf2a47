"""An installation from the last release's manifests to Helm's, on a control plane of its own."""

import ipaddress
import json
import random
import ssl
import subprocess
from contextlib import closing, contextmanager, suppress

import httpx
import pytest

from tests.kubernetes.containers import Container
from tests.kubernetes.control_plane import DEPLOY, PROGRAMS, ControlPlane, find
from tests.kubernetes.objects import DEDICATED, an, node, pod
from tests.live import PATIENCE, eventually, need

RELEASE = "4b2e99b"
HOME = "/api/v1/namespaces/tidecell"
DATA = "namespaces,persistentvolumeclaims,persistentvolumes"
VALUES = {
    "configuration": [{"kind": "Tenant", "name": "lab", "namespaces": ["lab"]}],
    "server": {
        "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "key"}}}]
    },
    "gateway": {"service": {"ports": [12000]}},
    "monitoring": {k: {"enabled": True} for k in ("serviceMonitor", "prometheusRule", "dashboard")},
}


class Installation(ControlPlane):
    def install(self):
        released = subprocess.check_output(["git", "archive", RELEASE, "deploy"], cwd=DEPLOY.parent)
        subprocess.run(["tar", "-x"], input=released, cwd=self.folder, check=True)
        self.kubectl("apply", "-k", self.folder / "deploy")

    def helm(self, *arguments):
        return self._call("helm", f"--kubeconfig={self.admin}", *arguments)

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "-f", "-", stdin=json.dumps(listed))

    def data(self):
        """The uid of each object that holds data and is not being deleted."""
        found = json.loads(self.kubectl("get", DATA, "-A", "-o", "json"))["items"]
        found = [each["metadata"] for each in found]
        return {(m["name"], m["uid"]) for m in found if "deletionTimestamp" not in m}

    def pods(self, name):
        return self.get(f"{HOME}/pods", labelSelector=f"app.kubernetes.io/name={name}")["items"]

    def is_installed(self):
        return self.api.get("/apis/apps/v1/namespaces/tidecell/deployments/tidecell").is_success

    @contextmanager
    def server(self):
        """Runs the Deployment's containers at an address of their own, and gives a client."""
        self.sign_in()
        template = self.get("/apis/apps/v1/namespaces/tidecell/deployments/tidecell")["spec"]
        spec, metadata = template["template"]["spec"], {"namespace": "tidecell", "uid": "server"}
        address = str(ipaddress.ip_address("127.250.0.1") + random.randrange(60_000))

        def start(container):
            own = spec | {"containers": [container | {"name": "main"}]}
            return Container(self, {"metadata": metadata, "spec": own}, self.folder)

        for each in spec["initContainers"]:
            assert start(each).wait() == 0
        [main] = spec["containers"]
        main["command"] = [each.replace("0.0.0.0", address) for each in main["command"]]
        main["volumeMounts"] = [each for each in main["volumeMounts"] if each["name"] != "tmp"]
        main["command"].append(f"--kubeconfig={self.account}")
        ports = {each["name"]: each["containerPort"] for each in main["ports"]}

        def passes(probe):
            asked = main[probe]["httpGet"]
            with suppress(httpx.TransportError):
                url = f"http://{address}:{ports[asked['port']]}{asked['path']}"
                return httpx.get(url, trust_env=False, verify=False).is_success
            return False

        running, claim = start(main), self.folder / "claims/tidecell-state"
        try:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                eventually(lambda probe=probe: passes(probe))
            [port] = self.get(f"{HOME}/services/tidecell")["spec"]["ports"]
            token, name = (claim / "state/token").read_text().strip(), "tidecell.tidecell.svc"
            with httpx.Client(
                base_url=f"https://{address}:{ports[port['targetPort']]}",
                headers={"Authorization": f"Bearer {token}", "Host": name},
                verify=ssl.create_default_context(cafile=claim / "tls/tls.crt"),
                event_hooks={"request": [lambda r: r.extensions.update(sni_hostname=name)]},
                trust_env=False,
                timeout=PATIENCE,
            ) as client:
                client.certificate, client.passes = (claim / "tls/tls.crt").read_text(), passes
                client.printed = lambda: b"".join(line for _, line in running.lines)
                yield client
        finally:
            running.stop(0)
            running.wait()
            print(b"".join(line for _, line in running.lines).decode())


def definition_of(kind):
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    names = {"kind": kind, "plural": plural}
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
    return an("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec)


@pytest.fixture
def plane(tmp_path):
    for program in (*PROGRAMS, "kube-scheduler", "helm"):
        need(find(program) or program)
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=DEPLOY, check=False).returncode:
        pytest.skip("this checkout lacks the last release")
    with closing(Installation(tmp_path, log_requests=False)) as plane:
        plane.start().start_controllers("daemonset")
        flags = "--secure-port=0", "--leader-elect=false"
        plane.run("kube-scheduler", f"--kubeconfig={plane.admin}", *flags)
        yield plane


def test_an_installation_starts_on_a_full_cluster_and_its_data_outlives_it(plane):
    # The only node is dedicated, and full of work of Tidecell's highest class.
    gpus = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    plane.api.post("/api/v1/nodes", json=node("n1", taints=[DEDICATED, gpus])).raise_for_status()
    work = {
        "nodeName": "n1",
        "priorityClassName": "tidecell-p0",
        "terminationGracePeriodSeconds": 0,
    }
    disk = {"capacity": {"storage": "20Gi"}, "nfs": {"server": "files.invalid", "path": "/"}}
    plane.apply(
        pod("work", cpu=64, **work),
        an("v1", "PersistentVolume", "disk", spec=disk | {"accessModes": ["ReadWriteOnce"]}),
        an("v1", "Secret", "s", "tidecell", stringData={"key": "k"}),
        *map(definition_of, ("ServiceMonitor", "PrometheusRule")),
    )
    released = plane.data()

    ControlPlane.install(plane)
    for name in ("tidecell", "tidecell-node"):
        eventually(lambda n=name: [p["spec"].get("nodeName") for p in plane.pods(n)] == ["n1"])
    assert plane.get("/api/v1/namespaces/default/pods")["items"] == []
    data = plane.data()
    assert released < data
    with plane.server() as first:
        documents = [{"kind": "Tenant", "name": "kept"}]
        first.post("/v1/apply", json={"documents": documents}).raise_for_status()

    plane.kubectl("delete", "-k", DEPLOY)
    assert not plane.is_installed()
    assert plane.data() == data
    plane.kubectl("apply", "-k", DEPLOY)

    chart, values = ("tidecell", DEPLOY / "chart", "-n", "tidecell"), plane.folder / "values.json"
    values.write_text(json.dumps(VALUES))
    plane.helm("install", *chart, "--take-ownership", "--force-conflicts")
    plane.helm("upgrade", *chart, "--force-conflicts", "--set=image.tag=next", "-f", values)
    plane.helm("uninstall", "tidecell", "-n", "tidecell")
    assert not plane.is_installed()
    assert plane.data() == data
    plane.helm("install", *chart, "-f", values)

    with plane.server() as second:
        assert second.certificate == first.certificate
        tenants = second.get("/v1/documents/Tenant").json()["items"]
        assert [each["name"] for each in tenants] == ["kept", "lab"]
        assert second.get("/metrics").is_success
        assert second.get("/metrics", headers={"Authorization": ""}).status_code == 401

        # To restart the pod or leave the Services would only take the gateway down too.
        plane.kill("kube-apiserver")
        eventually(lambda: b"cannot renew the Lease" in second.printed())
        assert second.passes("livenessProbe")
        assert second.passes("readinessProbe")
