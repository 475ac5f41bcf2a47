"""A real etcd, API server and controller manager, on loopback and with credentials of their own."""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from tests.live import PATIENCE, eventually, free_port

DEPLOY = Path(__file__).parents[2] / "deploy"
PROGRAMS = ("etcd", "etcdctl", "kube-apiserver", "kube-controller-manager", "kubectl")
ACCOUNT = "system:serviceaccount:tidecell:tidecell"

# Without the node controller, since no kubelet here sends heartbeats.
_CONTROLLERS = (
    "job,deployment,replicaset,statefulset,disruption,garbagecollector,resourcequota,"
    "persistentvolume-binder,ephemeral-volume,pvc-protection,pv-protection,"
    "resourceclaim-controller"
)
# By default Go collects garbage eagerly, and its idle threads spin on cores that other tests need.
_GO = {"GOGC": "400", "GOMAXPROCS": "1"}
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "users": [ACCOUNT]}],
}


def find(program):
    folders = os.pathsep.join([f"{sys.prefix}/tools/bin", *os.get_exec_path()])
    return shutil.which(program, path=folders)


class ControlPlane:
    def __init__(self, folder, log_requests=True, go_settings=_GO):
        self.folder, self._go = folder, go_settings
        self.token = secrets.token_hex()
        self._etcd, self._peer, self._port = (free_port() for _ in range(3))
        self.url = f"https://127.0.0.1:{self._port}"
        # The API server makes these. Its key signs the service accounts' tokens too.
        self.certificate, self.key = folder / "apiserver.crt", folder / "apiserver.key"
        self.admin = self._kubeconfig("admin", self.token, "default")
        self.api = None
        self._requests = folder / "requests.log" if log_requests else None
        self._processes, self._asked = {}, []

    def start(self):
        """With the shipped manifests applied. `account` is then a kubeconfig for Tidecell's."""
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd, self._peer))
        self.run(
            "etcd",
            "--unsafe-no-fsync",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        (self.folder / "audit.json").write_text(json.dumps(_AUDIT_POLICY))
        # The API server trusts this certificate of Tidecell's account, which signs itself.
        issue = "openssl req -x509 -newkey ed25519 -nodes -out client.crt -keyout client.key -subj"
        command = [*issue.split(), f"/CN={ACCOUNT}"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        self.start_api_server()
        self.install()
        self.sign_in()
        return self

    def sign_in(self):
        token = self.kubectl("-n", "tidecell", "create", "token", "tidecell").strip()
        self.account = self._kubeconfig("tidecell", token, "tidecell")

    def install(self):
        self.kubectl("apply", "-f", DEPLOY / "namespaces.yaml", "-f", DEPLOY / "data.yaml")
        self.kubectl("apply", "-k", DEPLOY)

    def start_api_server(self):
        audit = ["--audit-policy-file=audit.json", f"--audit-log-path={self._requests}"]
        self.run(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            f"--cert-dir={self.folder}",
            "--token-auth-file=tokens.csv",
            "--client-ca-file=client.crt",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--kubelet-preferred-address-types=InternalIP",
            "--allow-privileged",
            *(audit if self._requests else []),
        )
        eventually(self._is_ready)

    def start_controllers(self, *more):
        self.run(
            "kube-controller-manager",
            f"--kubeconfig={self.admin}",
            f"--controllers={','.join((_CONTROLLERS, *more))}",
            "--secure-port=0",
            "--leader-elect=false",
            "--pvclaimbinder-sync-period=1s",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        )

    def run(self, program, *arguments):
        with (self.folder / f"{program}.log").open("a") as log:
            self._processes[program] = subprocess.Popen(
                [find(program), *arguments], cwd=self.folder, env=self._go, stdout=log, stderr=log
            )

    def kill(self, program):
        with self._processes.pop(program) as process:
            process.kill()

    def close(self):
        for program in reversed(list(self._processes)):
            self.kill(program)
        if self.api:
            self.api.close()

    def kubectl(self, *arguments, stdin=None):
        return self._call("kubectl", f"--kubeconfig={self.admin}", *arguments, stdin=stdin)

    def etcdctl(self, *arguments):
        return self._call("etcdctl", f"--endpoints=127.0.0.1:{self._etcd}", *arguments)

    def get(self, path, **query):
        return self.api.get(path, params=query).raise_for_status().json()

    def patch(self, path, body):
        kind = {"Content-Type": "application/strategic-merge-patch+json"}
        return self.api.patch(path, content=json.dumps(body), headers=kind)

    def requests(self):
        """All that Tidecell's account has asked, from the API server's audit log."""
        lines = self._requests.read_text().split("\n")[len(self._asked) : -1]
        self._asked += map(json.loads, lines)
        return self._asked

    def trust(self):
        return ssl.create_default_context(cafile=self.certificate)

    def _call(self, program, *arguments, stdin=None):
        done = subprocess.run(
            [find(program), *map(str, arguments)],
            input=stdin,
            env=_GO | {"HOME": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-2000:]
        if not self.key.exists():
            return False
        self.api = self.api or httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=self.trust(),
            trust_env=False,
            timeout=PATIENCE,
        )
        with suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success
        return False

    def _kubeconfig(self, user, token, namespace):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": user, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        file = self.folder / f"{user}.kubeconfig"
        file.write_text(json.dumps(config))
        return file
