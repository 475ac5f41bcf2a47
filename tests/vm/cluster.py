"""A guest that is a Kubernetes cluster of one node, with a real kubelet and containerd."""

import json
import shlex
import shutil
import time
from base64 import b64decode
from pathlib import Path

from tests.kubernetes.control_plane import find
from tests.vm.container_images import BUSYBOX, save_images
from tests.vm.image import PROJECT, make_disk

# The guest's clock counts a nanosecond for each instruction. So the timeouts of Kubernetes and
# Tidecell mean the same on a slow or busy host.
HARDWARE = "-smp 1 -m 4G -icount shift=0"

_PROGRAMS = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm"
_PATIENCE = 600  # Seconds, on the host.
_KEYS, _STATE = "/var/lib/kubernetes", "/var/lib/tidecell-state"
_INSTALL = """
    helm install tidecell /mnt/deploy/chart -n tidecell --create-namespace -f /mnt/values.yaml
    kubectl label namespace tidecell pod-security.kubernetes.io/enforce=privileged
"""


def disk_in(folder):
    """It has the programs, their settings, the containers' images and the chart."""
    files = shutil.copytree(Path(__file__).with_name("cluster_files"), folder / "files")
    shutil.copytree(PROJECT / "deploy", files / "deploy")
    (files / "bin").mkdir()
    for program in _PROGRAMS.split():
        assert find(program), f"{program} is missing. `make test-vm` installs it with micromamba."
        shutil.copy(find(program), files / "bin")
    save_images(files / "images.tar")
    make_disk(files, folder / "disk")
    shutil.rmtree(files)
    return folder / "disk"


def eventually(probe):
    give_up_at = time.monotonic() + _PATIENCE
    while not (found := probe()):
        assert time.monotonic() < give_up_at, "it did not happen in time"
        time.sleep(4)
    return found


class Cluster:
    """It asks both APIs with curl, since kubectl and tidecell take the guest long to start."""

    def __init__(self, guest):
        self.guest = guest
        self.server = None  # The address of its pod.

    def start(self):
        self.guest.run("mount --mkdir /dev/nvme0n2 /mnt; . /mnt/start.sh")

    def install(self):
        self.run(_INSTALL)
        self.find_server()
        self.ready_pod("tidecell", "tidecell-node")

    def find_server(self):
        self.server = self.ready_pod("tidecell", "tidecell")["status"]["podIP"]

    def run(self, script):
        return self.guest.run(f"export KUBECONFIG={_KEYS}/admin\n{script}")

    def cli(self, command):
        """Runs `tidecell` in the server's pod, as the manual does."""
        return self.run(f"kubectl -n tidecell exec deploy/tidecell -c main -- tidecell {command}")

    def kubernetes(self, path):
        token = f"$(grep ,admin, {_KEYS}/tokens.csv | cut -d, -f1)"
        trust = f"--cacert {_KEYS}/apiserver.crt"
        return self._curl(f"https://10.0.0.1{path}", trust, token)

    def tidecell(self, path, body=None):
        trust = f"--cacert {_STATE}/tls/tls.crt --connect-to ::{self.server}:9470"
        token = f"$(cat {_STATE}/state/token)"
        return self._curl(f"https://tidecell.tidecell/v1{path}", trust, token, body)

    def pods(self, namespace, app):
        path = f"/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/name={app}"
        return self.kubernetes(path)["items"]

    def ready_pod(self, namespace, app):
        def is_ready(pod):
            conditions = {c["type"]: c["status"] for c in pod["status"].get("conditions", ())}
            return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]

        return eventually(lambda: next(filter(is_ready, self.pods(namespace, app)), None))

    def group_of(self, pod):
        uid = pod["metadata"]["uid"].replace("-", "_")
        return self.run(f"find /sys/fs/cgroup/kubepods.slice -name '*pod{uid}.slice'")

    def submit(self, name, command, cpu=0.1, memory="32Mi", **fields):
        labels = {"metadata": {"labels": {"app.kubernetes.io/name": name}}}
        job = {"name": name, "command": command, "image": BUSYBOX, "pod": labels}
        self.tidecell(
            "/jobs", {"job": job | {"resources": {"cpu": cpu, "memory": memory}} | fields}
        )

    def finished(self, name):
        return eventually(lambda: (job := self.tidecell(f"/jobs/{name}"))["finished_at"] and job)

    def logs(self, name):
        pieces = self.tidecell(f"/jobs/{name}/logs")["items"]
        return b"".join(b64decode(each["data"]) for each in pieces).decode()

    def writes(self, name, text):
        eventually(lambda: text in self.logs(name))

    def _curl(self, url, trust, token, body=None):
        command = f'curl -sS --fail-with-body {trust} --oauth2-bearer "{token}" {shlex.quote(url)}'
        command += f" --json {shlex.quote(json.dumps(body))}" if body is not None else ""
        return json.loads(self.guest.run(command))
