"""Choosing the nodes of guarantees above the node: whole domains, and parts of one (rule 1).

Domains differ in size, so these cells are bound when the guarantee is applied. A tenant keeps the
nodes that it had. New guarantees go largest level first, each to the healthiest and then the
tightest place, so that whole domains are left for those that come later.
"""

from collections import Counter
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from functools import cache

from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.domains import NODE, Domain
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.tenants import Tenant
from tidecell.specs.levels import Path

Given = dict[str, dict[str, set[Node]]]  # By the names of the tenant and of its wish.
_Piece = list[Node]  # One of the cells that a wish asks for.


@dataclass(slots=True, eq=False)
class Wish:
    """So many cells of a level, all in one domain of `within` if that is set."""

    tenant: Tenant
    pool: Pool
    stock: Stock
    cell: str
    count: int  # Those that it has yet to be given.
    within: str | None
    name: str = ""  # It tells the wish from its tenant's others, and outlasts a change of count.
    most: int = 0  # If it is not met: the most that one domain had left.


class Allotment:
    """Hands out domains, one owner's heirs at a time."""

    def __init__(
        self, had: Given, faulty: Container[str], pinned_by: Mapping[Node, Tenant]
    ) -> None:
        self.nodes: dict[Tenant, list[Node]] = {}
        self.given: Given = {}
        self.whole: set[tuple[str, str, Path]] = set()  # By pool, type and domain.
        self._had, self._faulty, self._pinned_by = had, faulty, pinned_by

    def hand_out(self, wishes: list[Wish], available: Collection[Node]) -> Wish | None:
        """Returns the first wish that cannot be met.

        Each gets the nodes that it had, then those that its tenant had for others, and then any.
        """
        free, seen = set(available), Counter[tuple[Tenant, str]]()
        for wish in wishes:
            kind = f"{wish.pool.name} {wish.stock.model.name} {wish.cell} {wish.within or '-'}"
            seen[wish.tenant, kind] += 1
            wish.name = f"{kind} {seen[wish.tenant, kind]}"
        wishes = sorted(wishes, key=_largest_first)
        had = {wish: self._had.get(wish.tenant.name, {}) for wish in wishes}
        exact = {wish: had[wish].get(wish.name, set()) for wish in wishes}
        loose = {wish: set[Node]().union(*had[wish].values()) for wish in wishes}
        for kept in (exact, loose):
            spoken_for = set[Node]().union(*kept.values())
            for wish in wishes:
                if wish.count and kept[wish]:
                    self._meet(wish, free, kept[wish], others=spoken_for - kept[wish], keeping=True)
        for wish in wishes:
            if wish.count:
                self._meet(wish, free, loose[wish], others=set(), keeping=False)
        return next((wish for wish in wishes if wish.count), None)

    def _meet(
        self, wish: Wish, free: set[Node], had: set[Node], others: set[Node], keeping: bool
    ) -> None:
        levels = wish.pool.domains.levels

        @cache
        def left_in(domain: Domain | None) -> int:
            return len(free.intersection(domain.nodes)) if domain else 0

        def order(nodes: list[Node]) -> tuple[object, ...]:
            around = [left_in(nodes[0].domains.get(level)) for level in reversed(levels)]
            faults = sum(node.name in self._faulty for node in nodes)
            return -len(had.intersection(nodes)), faults, len(nodes), around, nodes[0].path

        choices = []
        for outer in wish.pool.domains.at(wish.within) if wish.within else (None,):
            pieces = [p for p in self._pieces(wish, outer) if free.issuperset(p)]
            pieces = sorted((each for each in pieces if others.isdisjoint(each)), key=order)
            if keeping and not wish.within:
                pieces = [each for each in pieces if not had.isdisjoint(each)]
            wish.most = max(wish.most, len(pieces))
            if pieces and (len(pieces) >= wish.count or not wish.within):
                choices.append(pieces[: wish.count])
        best = min(choices, key=lambda pieces: order(_nodes_of(pieces)), default=[])
        if keeping and had.isdisjoint(_nodes_of(best)):
            return
        wish.count -= len(best)
        for piece in best:
            free.difference_update(piece)
            self.nodes.setdefault(wish.tenant, []).extend(piece)
            self.given.setdefault(wish.tenant.name, {}).setdefault(wish.name, set()).update(piece)
            if wish.cell != NODE:
                path = piece[0].domains[wish.cell].path
                self.whole.add((wish.pool.name, wish.stock.model.name, path))

    def _pieces(self, wish: Wish, outer: Domain | None) -> list[_Piece]:
        """Of a domain with several types of node, a tenant owns those of the type that it asks."""
        tenant, pinned_by = wish.tenant, self._pinned_by
        if outer and wish.cell == NODE:
            groups = [[node] for node in outer.nodes if pinned_by.get(node) is not tenant]
        else:
            groups = [domain.nodes for domain in wish.pool.domains.inside(outer, wish.cell)]
        pieces = ([node for node in group if node.stock is wish.stock] for group in groups)
        return [
            piece
            for piece in pieces
            if piece and all(tenant in pinned_by.get(node, tenant).lineage for node in piece)
        ]


def _largest_first(wish: Wish) -> tuple[int, int, int]:
    levels = (*wish.pool.domains.levels, NODE)
    return levels.index(wish.within or wish.cell), levels.index(wish.cell), -wish.count


def _nodes_of(pieces: list[_Piece]) -> list[Node]:
    return [node for piece in pieces for node in piece]
