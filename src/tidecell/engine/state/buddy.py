"""The buddy allocator over one pool's physical cells of one node type (rule 1).

A tenant's cells are virtual until they have a seat. One is then bound to a free physical cell of
its level, and a larger one is split only if there is none. A split is allowed only while every
level still has enough free cells, counting those that could be cut from above, for the virtual
cells that are not yet bound. So a guarantee can always be bound. A cell that is released merges
with its free neighbours.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import TYPE_CHECKING, NamedTuple

from tidecell.engine.state.capacity import CellKind
from tidecell.engine.state.eviction_cost import Harm, harm_of_binding
from tidecell.engine.state.node_types import Model

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Commons
    from tidecell.engine.state.domains import Domain
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.tenants import Tenant

_VIEWS_KEPT = 2  # A claim binds its cells in one domain, and prefers one inside that.


class FreeCell(NamedTuple):
    """A physical cell that no virtual cell is bound to. They sort by harm, and then by risk."""

    harm: Harm  # Of calling back the loans on it.
    risk: float  # Of its node, as is the next.
    ordinal: int
    offset: int  # Its first card.


class Counts:
    """How many cells of one node type are free, and how many are still to be bound.

    A node is known here only by `taken`, the mask of the cards in its bound cells.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.free = [0] * len(model.kinds)  # Largest free cells, by level.
        self.unbound = [0] * len(model.kinds)  # Virtual cells that may yet need one.

    def copy(self) -> Counts:
        counts = Counts(self.model)
        counts.free, counts.unbound = self.free.copy(), self.unbound.copy()
        return counts

    def count_binding(self, taken: int, offset: int, kind: CellKind) -> None:
        self._recount(taken, taken | kind.mask << offset)
        self.unbound[kind.level] -= 1

    def count_unbinding(self, taken: int, offset: int, kind: CellKind) -> None:
        self._recount(taken, taken & ~(kind.mask << offset))
        self.unbound[kind.level] += 1

    def source_of(self, taken: int, card: int) -> int:
        """The level of the largest free cell around a card that is not taken."""
        kinds, cells = self.model.kinds, self.model.free_cells(taken)
        return next(level for level, first in cells if first <= card < first + kinds[level].width)

    def can_take(self, taken: int, offset: int, kind: CellKind) -> bool:
        """Whether this very cell is free, and taking it leaves every guarantee possible."""
        if taken & kind.mask << offset:
            return False
        return self.can_split(self.source_of(taken, offset), kind.level)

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

    def _recount(self, before: int, after: int) -> None:
        free, free_cells = self.free, self.model.free_cells
        for level, _ in free_cells(before):
            free[level] -= 1
        for level, _ in free_cells(after):
            free[level] += 1


class Stock(Counts):
    """The free physical cells of one node type in one pool.

    Every card belongs to some commons' cell, so the free cells tile the unbound ones exactly.
    """

    def __init__(self, model: Model, nodes: list[Node]) -> None:
        super().__init__(model)
        self.nodes = nodes  # All of the pool's, by ordinal.
        self.ordinals: list[int] = []  # Those of this type.
        self.stale: dict[Node, None] = {}
        self.owners: list[Commons] = []  # In the order that they are charged for damage.
        self.damaged: dict[Node, None] = {}
        self.replaceable: set[Node] = set()  # The homes of cells in guarantees above the node.
        self.replaced: dict[Node, Node] = {}  # Each of those that is faulty, with its replacement.
        self.awaits_swap = False  # Whether seats keep such a cell from moving.
        self.last_charged = -1  # The last of the owners that pays for damage.
        # Owners whose CPU or memory other schedulers have taken.
        self.squeezed: set[Tenant] = set()
        self._ranked: list[list[FreeCell]] = [[] for _ in model.kinds]
        self._views: dict[Domain, list[list[FreeCell]]] = {}  # The same, for the latest domains.

    def add(self, node: Node) -> None:
        self.free[-1] += 1
        self.ordinals.append(node.ordinal)
        self.stale[node] = None

    def set_taken(self, node: Node, taken: int) -> None:
        self._recount(node.taken, taken)
        node.taken = taken
        self.stale[node] = None
        node.pool.stale[node] = None

    def ranked(self, domain: Domain | None = None) -> list[list[FreeCell]]:
        """The free cells of each level, least borrowed first."""
        kinds, views = self.model.kinds, self._views
        for node in self.stale:
            old, node.entries = node.entries, []
            for level, offset in self.model.free_cells(node.taken):
                harm = harm_of_binding(node, kinds[level], offset)
                node.entries.append((level, FreeCell(harm, node.risk, node.ordinal, offset)))
            _refile(self._ranked, old, node.entries)
            for each in views:
                if each.has(node):
                    _refile(views[each], old, node.entries)
        self.stale.clear()
        return self._view(domain) if domain else self._ranked

    def _view(self, domain: Domain) -> list[list[FreeCell]]:
        if not (view := self._views.pop(domain, None)):
            there = [each for node in domain.nodes if node.stock is self for each in node.entries]
            view = [sorted(e for at, e in there if at == kind.level) for kind in self.model.kinds]
        if len(self._views) == _VIEWS_KEPT:
            del self._views[next(iter(self._views))]
        self._views[domain] = view
        return view

    def can_bind(self, node: Node, offset: int, kind: CellKind) -> bool:
        return self.can_take(node.taken, offset, kind)

    def when_bare(self) -> Counts:
        """The counts if no cell had a seat."""
        bare = Counts(self.model)
        for commons in self.owners:
            for kind in self.model.kinds:
                bare.unbound[kind.level] += len(commons.kinds.get(kind, ()))
        cards = sum(kind.width * bare.unbound[kind.level] for kind in self.model.kinds)
        bare.free[-1] = cards // self.model.whole.width
        return bare


def _refile(
    ranked: list[list[FreeCell]], old: list[tuple[int, FreeCell]], new: list[tuple[int, FreeCell]]
) -> None:
    for level, entry in old:
        del ranked[level][bisect_left(ranked[level], entry)]
    for level, entry in new:
        insort(ranked[level], entry)
