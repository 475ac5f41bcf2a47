"""`tidecell export quotas` and `tidecell export namespaces`."""

import sys
from collections.abc import Collection, Iterator, Mapping
from math import inf

import typer

from tidecell.cli.options import StateOption, connect
from tidecell.cli.terminal import Data, note
from tidecell.specs.quantities import exact_size
from tidecell.specs.tenants import Limit, lineage_of

_Limits = Mapping[str, Mapping[str, int]]  # By tenant and resource, in the core's units.

_SIZES = {"memory": "memory", "disk": "ephemeral-storage"}

exporting = typer.Typer(no_args_is_help=True, help="Print declarations for other tools.")


@exporting.command()
def quotas(state: StateOption = None) -> None:
    """Print a Kubernetes ResourceQuota for each namespace that a tenant lists."""
    client = connect(state)
    documents, remarks = quotas_for(client.documents("tenants"), client.documents("pools"))
    for remark in remarks:
        note(remark)
    _print(documents)


@exporting.command()
def namespaces(state: StateOption = None) -> None:
    """Print the role binding and the claims that Tidecell's pods need in tenants' namespaces."""
    from tidecell.backends.kubernetes.files.storage import fittings_of

    used = {name for each in connect(state).documents("tenants") for name in each["namespaces"][:1]}
    if not used:
        note("no tenant lists a namespace")
    _print([document for name in sorted(used) for document in fittings_of(name)])


def _print(documents: list[Data]) -> None:
    from ruamel.yaml import YAML
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString

    for document in documents:
        for part in (document["metadata"], document.get("spec", {}).get("claimRef", {})):
            # kubectl reads YAML 1.1, in which a bare `no` is false.
            if "namespace" in part:
                part["namespace"] = DoubleQuotedScalarString(part["namespace"])
    if documents:
        YAML().dump_all(documents, sys.stdout)


def quotas_for(tenants: list[Data], pools: list[Data]) -> tuple[list[Data], list[str]]:
    """The quotas, and what they cannot express."""
    limits = {each["name"]: Limit.model_validate(each["limit"]).amounts() for each in tenants}
    users: dict[str, set[str]] = {}
    for tenant in tenants:
        for namespace in tenant["namespaces"]:
            users.setdefault(namespace, set()).add(tenant["name"])
    documents, remarks = [], [] if users else ["no tenant lists a namespace"]
    exact = ", ".join(pool["name"] for pool in pools if pool.get("gpus") == "exact")
    for namespace, names in sorted(users.items()):
        hard = {}
        for resource, cap in _caps(names, limits):
            if cap == inf:
                remarks.append(
                    f"{namespace}: {resource} has no quota: not all its tenants limit it"
                )
            elif entry := _entry(resource, int(cap)):
                hard[entry[0]] = entry[1]
                remarks += (f"{namespace}: {each}" for each in _doubts(resource, entry[0], exact))
            else:
                remarks.append(f"{namespace}: a quota cannot express the limit on {resource}")
        # One that is empty still replaces what was exported before.
        metadata = {"name": "tidecell", "namespace": namespace}
        head = {"apiVersion": "v1", "kind": "ResourceQuota"}
        documents.append(head | {"metadata": metadata, "spec": {"hard": hard}})
    for tenant in sorted(filter(limits.get, limits)):
        shared = sorted(space for space, names in users.items() if tenant in _lineage(names))
        if len(shared) > 1:
            remarks.append(f"{', '.join(shared)} share {tenant}'s limit, but are counted apart")
    return documents, remarks


def _lineage(tenants: Collection[str]) -> set[str]:
    """Themselves and their ancestors."""
    return {each for name in tenants for each in lineage_of(name)}


def _caps(tenants: Collection[str], limits: _Limits) -> Iterator[tuple[str, float]]:
    """The most that these may use together: their limits' sum, within those of their ancestors."""
    lineage = _lineage(tenants)

    def cap(tenant: str, resource: str) -> float:
        own = limits.get(tenant, {}).get(resource, inf)
        if tenant in tenants:
            return own
        children = (name for name in lineage if name.rpartition("/")[0] == tenant)
        return min(own, sum(cap(child, resource) for child in children))

    for resource in sorted({resource for name in lineage for resource in limits.get(name, ())}):
        yield resource, cap("", resource)


def _entry(resource: str, amount: int) -> tuple[str, str] | None:
    """A key of `spec.hard` and its quantity, if the resource's name in Kubernetes can be told."""
    if resource == "cpu":
        return "requests.cpu", f"{amount}m" if amount % 1000 else str(amount // 1000)
    if resource == "gpu":
        return "requests.nvidia.com/gpu", str(amount // 1000)  # A pod can request only whole ones.
    if resource in _SIZES:
        return f"requests.{_SIZES[resource]}", exact_size(amount).removesuffix("B")
    if resource.startswith("hugepages-"):
        return f"requests.{resource}", f"{amount}Mi"
    if resource.startswith("mig-"):
        return f"requests.nvidia.com/{resource}", str(amount)
    domain, _, name = resource.rpartition(".")
    is_domain = all(label.replace("-", "").isalnum() for label in domain.split("."))
    if is_domain and domain == domain.lower() and name[:1].isalnum() and name[-1].isalnum():
        return f"requests.{domain}/{name}", str(amount)
    return None


def _doubts(resource: str, key: str, exact_pools: str) -> Iterator[str]:
    if resource == "gpu" and exact_pools:
        yield f"a quota does not count the exact GPUs of {exact_pools}"
    # Any of its dots could have been the slash.
    if resource.count(".") > 1 and not resource.startswith("mig-"):
        yield f"{resource} is taken to be {key.removeprefix('requests.')}"
