"""Slurm's ways of writing durations, counts, memory and lists of resources."""

import re
from dataclasses import dataclass, field

from tidecell.specs.errors import quote
from tidecell.specs.quantities import MAX_AMOUNT, MAX_BYTES, MAX_SECONDS

_DURATION = re.compile(
    r"(?:([0-9]{1,6})-)?([0-9]{1,9})(?::([0-9]{1,2}))?(?::([0-9]{1,2}))?(\.[0-9]{1,9})?"
)
_SCALED = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?)([KMGTP]?)", re.IGNORECASE)
_GRES = re.compile(r"(?:per_node:)?(?:gres[:/])?gpu(?::([^:]+?))??(?::([0-9]{1,9}))?(?:\(.*)?")
_NOT_RESOURCES = {"billing", "energy", "vmem", "pages", "fs/disk", "gres/gpumem", "gres/gpuutil"}
_PER_CPU_FLAG = 2**31 * 2**20  # Some versions print this bit of ReqMem as part of the number.


@dataclass(slots=True)
class Tres:
    """Totals over all of a job's nodes. What is not stated is 0."""

    nodes: int = 0
    cpu: int = 0
    memory: int = 0
    gpu: int = 0
    gpu_models: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def parse_duration(text: str) -> float:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if match := _DURATION.fullmatch(text):
        days, *clock, fraction = match.groups()
        units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock, units, strict=True))
        seconds += 86400 * int(days or 0)
        if seconds < MAX_SECONDS and (not fraction or clock[2 if days else 1]):
            return seconds + float(fraction or 0)
    raise ValueError(f"{quote(text)} is not a duration such as 1-12:30:00")


def parse_count(text: str) -> int:
    """sacct shortens large ones, so that 2K is 2,048."""
    return _scaled(text, "", MAX_AMOUNT, "a count such as 4 or 2K")


def parse_memory(text: str) -> int:
    return _scaled(text, "M", MAX_BYTES, "memory such as 4000M")


def parse_requested_memory(text: str, nodes: int, cpus: int) -> int:
    """ReqMem's total. Before Slurm 21.08 it ended in n or c, for each node or each CPU."""
    each = {"n": nodes, "c": cpus}.get(text[-1:], 1)
    memory = parse_memory(text.rstrip("nc?"))
    if _PER_CPU_FLAG <= memory < 2 * _PER_CPU_FLAG:
        memory, each = memory - _PER_CPU_FLAG, cpus
    if memory * each > MAX_BYTES:
        raise ValueError(f"{quote(text)} is too large")
    return memory * each


def parse_tres(text: str) -> Tres:
    """Such as `cpu=8,mem=32G,node=1,gres/gpu=2,gres/gpu:a100=2`, which is two GPUs."""
    tres, typed = Tres(), 0
    for item in filter(None, map(str.strip, text.lower().split(","))):
        name, equals, amount = item.partition("=")
        if not equals:
            raise ValueError(f"{quote(text)} is not a list such as cpu=8,mem=32G,gres/gpu=1")
        if name == "node":
            tres.nodes = parse_count(amount)
        elif name == "cpu":
            tres.cpu = parse_count(amount)
        elif name == "mem":
            tres.memory = parse_memory(amount)
        elif name == "gres/gpu":
            tres.gpu = parse_count(amount)
        elif name.startswith("gres/gpu:"):
            typed += parse_count(amount)
            tres.gpu_models.append(name.removeprefix("gres/gpu:"))
        elif name not in _NOT_RESOURCES:
            tres.others.append(name)
    tres.gpu = max(tres.gpu, typed)
    return tres


def parse_gres(text: str) -> tuple[int, list[str]]:
    """The GPUs and their models in a list from before Slurm 20.11, such as `gpu:v100:2`."""
    items = (_GRES.fullmatch(item.strip()) for item in text.lower().split(","))
    found = list(filter(None, items))
    if "gpu:" in text.lower() and not found:
        raise ValueError(f"{quote(text)} is not a list such as gpu:2 or gpu:v100:2")
    return sum(int(each[2] or 1) for each in found), [each[1] for each in found if each[1]]


def _scaled(text: str, bare: str, most: int, expected: str) -> int:
    if match := _SCALED.fullmatch(text):
        unit = (match[2] or bare).upper()
        number: float = float(match[1]) * 1024 ** (" KMGTP".index(unit or " "))
        if number <= most and (unit or number.is_integer()):
            return round(number)
    raise ValueError(f"{quote(text)} is not {expected}")
