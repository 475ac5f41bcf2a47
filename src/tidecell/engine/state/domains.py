"""The cells above the node: each rack, block or zone is a *domain* of its level."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tidecell.specs.levels import Path

if TYPE_CHECKING:
    from tidecell.engine.state.nodes import Node

NODE = "node"


@dataclass(slots=True, eq=False, repr=False)
class Domain:
    """The nodes of one pool in one cell of a level. Two blocks may each have a rack of one name."""

    level: str
    path: Path  # Its name, after those of the domains that it lies in.
    nodes: list[Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path[-1]

    def has(self, node: Node) -> bool:
        return node.domains.get(self.level) is self

    def covers(self, other: Domain) -> bool:
        return other.path[: len(self.path)] == self.path


class Domains:
    """All the domains of one pool."""

    def __init__(self, levels: Iterable[str]) -> None:
        self._by_level: dict[str, dict[Path, Domain]] = {level: {} for level in levels}
        self._nodes: list[Node] = []
        self._singles: list[Domain] = []
        self.levels: tuple[str, ...] = ()  # Those at which some node has a domain, largest first.

    def add(self, node: Node) -> None:
        self._nodes.append(node)
        for depth, (level, known) in enumerate(self._by_level.items(), 1):
            if node.path[depth - 1]:
                if (path := node.path[:depth]) not in known:
                    known[path] = Domain(level, path)
                    self.levels = tuple(name for name, own in self._by_level.items() if own)
                node.domains[level] = known[path]
                known[path].nodes.append(node)

    def at(self, level: str) -> Collection[Domain]:
        """Each node is a domain too, but only a pool whose segments ask for that pays for them."""
        if level != NODE:
            return self._by_level.get(level, {}).values()
        for node in self._nodes[len(self._singles) :]:
            node.domains[NODE] = Domain(NODE, (*node.path, node.name), [node])
            self._singles.append(node.domains[NODE])
        return self._singles

    def knows(self, level: str) -> bool:
        """Whether a node could have that level, though none may have it yet."""
        return level in self._by_level

    def levels_in(self, outer: Domain | None) -> tuple[str, ...]:
        """Those below that of `outer`, smallest first."""
        levels = self.levels[::-1]
        if not outer:
            return levels
        return levels[: levels.index(outer.level)] if outer.level in levels else ()

    def inside(self, outer: Domain | None, level: str) -> Collection[Domain]:
        """The domains of a level in `outer`, or else that itself if the level is no smaller."""
        every = self.at(level)
        if not outer:
            return every
        found = dict.fromkeys(filter(None, (node.domains.get(level) for node in outer.nodes)))
        return [each if outer.covers(each) else outer for each in found]


def distance(one: Node, other: Node) -> int:
    """How many levels, from the smallest, part two nodes."""
    pairs = enumerate(zip(one.path, other.path, strict=True))
    return next((len(one.path) - depth for depth, (a, b) in pairs if a != b), 0)
