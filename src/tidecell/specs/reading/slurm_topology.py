"""Slurm's topology.conf and topology.yaml, as its switches or its blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.files import MAX_EXPANDED
from tidecell.specs.hostlists import expand_hosts
from tidecell.specs.reading.faults import Location
from tidecell.specs.reading.yaml_data import Written, parse_yaml

_CONF = re.compile(r"^[^\S\n]*(SwitchName|BlockName|BlockSizes|RingName)\s*=", re.I | re.M)
_YAML = re.compile(r"^[^\S\n]*-[\s{]*topology\s*:", re.M)
_PAIR = re.compile(r'\s*(\w+)\s*=\s*(?:"([^"]*)"|(?!\w+\s*=)([^\s"]+)|)(?:\s+|$)')
# The key that begins a line, and those that may follow. `scontrol show topology` adds the last.
_KEYS = {
    "SwitchName": ("Nodes", "Switches", "LinkSpeed", "Level"),
    "BlockName": ("Nodes", "BlockIndex", "BlockSize"),
    "BlockSizes": (),
}
_ONLY = "Tidecell reads the switches of topology/tree and the blocks of topology/block"


class Group(NamedTuple):
    """A switch or a block."""

    name: str
    nodes: list[str]
    children: list[str]
    where: str  # Its file and line.


@dataclass(slots=True)
class Network:
    """It has switches or blocks, and never both."""

    switches: dict[str, Group] = field(default_factory=dict)
    blocks: dict[str, Group] = field(default_factory=dict)
    spans: list[int] = field(default_factory=list)  # How many blocks make each larger one.
    notes: list[str] = field(default_factory=list)
    _names: int = 0

    def add(self, kind: str, name: str, nodes: str, children: str, where: str) -> None:
        own, other = (
            (self.switches, self.blocks) if kind == "switch" else (self.blocks, self.switches)
        )
        if not name:
            raise InputError(f"{where}: the {kind} has no name")
        if other:
            raise InputError(f"{where}: there are both switches and blocks; keep one kind")
        if name in own:
            raise InputError(f"{where}: {kind} {quote(name)} is also at {own[name].where}")
        if kind == "switch" and not (nodes or children):
            raise InputError(f"{where}: switch {quote(name)} has neither nodes nor switches")
        own[name] = Group(name, self._listed(nodes, where), self._listed(children, where), where)

    def set_sizes(self, sizes: list[str], where: str) -> None:
        numbers = [int(each) if re.fullmatch(r"0*[1-9][0-9]{0,8}", each) else 0 for each in sizes]
        if not (numbers and all(numbers)):
            raise InputError(f"{where}: block sizes are numbers of nodes, such as 18,72")
        for smaller, larger in pairwise(numbers):
            times, rest = divmod(larger, smaller)
            if rest or times < 2 or times.bit_count() != 1:
                raise InputError(f"{where}: block size {larger} is not {smaller} times 2, 4, 8...")
        self.spans = [each // numbers[0] for each in numbers[1:]]

    def _listed(self, text: str, where: str) -> list[str]:
        try:
            names = expand_hosts(text) if text and text != "(null)" else []
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        self._names += len(names)
        if self._names > MAX_EXPANDED:
            raise InputError(f"{where}: the lists have over {MAX_EXPANDED:,} names in all")
        return names


def is_slurms(text: str) -> bool:
    return bool(_CONF.search(text) or _YAML.search(text))


def network_in(text: str, source: str) -> Network:
    network = _in_yaml(text, source) if _YAML.search(text) else _in_conf(text, source)
    if not any(each.nodes for each in (network.switches | network.blocks).values()):
        raise InputError(f"{source}: it has no switch or block with nodes")
    return network


def _in_conf(text: str, source: str) -> Network:
    network = Network()
    for number, line in _lines_in(text):
        where = f"{source}:{number}"
        said = _settings_in(line, where)
        nodes, children = said.get("Nodes", ""), said.get("Switches", "")
        if "SwitchName" in said:
            network.add("switch", said["SwitchName"], nodes, children, where)
        elif "BlockName" in said:
            network.add("block", said["BlockName"], nodes, "", where)
        else:
            network.set_sizes(said["BlockSizes"].split(","), where)
    return network


def _lines_in(text: str) -> Iterator[tuple[int, str]]:
    """Without comments. One that ends in a backslash goes on in the next."""
    parts, first = list[str](), 1
    for number, written in enumerate([*text.split("\n"), ""], 1):
        line = written.partition("#")[0].rstrip()
        # A list may be broken after a comma, and the rest of it indented.
        parts.append((line.lstrip() if parts and parts[-1][-1:] == "," else line).rstrip("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield first, whole
            parts, first = [], number + 1


def _settings_in(line: str, where: str) -> dict[str, str]:
    """By their keys as Slurm's manual spells them."""
    said: dict[str, str] = {}
    known, position = tuple(_KEYS), 0
    if re.match(r"include\s", line, re.I):
        raise InputError(f"{where}: Include is not followed; put that file's lines in its place")
    while position < len(line):
        if not (pair := _PAIR.match(line, position)):
            rest = quote(line[position:])
            raise InputError(f"{where}: {rest} is not Key=value, and a list has no spaces in it")
        key = next((each for each in known if each.lower() == pair[1].lower()), None)
        if pair[1].lower() == "ringname":
            raise InputError(f"{where}: a ring has no levels; {_ONLY}")
        if not key:
            what = "the line cannot have" if said else "a line cannot begin with"
            raise InputError(f"{where}: {what} {quote(pair[1])}{suggest(pair[1], known)}")
        if key in said:
            raise InputError(f"{where}: {key} is given twice")
        known = known if said else _KEYS[key]
        said[key], position = pair[2] or pair[3] or "", pair.end()
    return said


def _in_yaml(text: str, source: str) -> Network:
    written, network = parse_yaml(text, source)[0], Network()
    listed = dict(_mappings(written, written.data, ()))
    usable = [place for place, each in listed.items() if each.get("tree") or each.get("block")]
    if not usable:
        raise written.fault((), f"it has no tree and no blocks; {_ONLY}")
    place = max(usable, key=lambda p: str(listed[p].get("cluster_default")).lower() == "true")
    topology = listed[place]
    if len(listed) > 1:
        name = quote(topology.get("topology", ""))
        network.notes.append(f"of its {len(listed)} topologies, only {name} was read")
    part, key, kind = (
        ("tree", "switches", "switch") if topology.get("tree") else ("block", "blocks", "block")
    )
    body = topology[part] if isinstance(topology[part], dict) else {}
    known = (kind, "nodes", "children") if kind == "switch" else (kind, "nodes")
    for inner, each in _mappings(written, body.get(key), (*place, part, key)):
        for name, value in each.items():
            if name not in known:
                hint = suggest(name, known)
                raise written.fault((*inner, name), f"unknown key {quote(name)}{hint}")
            if not isinstance(value, str | None):
                raise written.fault((*inner, name), f"{name} is one word, such as node[01-18]")
        texts = [each.get(name) or "" for name in (kind, "nodes", "children")]
        network.add(kind, texts[0], texts[1], texts[2], written.where(inner))
    if sizes := body.get("block_sizes"):
        words = list(map(str, sizes)) if isinstance(sizes, list) else str(sizes).split(",")
        network.set_sizes(words, written.where((*place, part, "block_sizes")))
    return network


def _mappings(
    written: Written, items: object, place: Location
) -> list[tuple[Location, dict[str, Any]]]:
    if not (isinstance(items, list) and all(isinstance(each, dict) for each in items)):
        raise written.fault(place, f"it needs a list of {place[-1] if place else 'topologies'}")
    return [((*place, index), each) for index, each in enumerate(items)]
