"""Requests for part of a GPU that only another scheduler can carry out."""

from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.vocabulary import GPU, NVIDIA_GPU

_KAI = ("gpu-fraction", "gpu-memory")
# Their device plugins give a pod nothing until their own scheduler has named a card on it.
_RESOURCES = {
    "HAMi": ("nvidia.com/gpumem", "nvidia.com/gpucores"),
    "Volcano": ("volcano.sh/vgpu-", "volcano.sh/gpu-"),
}


def foreign_request(pod: Pod) -> str | None:
    """Why it could not have the part of a GPU that it asks for."""
    needs = (each.resources for each in (*pod.spec.containers, *pod.spec.init_containers))
    asked = [key for each in needs for key, amount in each.limits.items() if str(amount) != "0"]
    for scheduler, prefixes in _RESOURCES.items():
        if key := next((key for key in asked if key.startswith(prefixes)), None):
            return _advice(f"{key} needs {scheduler}'s scheduler")
    key = next((key for key in _KAI if pod.metadata.annotations.get(key)), None)
    has_gpu = pod.says(GPU) or any(key.startswith((NVIDIA_GPU, "nvidia.com/mig-")) for key in asked)
    return _advice(f"the annotation {key} needs KAI's scheduler") if key and not has_gpu else None


def _advice(fault: str) -> str:
    return f"{fault}. Ask for a MIG instance, a time-slice, or {GPU} in a pool with exact GPUs"
