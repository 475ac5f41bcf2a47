"""The claims of Tidecell's own pods, which it makes itself so as to allocate them first.

Each is named for its entry in the pod and for that pod, with a dot between.
"""

from typing import Any

from tidecell.backends.kubernetes.claims.devices import GPU, GPU_DRIVER, NodeDevices, amounts_in
from tidecell.specs import Resources

GPUS_ENTRY = "tidecell-gpus"

_MIG_CLASS = "mig.nvidia.com"


def gpu_claim(resources: Resources, devices: NodeDevices) -> dict[str, Any] | None:
    """The spec of a claim for a replica's GPUs and MIG devices, if the node publishes them."""
    requests: list[dict[str, Any]] = []
    for kind, count in amounts_in(resources).items():
        like = next((each for each in devices.counted.values() if each.kind == kind), None)
        if not (count and like and like.is_gpu):
            continue
        exactly: dict[str, Any] = {"deviceClassName": GPU_DRIVER, "count": count}
        if kind != GPU:
            expression = f"device.attributes['{GPU_DRIVER}'].profile == {like.text('profile')!r}"
            exactly["deviceClassName"] = _MIG_CLASS
            exactly["selectors"] = [{"cel": {"expression": expression}}]
        requests.append({"name": f"gpus-{len(requests)}", "exactly": exactly})
    return {"devices": {"requests": requests}} if requests else None


def name_claims(spec: dict[str, Any], pod: str) -> dict[str, str]:
    """Point a pod's entries at claims of its own. Returns the template of each, by its name."""
    entries = spec.get("resourceClaims", [])
    names = {each["name"]: f"{each['name']}.{pod}" for each in entries}
    if entries:
        spec["resourceClaims"] = [{"name": e, "resourceClaimName": n} for e, n in names.items()]
    return {names[each["name"]]: each.get("resourceClaimTemplateName", "") for each in entries}
