"""Refusing, when it is applied, what could not run as pods, and filling in what they imply."""

from typing import Any

import msgspec

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.claims.cliques import layout_for
from tidecell.backends.kubernetes.claims.own import GPUS_ENTRY
from tidecell.backends.kubernetes.claims.wishes import Wishes
from tidecell.backends.kubernetes.client.amounts import requests_of
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.deployments import Adoptee, every, find, template_of
from tidecell.backends.kubernetes.external.translation import resources_of
from tidecell.backends.kubernetes.placement.constraints import check_supported, layout_of, tightened
from tidecell.backends.kubernetes.placement.levels import LevelLabels
from tidecell.backends.kubernetes.pods.render import SHARED_OUT, Renderer
from tidecell.backends.kubernetes.pods.security import check_host_ports, check_security
from tidecell.backends.kubernetes.tenancy import Tenancy
from tidecell.backends.protocol import AnyKind
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs import (
    Configuration,
    Dataset,
    FromFile,
    Function,
    HealthCheck,
    InputError,
    Job,
    Resources,
    Service,
)
from tidecell.specs.errors import quote, suggest
from tidecell.specs.hardware import PODS
from tidecell.specs.quantities import format_resource, thousandths

# What decides where a pod runs, what it may use, and whether a kubelet evicts others for it.
_NOT_FOR_TEMPLATES = (
    *("nodeName", "schedulerName", "schedulingGates", "restartPolicy", "resources"),
    *("priority", "priorityClassName", "preemptionPolicy"),
)


def admitted(
    document: AnyKind,
    configuration: Configuration,
    cache: ClusterCache,
    renderer: Renderer,
    wishes: Wishes,
) -> AnyKind:
    update: dict[str, Any] = {}
    try:
        if isinstance(document, Dataset) and document.fetch:
            if not document.image:
                raise InputError("its fetch needs an image on Kubernetes")
            _check_datasets(words.JOBS_NAMESPACE, cache)
        if isinstance(document, HealthCheck) and not document.image:
            raise InputError("a check needs an image on Kubernetes")
        if isinstance(document, Service) and document.adopt:
            update = {"resources": _adopted(document, configuration, cache, wishes)}
        elif isinstance(document, Service | Function):
            _layout(document.as_service().replica(), configuration, cache, renderer, wishes)
            if document.as_service().is_called_directly:
                check_host_ports(document.tenant, Tenancy(configuration.tenants), cache)
        elif isinstance(document, Job):
            update = _layout(document, configuration, cache, renderer, wishes)
    except RefusedError as error:
        reason = Reason("bad_input", f"{document.name}: {error.reason}")
        raise RefusedError(reason, (document.kind, document.name)) from None
    except InputError as error:
        raise InputError(f"{document.name}: {error}", (document.kind, document.name)) from None
    if getattr(document, "folder", None):
        update["folder"] = None  # No pod can see it.
    return document.model_copy(update=update) if update else document  # type: ignore[return-value]


def _adopted(
    service: Service, configuration: Configuration, cache: ClusterCache, wishes: Wishes
) -> Resources:
    if not (service.adopt and service.deployment):
        raise InputError("on Kubernetes a service adopts a deployment or a fleet, not a process")
    kind, (namespace, _) = adoptee = Adoptee.of(service.adopt)
    Tenancy(configuration.tenants).tenant_for(namespace, service.tenant)
    if not (found := find(adoptee, cache)):
        known = [each.title for each in every(kind, cache).values() if each.key[0] == namespace]
        hint = suggest(service.deployment, known)
        raise InputError(f"there is no {kind} {service.deployment}{hint}")
    template = template_of(found)
    if template.spec.scheduler_name != words.SCHEDULER:
        raise InputError(f"the pods of {found.title} need schedulerName: {words.SCHEDULER}")
    pod = Pod(found.metadata, template.spec)
    return resources_of(template, wishes.expected_for(pod)[0].footprint)


def _layout(
    job: Job, configuration: Configuration, cache: ClusterCache, renderer: Renderer, wishes: Wishes
) -> dict[str, str]:
    """Check its pods. Returns the strategy and level that keep them true to their template."""
    roles = job.all_roles().values()
    exact = [name for name, pool in configuration.pools.items() if pool.gpus == "exact"]
    for role in roles:
        if not (role.image or job.image):
            raise InputError("it needs an image on Kubernetes")
        if any(isinstance(value, FromFile) for value in (job.env | role.env).values()):
            raise InputError("on Kubernetes a variable comes from a secret, and not from a file")
        if words.VISIBLE_GPUS in job.env | role.env:
            raise _reserved(words.VISIBLE_GPUS)
        if 0 < role.resources.gpu < 1 and not (job.pool in exact if job.pool else exact):
            raise InputError("a fraction of a GPU needs a pool with gpus: exact")
    for template in (job.pod, *(role.pod for role in roles)):
        _check_template(template)
    tenancy = Tenancy(configuration.tenants)
    check_security(job, tenancy, cache)
    if job.datasets:
        _check_datasets(tenancy.namespace_of(job.tenant), cache)
    try:
        candidates = renderer.candidates(job, 0)
        for each, role in zip(candidates, roles, strict=True):
            check_supported(each.pod)
            _check_claims(each.pod, role.resources, wishes)
            _check_other_containers(requests_of(each.pod.spec), role.resources)
    except (msgspec.ValidationError, ValueError) as error:
        message = str(error).replace(" - at `$", " at `pod")
        raise InputError(message if isinstance(error, InputError) else f"pod: {message}") from None
    gang = [(each, role.replicas.high) for each, role in zip(candidates, roles, strict=True)]
    stated = {"strategy": job.strategy} | ({"within": job.within} if job.within else {})
    own = (wishes.own(each, role, job) for each, role in zip(candidates, roles, strict=True))
    levels = cache.levels if configuration is cache.configuration else LevelLabels(configuration)
    layout = tightened(stated, layout_of(gang, cache.selects, cache.is_sole, levels), levels)
    clique = layout_for((each.constraints.siting.devices for each in own), levels)
    layout = tightened(layout, clique, levels)
    return {} if layout == stated else layout


def _check_claims(pod: Pod, stated: Resources, wishes: Wishes) -> None:
    """The core books only what `resources` says, so that must cover the templates' devices."""
    for each in pod.spec.resource_claims:
        if each.name == GPUS_ENTRY:
            raise _reserved(f"the resource claim {GPUS_ENTRY}")
        if each.resource_claim_name or not each.resource_claim_template_name:
            raise InputError(f"its resource claim {each.name} needs a resourceClaimTemplateName")
    for kind, count in wishes.expected_for(pod)[0].footprint:
        if kind == "gpu" or kind.startswith("mig-"):
            raise InputError("give its GPUs in resources, and Tidecell makes the claim for them")
        if stated.custom.get(kind) != count:
            raise InputError(f"its resource claims need resources.custom to have {kind}: {count}")


def _check_datasets(namespace: str, cache: ClusterCache) -> None:
    is_open = cache.pod_security_of(namespace) in (None, "privileged")
    if not (is_open or cache.has_claim(namespace, words.DATASETS)):
        is_shipped = namespace == words.JOBS_NAMESPACE
        source = "deploy/namespaces.yaml" if is_shipped else "`tidecell export namespaces`"
        raise InputError(
            f"Pod Security keeps pods in the namespace {namespace} from the nodes' datasets, "
            f"unless it has the claim {words.DATASETS}. An admin can apply that from {source}"
        )


def _check_template(template: dict[str, Any]) -> None:
    """Only what is Tidecell's to set. A part of the wrong shape is refused when it is decoded."""
    spec = template.get("spec", {})
    for part, keys in template.get("metadata", {}).items():
        if part not in ("labels", "annotations"):
            raise InputError(f"pod.metadata takes labels and annotations, and not {quote(part)}")
        for key in keys if isinstance(keys, dict) else ():
            if key.startswith(words.PREFIX):
                raise _reserved(f"pod.metadata.{part}.{key}")
    for key in _NOT_FOR_TEMPLATES:
        if key in spec:
            raise _reserved(f"pod.spec.{key}")
    if spec.get("containers", ()) is None:
        raise InputError("pod.spec.containers cannot be removed")
    if any("ephemeral" in each for each in _listed(spec, "volumes")):
        raise InputError("an ephemeral volume is not supported; use a claim or an emptyDir")
    for each in _listed(spec, "containers") + _listed(spec, "initContainers"):
        is_main = each.get("name") == words.MAIN_CONTAINER
        if is_main and (own := each.keys() & {"resources", "image"}):
            raise InputError(f"give {min(own)} beside pod, and not in its container main")
        if any(variable.get("name") == words.VISIBLE_GPUS for variable in _listed(each, "env")):
            raise _reserved(words.VISIBLE_GPUS)


def _listed(part: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = part.get(key)
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []


def _reserved(what: str) -> InputError:
    return InputError(f"Tidecell sets {what} itself, so leave it out")


def _check_other_containers(others: dict[str, int], stated: Resources) -> None:
    """What goes with GPUs is not known until there is a node."""
    cpu = 1.0 if stated.cpu is None else stated.cpu
    has = {"cpu": thousandths(cpu), "memory": stated.memory or 0, "disk": stated.disk}
    for name, amount in others.items():
        follows_gpus = stated.gpu and name != "disk" and getattr(stated, name, 0) is None
        if name not in (*SHARED_OUT, PODS) and amount:
            raise InputError(f"only the container main can have {name}; give it in resources")
        if name in has and amount > has[name] and not follows_gpus:
            asked = format_resource(name, amount)
            raise InputError(f"its resources must cover the {asked} of its other containers")
