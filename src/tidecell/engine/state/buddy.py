"""The buddy allocator's books: one pool's free physical cells of one node type (rule 1)."""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import TYPE_CHECKING

from tidecell.engine.state.capacity import CellKind
from tidecell.engine.state.eviction_cost import Harm, harm_of_binding
from tidecell.engine.state.node_types import Model

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Commons
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.tenants import Tenant

Entry = tuple[Harm, int, int]  # Then the node's ordinal and the cell's first card.


class Stock:
    """Every card belongs to some commons' cell, so the free cells tile the unbound ones exactly."""

    def __init__(self, model: Model, nodes: list[Node]) -> None:
        self.model = model
        self.nodes = nodes  # All of the pool's, by ordinal.
        self.ordinals: list[int] = []  # Those of this type.
        self.free = [0] * len(model.kinds)  # Largest free cells, by level.
        self.unbound = [0] * len(model.kinds)  # Virtual cells that may yet need one.
        self.stale: dict[Node, None] = {}
        self.owners: list[Commons] = []  # In the order that they are charged for damage.
        self.damaged: dict[Node, None] = {}
        self.last_charged = -1  # The last of the owners that pays for damage.
        self.squeezed: set[Tenant] = set()  # See `outsiders`.
        self._ranked: list[list[Entry]] = [[] for _ in model.kinds]

    def add(self, node: Node) -> None:
        self.free[-1] += 1
        self.ordinals.append(node.ordinal)
        self.stale[node] = None

    def set_taken(self, node: Node, taken: int) -> None:
        free, free_cells = self.free, self.model.free_cells
        for level, _ in free_cells(node.taken):
            free[level] -= 1
        for level, _ in free_cells(taken):
            free[level] += 1
        node.taken = taken
        self.stale[node] = None
        node.pool.stale[node] = None

    def ranked(self) -> list[list[Entry]]:
        """The free cells of each level, least borrowed first."""
        ranked, kinds = self._ranked, self.model.kinds
        for node in self.stale:
            for level, entry in node.entries:
                del ranked[level][bisect_left(ranked[level], entry)]
            node.entries = []
            for level, offset in self.model.free_cells(node.taken):
                entry = (harm_of_binding(node, kinds[level], offset), node.ordinal, offset)
                node.entries.append((level, entry))
                insort(ranked[level], entry)
        self.stale.clear()
        return ranked

    def can_bind(self, node: Node, offset: int, kind: CellKind) -> bool:
        """Whether this very cell is free, and taking it leaves every guarantee possible."""
        if node.taken & kind.mask << offset:
            return False
        for level, start in self.model.free_cells(node.taken):
            if start <= offset < start + self.model.kinds[level].width:
                return self.can_split(level, kind.level)
        return False

    def can_split(self, source: int, level: int) -> bool:
        """Whether a cell of `level` may be cut from a free one of level `source`."""
        kinds, spare = self.model.kinds, 0
        for upper in range(len(kinds) - 1, level, -1):
            spare += self.free[upper] - self.unbound[upper]
            if upper <= source and spare < 1:
                return False
            spare *= kinds[upper].width // kinds[upper - 1].width
        return True

    def is_feasible(self) -> bool:
        kinds, spare = self.model.kinds, 0
        for level in reversed(range(len(kinds))):
            spare += self.free[level] - self.unbound[level]
            if spare < 0:
                return False
            spare *= kinds[level].width // kinds[max(level - 1, 0)].width
        return spare == 0
