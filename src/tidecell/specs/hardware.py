"""Documents that describe machines and the data on them."""

import fractions
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tidecell.specs.base import DEFAULT_POOL, Command, HostList, Labels, Name, Spec
from tidecell.specs.colocation import Interference
from tidecell.specs.containers import Image
from tidecell.specs.fields import Amount, Count, Fraction, Rate, Size
from tidecell.specs.mig import PROFILE, instance_of
from tidecell.specs.quantities import thousandths

MAX_GPUS_IN_NODE = 64
MAX_SLICES_IN_NODE = 4096
BUILT_IN_LEVELS = ("gpu", "node", "rack")
BUILT_IN_RESOURCES = ("gpu", "gpu_memory", "cpu", "memory", "disk", "bandwidth")
CO_LOCATE_LABEL = "allow-co-locate"
PODS = "pods"  # A custom resource, of which each replica takes one.


def _not_built_in(custom: dict[str, int]) -> dict[str, int]:
    for name in custom:
        if name in BUILT_IN_RESOURCES:
            raise ValueError(f"{name!r} is built in, so it does not go under custom")
    return custom


Custom = Annotated[dict[Name, Count], AfterValidator(_not_built_in)]


class Least(Spec):
    """What every node of a type has, where some have less than the type."""

    cpu: Amount | None = None
    memory: Size | None = None
    disk: Size | None = None
    custom: Custom = {}

    def amounts(self) -> dict[str, int]:
        """Those that are stated, in the core's units."""
        cpu = None if self.cpu is None else thousandths(self.cpu)
        every = {"cpu": cpu, "memory": self.memory, "disk": self.disk, **self.custom}
        return {name: amount for name, amount in every.items() if amount is not None}


class NodeType(Spec):
    """A model of machine."""

    kind: Literal["NodeType"] = "NodeType"
    name: Name
    cpu: Amount
    memory: Size
    disk: Size = 0
    bandwidth: Rate = 0
    gpu: Annotated[Count, Field(le=MAX_GPUS_IN_NODE)] = 0
    gpu_model: str = ""
    gpu_memory: Size = 0
    levels: dict[Name, Count | tuple[tuple[Count, ...], ...]] = {}
    custom: Custom = {}
    mig: str = ""  # The profile of its GPUs, if they are MIG instances.
    # How many time-slices or MPS replicas each GPU, or each device of a custom resource, has.
    time_slices: dict[Name, Annotated[Count, Field(ge=1)]] = {}
    least: Least = Least()
    speed: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    interference: Interference = Interference()

    def groups(self) -> dict[str, list[tuple[int, ...]]]:
        """The GPU indexes in each cell of each level, smallest level first."""
        found = {}
        for name, cells in self.levels.items():
            if isinstance(cells, int):
                if not 0 < cells <= self.gpu or self.gpu % cells:
                    raise ValueError(f"level {name!r}: {self.gpu} GPUs do not split into {cells}s")
                cells = tuple(tuple(range(i, i + cells)) for i in range(0, self.gpu, cells))
            found[name] = sorted(cells)
        return dict(sorted(found.items(), key=lambda level: -len(level[1])))

    def slice_of(self, resource: str) -> tuple[fractions.Fraction, int] | None:
        """The part of a card that one of `gpu` or of a custom resource is, and its memory."""
        profile = self.mig if resource == "gpu" else resource.partition("mig-")[2]
        device = instance_of(profile, self.gpu_memory)
        if not (device or resource == "gpu" or resource in self.time_slices):
            return None
        part, memory = device or (fractions.Fraction(1), self.gpu_memory)
        replicas = self.time_slices.get(resource, 1)
        return part / replicas, memory // replicas

    @model_validator(mode="after")
    def _check_slices(self) -> Self:
        if self.mig and not PROFILE.match(self.mig):
            raise ValueError(f"mig is {self.mig!r}, and not a profile such as 1g.10gb")
        if unknown := self.time_slices.keys() - {"gpu", *self.custom}:
            raise ValueError(f"time_slices has {min(unknown)!r}, which is not gpu or under custom")
        if self.gpu * self.time_slices.get("gpu", 1) > MAX_SLICES_IN_NODE:
            raise ValueError(f"a node has at most {MAX_SLICES_IN_NODE:,} time-slices of its GPUs")
        return self

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        groups = self.groups()
        for name, cells in groups.items():
            if name in BUILT_IN_LEVELS:
                raise ValueError(f"level {name!r} is built in; choose another name")
            if not self.gpu or sorted(g for cell in cells for g in cell) != list(range(self.gpu)):
                raise ValueError(f"level {name!r} must list each of the {self.gpu} GPUs once")
            if len({len(cell) for cell in cells}) > 1:
                raise ValueError(f"the cells of level {name!r} must all be the same size")
        for small, large in pairwise(groups):
            for cell in groups[small]:
                if not any(set(cell) <= set(outer) for outer in groups[large]):
                    raise ValueError(f"{small} {list(cell)} lies across two cells of {large!r}")
        return self


class Node(Spec):
    """What is declared about one machine."""

    type: Name
    pool: Name = DEFAULT_POOL
    rack: Name | None = None
    labels: Labels = {}


class Nodes(Spec):
    """Machines that are alike. `type` may be left out where there is only one."""

    kind: Literal["Nodes"] = "Nodes"
    names: HostList
    type: Name | None = None
    pool: Name = DEFAULT_POOL
    rack: Name | None = None
    labels: Labels = {}

    @property
    def name(self) -> str:
        return self.names


class Pool(Spec):
    """Options for a pool. A pool exists as soon as a node names it."""

    kind: Literal["Pool"] = "Pool"
    name: Name
    offline_ceiling: Fraction = 1.0
    mode: Literal["enforce", "observe"] = "enforce"
    gpus: Literal["plugin", "exact"] = "plugin"  # Who picks a pod's GPUs on Kubernetes.


class Dataset(Spec):
    """Data that some nodes cache. `fetch` fills the cache of the node that it runs on."""

    kind: Literal["Dataset"] = "Dataset"
    name: Name
    size: Size
    nodes: HostList | None = None
    fetch: Command | None = None
    image: Image | None = None  # In which `fetch` runs on Kubernetes.
