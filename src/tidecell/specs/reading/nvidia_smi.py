"""Reading a node type from what `nvidia-smi topo -m` or `nvidia-smi -L` prints."""

import re
from collections import Counter
from typing import Any

from tidecell.specs.errors import InputError, quote
from tidecell.specs.hardware import MAX_GPUS_IN_NODE
from tidecell.specs.topology import Path, levels_of, mig_resource, short_model

_COLOUR = re.compile(r"\x1b?\[[0-9;]*m")
_GPU = re.compile(r"GPU[0-9]+")
_CPUS = re.compile(r"[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*")
_NVLINK = re.compile(r"NV[0-9]+")
_PATHS = {path.name: path for path in Path} | {"SOC": Path.SYS, "X": Path.PIX}
_LISTED = re.compile(r"\s*(?:GPU [0-9]+: (?P<gpu>.*?) \(UUID|MIG +(?P<mig>[\w.+]+) +Device)")


def node_type_in(text: str, source: str) -> dict[str, Any]:
    """The keys of a NodeType that the text tells."""
    lines = _COLOUR.sub("", text).replace("\xa0", " ").splitlines()
    matrix, listing = _matrix(lines, source), _listing(lines)
    if matrix and listing and "custom" not in listing and matrix["gpu"] != listing["gpu"]:
        counts = f"its matrix has {matrix['gpu']} GPUs, and its list {listing['gpu']}"
        raise InputError(f"{source}: {counts}; give one machine's output")
    if not (fields := matrix | listing):
        raise InputError(
            f"{source}: it is not the output of `nvidia-smi topo -m` or `nvidia-smi -L`"
        )
    return fields


def _matrix(lines: list[str], source: str) -> dict[str, Any]:
    rows: list[tuple[int, list[str]]] = []
    columns = 0
    for number, words in enumerate(map(str.split, lines), 1):
        if words and _GPU.fullmatch(words[0]) and "X" not in words and not rows:
            columns = sum(bool(_GPU.fullmatch(word)) for word in words)
        elif words and _GPU.fullmatch(words[0]):
            if words[0] != f"GPU{len(rows)}":
                hint = "; give one machine's matrix" if words[0] == "GPU0" else ""
                raise InputError(f"{source}:{number}: GPU{len(rows)} should come next{hint}")
            rows.append((number, words[1:]))
    gpus = len(rows)
    if gpus < columns:
        raise InputError(f"{source}: it names {columns} GPUs, but has rows for {gpus}")
    if gpus > MAX_GPUS_IN_NODE:
        raise InputError(f"{source}: a node has at most {MAX_GPUS_IN_NODE} GPUs")
    for gpu, (number, row) in enumerate(rows):
        for other in range(gpus):
            link = row[other] if other < len(row) else ""
            if not (link in _PATHS or _NVLINK.fullmatch(link)) or (link == "X") != (gpu == other):
                raise InputError(f"{source}:{number}: {quote(link)} is no link to GPU{other}")
    return _described([row for _, row in rows]) if rows else {}


def _described(rows: list[list[str]]) -> dict[str, Any]:
    gpus = len(rows)
    cpus = [next(filter(_CPUS.fullmatch, row[gpus:]), None) for row in rows]

    def path(one: int, other: int) -> int:
        if rows[one][other] in _PATHS:
            return _PATHS[rows[one][other]]
        # An NVLink hides the way over PCIe, but the network cards and CPUs near both show it.
        cards = zip(rows[one][gpus:], rows[other][gpus:], strict=False)
        by_card = (max(_PATHS[a], _PATHS[b]) for a, b in cards if a in _PATHS and b in _PATHS)
        near_cpus = cpus[one] and cpus[one] == cpus[other]
        return min([Path.NODE if near_cpus else Path.SYS, *by_card])

    levels = levels_of(path, lambda a, b: bool(_NVLINK.fullmatch(rows[a][b])), cpus)
    fields: dict[str, Any] = {"gpu": gpus, "levels": {}}
    for name, cells in levels.items():
        in_order = [gpu for cell in cells for gpu in cell] == list(range(gpus))
        fields["levels"][name] = len(cells[0]) if in_order else [list(cell) for cell in cells]
    if numbers := [int(n) for each in cpus for n in re.findall("[0-9]{1,6}", each or "")]:
        fields["cpu"] = max(numbers) + 1
    return fields


def _listing(lines: list[str]) -> dict[str, Any]:
    cards: list[tuple[str, list[str]]] = []
    for found in filter(None, map(_LISTED.match, lines)):
        if found["gpu"]:
            cards.append((short_model(found["gpu"]), []))
        elif cards:
            cards[-1][1].append(mig_resource(found["mig"]))
    if not cards:
        return {}
    whole = [model for model, instances in cards if not instances]
    fields: dict[str, Any] = {"gpu": len(whole)}
    if whole:
        fields["gpu_model"] = whole[0] if len(set(whole)) == 1 else "mixed"
    if len(whole) < len(cards):
        counts = Counter(name for _, instances in cards for name in instances)
        fields |= {"levels": {}, "custom": dict(sorted(counts.items()))}
    return fields
