"""Refusing pods that would reach beyond their own workload.

Tidecell creates pods with its own rights, for users who may have none in the cluster. So it holds
them to Pod Security's `baseline` itself, also where the namespace has no label that does.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.tenancy import Tenancy
from tidecell.specs import InputError, Job
from tidecell.specs.errors import quote

_USUAL_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
    *("NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_SAFE_SYSCTLS = re.compile(
    r"kernel\.shm_rmid_forced|net\.ipv4\.(ip_local_(port_range|reserved_ports)|ping_group_range"
    r"|ip_unprivileged_port_start|tcp_(syncookies|fin_timeout|[rw]mem|keepalive_\w+))"
)
_SAFE_LABELS = re.compile(r"(container(_init|_kvm|_engine)?_t)?")
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/"

# For the end of a field's path, whether a value that is set there goes beyond `baseline`.
_RULES: dict[str, Callable[[Any], bool]] = {
    r"spec\.host(Network|PID|IPC)|\.host(Path|_path)|\.hostPort|\.(httpGet|tcpSocket)\.host": bool,
    r"\.securityContext\.(privileged|windowsOptions\.hostProcess)": bool,
    r"\.seLinuxOptions\.(user|role)": bool,
    r"\.seLinuxOptions\.type": lambda value: not _SAFE_LABELS.fullmatch(str(value)),
    r"\.capabilities\.add\[\d+\]": lambda value: value not in _USUAL_CAPABILITIES,
    r"\.(seccomp|appArmor)Profile\.type": lambda value: value == "Unconfined",
    r"\.securityContext\.procMount": lambda value: value != "Default",
    r"\.sysctls\[\d+\]\.name": lambda value: not _SAFE_SYSCTLS.fullmatch(str(value)),
    re.escape(_APPARMOR) + ".*": lambda value: value == "unconfined",
}


def check_security(job: Job, tenancy: Tenancy, cache: ClusterCache) -> None:
    """Raises InputError, which names the field and how an admin can allow it."""
    namespace = tenancy.namespace_of(job.tenant)
    if namespace == words.HOME:
        raise InputError(
            f"its pods would run in the namespace {namespace}, beside Tidecell's own secrets; "
            f"an admin can give {job.tenant} another"
        )
    if cache.pod_security_of(namespace) == "privileged":
        return
    found = cache.namespaces.items.get(("", namespace))
    listed = found.metadata.annotations.get(words.SERVICE_ACCOUNTS, "") if found else ""
    accounts = ["default", *listed.replace(",", " ").split()]
    # A tenant may read the shared claim if it may see all the work that keeps checkpoints there.
    own_claims = [words.SHARED_CHECKPOINTS] * tenancy.has_to_itself(job.tenant, namespace)
    for path, value in _stated_in(job):
        if any(re.search(f"({end})$", path) and test(value) for end, test in _RULES.items()):
            raise InputError(
                f"{path} goes beyond Pod Security's baseline, which holds in the namespace "
                f"{namespace}. An admin can give its tenant a namespace with the label "
                f"{words.POD_SECURITY}=privileged"
            )
        if re.fullmatch(r"pod\.spec\.serviceAccount(Name)?", path) and value not in accounts:
            raise InputError(
                f"it may not use the service account {quote(value)}. An admin can list it in the "
                f"annotation {words.SERVICE_ACCOUNTS} of the namespace {namespace}"
            )
        is_claim = path.endswith((".claimName", ".claim"))
        if is_claim and value in words.CLAIMS and value not in own_claims:
            raise InputError(f"the claim {value} has others' files, so only Tidecell mounts it")
        is_volume = re.search(r"\.volume(s|Mounts|Devices)\[\d+\]\.name$", path)
        if is_volume and re.fullmatch(r"tidecell-\d+", str(value)):
            raise InputError(f"{path}: the volume {value} is Tidecell's own; choose another name")


def check_host_ports(tenant: str, tenancy: Tenancy, cache: ClusterCache) -> None:
    if cache.pod_security_of(namespace := tenancy.namespace_of(tenant)) != "privileged":
        raise InputError(
            "players reach a public service's sessions at ports of the nodes, which Pod Security's "
            f"baseline forbids in the namespace {namespace}. An admin can give its tenant a "
            f"namespace with the label {words.POD_SECURITY}=privileged. Without `public`, a "
            "session has its pod's address"
        )


def _stated_in(job: Job) -> Iterator[tuple[str, Any]]:
    """Each field that its submitter gave for its pods, by its path."""
    for template in (job.pod, *(role.pod for role in job.all_roles().values())):
        yield from _fields_of("pod", template)
    for path, volume in job.volumes.items():
        yield from _fields_of(f"volumes.{path}", volume.model_dump())


def _fields_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value is not None:
        yield path, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields_of(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _fields_of(f"{path}[{index}]", inner)
