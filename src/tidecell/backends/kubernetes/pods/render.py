"""The pods of Tidecell's own workloads."""

import re
from functools import cache, reduce
from importlib.resources import files
from math import ceil
from typing import Any

import msgspec

from tidecell.backends.environment import variables_of
from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.claims.own import GPUS_ENTRY, gpu_claim, name_claims
from tidecell.backends.kubernetes.client.amounts import quantity_of, requests_of, resource_name
from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.storage import DATASETS_DIR, Manifest, claimed, host_folder
from tidecell.backends.kubernetes.placement.constraints import Candidate, GpuNeed, candidates_of
from tidecell.backends.kubernetes.pods.host_ports import ports_for
from tidecell.backends.kubernetes.pods.scripts import POD_VARIABLE, pre_stop_command
from tidecell.backends.ranks import Rendezvous
from tidecell.messages.actions import Launch
from tidecell.specs import FromSecret, Job
from tidecell.specs.base import Command, argv_of
from tidecell.specs.containers import Volume
from tidecell.specs.hardware import CO_LOCATE_LABEL, PODS
from tidecell.specs.services import RUNNER_VARIABLE

JOB_PORT, SERVICE_PORT = 29500, 8000
CHECKPOINT_DIR = "/tidecell/checkpoint"
SUBDOMAIN = "tidecell"
HEADLESS_SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": SUBDOMAIN, "labels": words.MANAGED},
    # Ranks must find each other before any is ready.
    "spec": {"clusterIP": "None", "selector": words.MANAGED, "publishNotReadyAddresses": True},
}
OWN_ADDRESS = {"name": "TIDECELL_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
SHARED_OUT = ("cpu", "memory", "disk")  # Among a pod's containers.

_POD_IP = "\0"  # No real value can be this.
_RUNNER_DIR = "/tidecell/runner"
_SHARED_MEMORY = "/dev/shm"
_KEYS = {"disk": "ephemeral-storage"}


class Renderer:
    """Makes the pod for a replica of a job or a service."""

    def __init__(self, cache: ClusterCache, identity: str) -> None:
        self.identity = identity
        self._cache = cache

    def name_of(self, job: Job, attempt: str) -> str:
        return f"{_slug(job.name)}-{attempt.replace('.', '-')}-{self.identity}"

    def checkpoints_claim(self, job: Job, is_online: bool) -> str | None:
        """A service's replicas come and go on every node, so no node keeps files for them."""
        namespace = self._cache.tenancy.namespace_of(job.tenant)
        claims = [words.SHARED_CHECKPOINTS, *[words.NODE_CHECKPOINTS] * (not is_online)]
        return next((each for each in claims if self._cache.can_mount(namespace, each)), None)

    def candidates(self, job: Job, workload: int) -> list[Candidate]:
        """Raises msgspec.ValidationError if a template is malformed."""
        roles: list[tuple[Pod, GpuNeed]] = []
        for name, role in job.all_roles().items():
            pod = msgspec.convert(self._manifest(job, name, workload, {}), Pod)
            gpu = role.resources.gpu
            roles.append((pod, "either" if gpu >= 1 else "exact" if gpu else None))
        return candidates_of(roles, self._cache.selects)

    def claims(self, launch: Launch, manifest: Manifest) -> dict[Key, Manifest]:
        """Give a pod claims of its own, for its GPUs and its templates. Returns their specs."""
        spec, metadata = manifest["spec"], manifest["metadata"]
        resources = launch.job.all_roles()[launch.role].resources
        if gpus := gpu_claim(resources, self._cache.devices.on(launch.node)):
            entry = [{"name": GPUS_ENTRY}]
            main = next(c for c in spec["containers"] if c["name"] == words.MAIN_CONTAINER)
            main["resources"]["claims"] = entry
            spec["resourceClaims"] = [*spec.get("resourceClaims", ()), *entry]
        namespace, found = metadata["namespace"], {}
        for name, source in name_claims(spec, metadata["name"]).items():
            template = self._cache.claim_templates.items.get((namespace, source))
            if own := (template and template.spec.spec) if source else gpus:
                found[namespace, name] = own
        return found

    def pod(self, launch: Launch, image: str, rendezvous: str | None = None) -> Manifest:
        job, role = launch.job, launch.job.all_roles()[launch.role]
        annotations = {
            words.OWNER: self.identity,
            words.ATTEMPT: launch.attempt,
            words.BOOKED: f"{launch.cpu} {launch.memory}",
        }
        if launch.gpus and self._cache.is_exact(launch.node):
            annotations[words.GPUS] = ",".join(map(str, launch.gpus))
            annotations[words.GPU] = f"{role.resources.gpu:g}"
        name = self.name_of(job, launch.attempt)
        env = [*self._env(launch, rendezvous), {"name": POD_VARIABLE, "value": name}]
        main: Manifest = {"name": words.MAIN_CONTAINER, "image": image, "env": env}
        spec: Manifest = {"nodeName": launch.node, "containers": [main]}
        if command := role.command or job.command:
            main["command"] = literal_argv(command)
        if launch.time_left is not None:
            # The kubelet then stops it, with its grace, even while the server is down.
            spec["activeDeadlineSeconds"] = min(max(1, ceil(launch.time_left)), 2**31 - 1)
        if job.workdir:
            main["workingDir"] = job.workdir
        if not launch.revision:
            spec |= {"hostname": _hostname(launch, launch.role, launch.replica)}
            spec["subdomain"] = SUBDOMAIN
        elif RUNNER_VARIABLE in str(command):
            annotations[words.RUNNER] = _runner()
            field = {"fieldPath": f"metadata.annotations['{words.RUNNER}']"}
            items = [{"path": "runner.py", "fieldRef": field}]
            spec["volumes"] = [{"name": "runner", "downwardAPI": {"items": items}}]
            main["volumeMounts"] = [{"name": "runner", "mountPath": _RUNNER_DIR}]
        manifest = self._manifest(
            job, launch.role, launch.workload, {"spec": spec}, bool(launch.revision)
        )
        metadata = {"name": name, "annotations": annotations}
        main = {"name": words.MAIN_CONTAINER, "resources": self._resources(launch, manifest)}
        stated = next(c for c in manifest["spec"]["containers"] if c["name"] == main["name"])
        if not (isinstance(hooks := stated.get("lifecycle"), dict) and "preStop" in hooks):
            main["lifecycle"] = {"preStop": {"exec": {"command": pre_stop_command(name)}}}
        if launch.is_called_directly:
            so_far = msgspec.convert(merge(manifest, {"metadata": metadata}), Pod)
            main["ports"] = ports_for(launch, so_far, SERVICE_PORT, self._cache)
        merged: Manifest = merge(manifest, {"metadata": metadata, "spec": {"containers": [main]}})
        return merged

    def _manifest(
        self, job: Job, role_name: str, workload: int, more: Manifest, is_online: bool = False
    ) -> Manifest:
        role = job.all_roles()[role_name]
        volumes, mounts = self._volumes(job, workload, is_online)
        labels = words.MANAGED | {words.WORKLOAD: str(workload), words.ROLE: _slug(role_name)}
        uses_gpus = role.resources.gpu or any(map(_is_slice, role.resources.custom))
        tolerated = (words.DEDICATED, words.NVIDIA_GPU) if uses_gpus else (words.DEDICATED,)
        spec = {
            "containers": [{"name": words.MAIN_CONTAINER, "volumeMounts": mounts}],
            "volumes": volumes,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": max(1, ceil(job.grace)),
            "priorityClassName": words.PRIORITY_CLASS_PREFIX + job.priority.lower(),
            "tolerations": [{"key": key, "operator": "Exists"} for key in tolerated],
            "imagePullSecrets": [{"name": name} for name in job.pull_secrets],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        }
        metadata = {"namespace": self._cache.tenancy.namespace_of(job.tenant)}
        usual = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        parts = (more, job.pod, role.pod, {"metadata": {"labels": labels}})
        manifest: Manifest = reduce(merge, parts, usual)
        # Else the command is process 1, which ignores SIGTERM unless it has a handler.
        manifest["spec"].setdefault("shareProcessNamespace", not manifest["spec"].get("hostPID"))
        return manifest

    def _volumes(
        self, job: Job, workload: int, is_online: bool
    ) -> tuple[list[Manifest], list[Manifest]]:
        own: dict[str, tuple[Manifest, Manifest]] = {
            CHECKPOINT_DIR: ({"emptyDir": {}}, {}),
            # A runtime's own is 64Mi, too little for NCCL or a data loader.
            _SHARED_MEMORY: ({"emptyDir": {"medium": "Memory"}}, {}),
        }
        if claim := self.checkpoints_claim(job, is_online):
            own[CHECKPOINT_DIR] = claimed(claim), {"subPath": f"{self.identity}/{workload}"}
        if job.datasets:
            namespace = self._cache.tenancy.namespace_of(job.tenant)
            own[DATASETS_DIR] = datasets_volume(self._cache, namespace), {"readOnly": True}
        own |= {path: (_source(v), {"readOnly": v.read_only}) for path, v in job.volumes.items()}
        named = {f"tidecell-{number}": each for number, each in enumerate(own.items())}
        return (
            [{"name": name} | source for name, (_, (source, _)) in named.items()],
            [{"name": name, "mountPath": path} | how for name, (path, (_, how)) in named.items()],
        )

    def _env(self, launch: Launch, rendezvous: str | None) -> list[Manifest]:
        namespace = self._cache.tenancy.namespace_of(launch.job.tenant)
        counts = {} if launch.revision else {r: len(nodes) for r, nodes in launch.peers.items()}
        if counts:
            counts[launch.role] = max(counts[launch.role], launch.replica + 1)
        domain = f"{SUBDOMAIN}.{namespace}.svc:{JOB_PORT}"
        addresses = {
            role: [f"{_hostname(launch, role, index)}.{domain}" for index in range(count)]
            for role, count in counts.items()
        }
        joined = Rendezvous(rendezvous, _POD_IP) if rendezvous else None
        variables = variables_of(launch, {}, addresses, joined) | self._gpu_variables(launch)
        variables |= {
            "TIDECELL_PORT": str(SERVICE_PORT if launch.revision else JOB_PORT),
            "TIDECELL_CHECKPOINT_DIR": CHECKPOINT_DIR,
            "TIDECELL_DATASETS_DIR": DATASETS_DIR,
        }
        if launch.revision:
            variables |= {"PORT": str(SERVICE_PORT), RUNNER_VARIABLE: f"{_RUNNER_DIR}/runner.py"}
        return [OWN_ADDRESS, *(_variable(name, value) for name, value in variables.items())]

    def _gpu_variables(self, launch: Launch) -> dict[str, str]:
        if any(map(_is_slice, launch.job.all_roles()[launch.role].resources.custom)):
            return {}
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(launch.gpus))))}
        # CUDA's images ask for every GPU unless they are told otherwise.
        if not launch.gpus or self._cache.devices.on(launch.node).card:
            variables[words.VISIBLE_GPUS] = "void"
        elif self._cache.is_exact(launch.node):
            variables[words.VISIBLE_GPUS] = ",".join(map(str, launch.gpus))
        return variables

    def _resources(self, launch: Launch, manifest: Manifest) -> Manifest:
        """The command's container gets what the others leave of the booking."""
        asked, node = launch.job.all_roles()[launch.role].resources, self._cache.node(launch.node)
        spec = msgspec.convert(manifest, Pod).spec
        sidecars = tuple(each for each in spec.init_containers if each.restart_policy == "Always")
        others = requests_of(msgspec.structs.replace(spec, init_containers=sidecars))
        booked = {"cpu": launch.cpu, "memory": launch.memory, "disk": asked.disk}
        own = {name: max(0, booked[name] - others[name]) for name in SHARED_OUT}
        limits = {n: v for n, v in asked.custom.items() if n != PODS}
        limits["memory"] = asked.memory or 0  # What goes with its GPUs is only a request.
        if not self._cache.is_exact(launch.node):
            limits["gpu"] = len(launch.gpus)
        for kind in self._cache.devices.on(launch.node).amounts:
            limits.pop(kind, None)  # It comes by a claim.
        if launch.whole_cores:
            limits |= {"cpu": own["cpu"], "memory": own["memory"]}
        if not launch.revision and launch.job.priority >= "P2" and self.harvests(launch.node):
            own |= {"cpu": 0, "memory": 0}
        keys = {resource_name(key): key for key in node.status.capacity} if node else {}
        keys |= _KEYS | {"gpu": words.NVIDIA_GPU}
        return {
            "requests": {keys.get(n, n): quantity_of(n, v) for n, v in own.items()},
            "limits": {keys.get(n, n): quantity_of(n, v) for n, v in limits.items() if v},
        }

    def harvests(self, name: str) -> bool:
        node = self._cache.node(name)
        shares = node is not None and node.metadata.labels.get(CO_LOCATE_LABEL) == "true"
        return shares and self._cache.is_dedicated(name)


def merge(under: Any, over: Any) -> Any:
    """Mappings merge by key, and lists of mappings by name. Anything else is replaced."""
    if isinstance(under, dict) and isinstance(over, dict):
        merged = under | {key: merge(under.get(key), value) for key, value in over.items()}
        return {key: value for key, value in merged.items() if value is not None}
    lists = isinstance(under, list) and isinstance(over, list)
    if not (lists and all(isinstance(item, dict) for item in (*under, *over))):
        return merge({}, over) if isinstance(over, dict) else over
    places = {item["name"]: i for i, item in enumerate(under) if isinstance(item.get("name"), str)}
    items = list(under)
    for item in over:
        if isinstance(item.get("name"), str) and item["name"] in places:
            place = places.pop(item["name"])
            is_variable = "value" in item or "valueFrom" in item
            items[place] = item if is_variable else merge(items[place], item)
        else:
            items.append(item)
    return items


def literal_argv(command: Command) -> list[str]:
    return [_literal(word) for word in argv_of(command)]


def datasets_volume(cache: ClusterCache, namespace: str) -> Manifest:
    has_claim = cache.has_claim(namespace, words.DATASETS)
    return claimed(words.DATASETS) if has_claim else host_folder(DATASETS_DIR)


def _literal(text: str) -> str:
    """A kubelet would expand $(NAME)."""
    return text.replace("$", "$$")


def _variable(name: str, value: object) -> Manifest:
    if value == _POD_IP:
        return OWN_ADDRESS | {"name": name}
    if isinstance(value, FromSecret):
        reference = {"name": value.secret, "key": value.key}
        return {"name": name, "valueFrom": {"secretKeyRef": reference}}
    return {"name": name, "value": _literal(str(value))}


def _source(volume: Volume) -> Manifest:
    if volume.claim:
        return claimed(volume.claim)
    if volume.secret:
        return {"secret": {"secretName": volume.secret}}
    if volume.config_map:
        return {"configMap": {"name": volume.config_map}}
    return {"hostPath": {"path": volume.host_path}}


def _hostname(launch: Launch, role: str, index: int) -> str:
    """With the start in it, since a pod on a lost node keeps its name in DNS."""
    position = list(launch.job.all_roles()).index(role)
    return f"{_slug(role)[:16]}-{index}-j{launch.workload}-{launch.restarts}-{position}"


def _is_slice(resource: str) -> bool:
    """Whether the device plugin gives a part of a GPU for that custom resource."""
    return "mig-" in resource or resource == resource_name(f"{words.NVIDIA_GPU}.shared")


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:32].strip("-")


@cache
def _runner() -> str:
    return (files("tidecell.node") / "runner.py").read_text()
