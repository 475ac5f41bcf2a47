"""Kubernetes quantities, under the core's names and in its units. GPUs are counted whole."""

import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from math import ceil, floor

from msgspec.structs import replace

from tidecell.backends.kubernetes.client.objects import Container, Needs, PodSpec, Quantities
from tidecell.backends.kubernetes.vocabulary import NVIDIA_GPU
from tidecell.specs.errors import quote
from tidecell.specs.hardware import BUILT_IN_RESOURCES, PODS

Amounts = Counter[str]

_QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)(?:[eE]([+-]?\d+)|([numkMGTPE]?|[KMGTPE]i))")
_UNITS = {unit: Fraction(1000) ** power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)}
_UNITS |= {f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", 1)}
_NAMES = {NVIDIA_GPU: "gpu", "ephemeral-storage": "disk"}
_HUGE_PAGES = "hugepages-"
_MOST, _MOST_DIGITS = 2**62, 100  # The API server takes numbers of any size.


def resource_name(key: str) -> str:
    mig = key.startswith("nvidia.com/mig-") and key.removeprefix("nvidia.com/")
    return _NAMES.get(key) or mig or key.replace("/", ".")


def quantity_of(name: str, amount: int) -> str:
    return f"{amount}{'m' if name == 'cpu' else 'Mi' if name.startswith(_HUGE_PAGES) else ''}"


def value_of(text: str) -> Fraction | None:
    """None if it is no quantity, or is negative."""
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    power = max(-_MOST_DIGITS, min(_MOST_DIGITS, float(match[2] or 0)))
    return Fraction(Decimal(match[1])) * Fraction(10) ** int(power) * _UNITS[match[3] or ""]


def offered(quantities: Quantities) -> Amounts:
    return Counter(_amounts(tuple(quantities.items()), floor))


def requests_of(spec: PodSpec) -> Amounts:
    """As a kubelet counts them."""
    if len(spec.containers) == 1 and not (spec.init_containers or spec.resources or spec.overhead):
        return Counter(_asked_by(spec.containers[0]) | {PODS: 1})
    total, peak = Amounts(), Amounts()
    for container in spec.init_containers:
        with_sidecars = total + Counter(_asked_by(container))
        peak |= with_sidecars
        if container.restart_policy == "Always":
            total = with_sidecars
    for container in spec.containers:
        total.update(_asked_by(container))
    if peak:
        total |= peak
    for name, amount in _asked(spec.resources.requests).items() if spec.resources else ():
        total[name] = amount
    if spec.overhead:
        total.update(_asked(spec.overhead))
    total[PODS] = 1
    return total


def cpu_limit_of(spec: PodSpec) -> float | None:
    """What a kubelet holds the whole pod to: nothing, unless each container has a limit."""

    def limited(each: Container) -> Container:
        return replace(each, resources=Needs(limits=each.resources.limits))

    whole = spec.resources.limits if spec.resources else {}
    every = (*spec.containers, *spec.init_containers)
    if "cpu" not in whole and not all("cpu" in each.resources.limits for each in every):
        return None
    limits = replace(
        spec,
        containers=tuple(map(limited, spec.containers)),
        init_containers=tuple(map(limited, spec.init_containers)),
        resources=Needs(requests=whole),
    )
    return requests_of(limits)["cpu"] / 1000 or None


def custom_in(amounts: Amounts) -> dict[str, int]:
    return {name: n for name, n in sorted(amounts.items()) if n and name not in BUILT_IN_RESOURCES}


def _asked_by(container: Container) -> dict[str, int]:
    # In a template, the API server has yet to make limits the default of requests.
    return _asked(container.resources.limits | container.resources.requests)


def _asked(quantities: Quantities) -> dict[str, int]:
    return _amounts(tuple(quantities.items()), ceil)


@lru_cache(maxsize=2**12)
def _amounts(
    quantities: tuple[tuple[str, str | float], ...], rounded: Callable[[Fraction], int]
) -> dict[str, int]:
    """The result is shared, so it must not be changed."""
    return dict(_amount(key, text, rounded) for key, text in quantities)


@lru_cache(maxsize=2**14)
def _amount(key: str, text: str | float, rounded: Callable[[Fraction], int]) -> tuple[str, int]:
    if (value := value_of(str(text))) is None:
        raise ValueError(f"{quote(text)} is not a quantity of {key}")
    unit = Fraction(1, 1000) if key == "cpu" else 2**20 if key.startswith(_HUGE_PAGES) else 1
    return resource_name(key), min(_MOST, rounded(value / unit))
