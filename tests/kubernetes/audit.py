"""The checks that the API server does not make: a Binding succeeds whether or not the pod fits."""

import re
from collections import Counter, defaultdict
from fractions import Fraction

_UNITS = {"": 1, "m": Fraction(1, 1000)}
_UNITS |= {unit: 1000**power for power, unit in enumerate("kMGT", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGT", 1)}


def amounts(resources):
    parts = {name: re.fullmatch(r"([\d.]+)(\D*)", str(text)) for name, text in resources.items()}
    return Counter({name: Fraction(part[1]) * _UNITS[part[2]] for name, part in parts.items()})


def requests_of(pod):
    """As a kubelet counts them, with a share of each GPU that the pod's annotation names."""

    def asked(holder):
        return amounts(holder.get("resources", {}).get("requests", {}))

    spec, sidecars, peak = pod["spec"], Counter(), Counter()
    for container in spec.get("initContainers", ()):
        peak |= sidecars + asked(container)
        if container.get("restartPolicy") == "Always":
            sidecars += asked(container)
    total = peak | sum(map(asked, spec["containers"]), sidecars)
    total = Counter({**total, **asked(spec)}) + amounts(spec.get("overhead", {}))
    total["pods"] = 1
    keys = pod["metadata"].get("labels", {}) | pod["metadata"].get("annotations", {})
    for gpu in re.findall(r"\d+", keys.get("tidecell.io/gpus", "")):
        total[f"GPU {gpu}"] = min(1, Fraction(keys.get("tidecell.io/gpu", 1)))
    return total


def node_of(pod):
    return pod and pod["spec"].get("nodeName")


def holds_a_node(pod):
    """A pod that is terminating still does."""
    return bool(node_of(pod)) and pod["status"]["phase"] not in ("Succeeded", "Failed")


class Audit:
    """Listens to a watch. `faults` lists each overcommitted node, and each pod bound twice."""

    def __init__(self):
        self.faults = []
        self.bound = {}  # The node of every pod that has had one, by uid.
        self._allocatable = {}
        self._used = defaultdict(Counter)

    def expect(self, node):
        room = amounts(node["status"]["allocatable"])
        room.update(f"GPU {gpu}" for gpu in range(int(room["nvidia.com/gpu"])))
        self._allocatable[node["metadata"]["name"]] = room

    def __call__(self, old, new):
        if holds_a_node(old):
            self._used[node_of(old)].subtract(requests_of(old))
        if not (node := node_of(new)):
            return
        name = new["metadata"]["name"]
        if (first := self.bound.setdefault(new["metadata"]["uid"], node)) != node:
            self.faults.append(f"{name} was bound to {first} and to {node}")
        if holds_a_node(new):
            self._used[node].update(requests_of(new))
            if excess := self._used[node] - self._allocatable.get(node, Counter()):
                self.faults.append(f"with {name}, {node} is over in {', '.join(excess)}")
