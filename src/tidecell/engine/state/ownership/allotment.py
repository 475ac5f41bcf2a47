"""Choosing the nodes of guarantees above the node: whole domains, and parts of one (rule 1).

Domains differ in size, so these cells are bound when the guarantee is applied. A tenant keeps the
nodes that it had. New guarantees go largest level first, each to the healthiest and then the
tightest place, so that whole domains are left for those that come later. If that leaves one
unmet, some other orders and places are tried before it is refused.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice

from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.domains import NODE, Domain
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.tenants import Tenant
from tidecell.specs.levels import Path

Given = dict[str, dict[str, set[Node]]]  # By the names of the tenant and of its wish.
_Piece = list[Node]  # One of the cells that a wish asks for.

_EFFORT = 200_000  # Wishes times nodes, over all further tries, so that a refusal is prompt.
_PLACES_TRIED = 3  # For each wish.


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
                    best, *_ = self._choices(wish, free, kept[wish], spoken_for - kept[wish], True)
                    if not kept[wish].isdisjoint(_nodes_of(best)):
                        free.difference_update(_nodes_of(best))
                        self._give(wish, best)
        if not (left := [wish for wish in wishes if wish.count]):
            return None
        tries = max(1, _EFFORT // (len(left) * len(free) + 1))
        plans = (self._plan(order, free, loose, ranks) for order, ranks in _variations(left))
        plan = next(filter(_is_complete, islice(plans, 1 + tries)), None)
        # A refusal tells of the first try.
        for wish, pieces in (plan or self._plan(left, free, loose, {})).items():
            self._give(wish, pieces)
        return next((wish for wish in wishes if wish.count), None)

    def _plan(
        self,
        wishes: list[Wish],
        free: set[Node],
        had: dict[Wish, set[Node]],
        ranks: dict[Wish, int],
    ) -> dict[Wish, list[_Piece]]:
        """Each in turn takes its best place, or the one that `ranks` says. It stops at a miss."""
        plan, free = {}, set(free)
        for wish in wishes:
            choices = self._choices(wish, free, had[wish], set(), False)
            plan[wish] = choices[min(ranks.get(wish, 0), len(choices) - 1)]
            if len(plan[wish]) < wish.count:
                break
            free.difference_update(_nodes_of(plan[wish]))
        return plan

    def _choices(
        self, wish: Wish, free: set[Node], had: set[Node], others: set[Node], keeping: bool
    ) -> list[list[_Piece]]:
        """Best first, and only the best of the domains that have equally many pieces left."""
        levels = wish.pool.domains.levels

        @cache
        def left_in(domain: Domain | None) -> int:
            return len(free.intersection(domain.nodes)) if domain else 0

        def order(nodes: list[Node]) -> tuple[object, ...]:
            around = [left_in(nodes[0].domains.get(level)) for level in reversed(levels)]
            faults = sum(node.name in self._faulty for node in nodes)
            return -len(had.intersection(nodes)), faults, len(nodes), around, nodes[0].path

        found, wish.most = [], 0
        for outer in wish.pool.domains.at(wish.within) if wish.within else (None,):
            pieces = [p for p in self._pieces(wish, outer) if free.issuperset(p)]
            pieces = sorted((each for each in pieces if others.isdisjoint(each)), key=order)
            if keeping and not wish.within:
                pieces = [each for each in pieces if not had.isdisjoint(each)]
            wish.most = max(wish.most, len(pieces))
            if pieces and (len(pieces) >= wish.count or not wish.within):
                found.append((len(pieces), pieces[: wish.count]))
        choices: dict[int, list[_Piece]] = {}
        for left, pieces in sorted(found, key=lambda each: order(_nodes_of(each[1]))):
            choices.setdefault(left, pieces)
        return list(choices.values()) or [[]]

    def _give(self, wish: Wish, pieces: list[_Piece]) -> None:
        wish.count -= len(pieces)
        for piece in pieces:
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


def _strictest_first(wish: Wish) -> tuple[int, int, int]:
    """Nodes anywhere in a block can make do with what those of one rack leave."""
    outer, cell, count = _largest_first(wish)
    return cell, -outer, count


def _variations(wishes: list[Wish]) -> Iterator[tuple[list[Wish], dict[Wish, int]]]:
    """Both orders, and then each with one wish in a place that is not its best."""
    orders = dict.fromkeys([tuple(wishes), tuple(sorted(wishes, key=_strictest_first))])
    yield from ((list(order), {}) for order in orders)
    for rank in range(1, _PLACES_TRIED):
        yield from ((list(order), {w: rank}) for w in wishes if w.within for order in orders)


def _is_complete(plan: dict[Wish, list[_Piece]]) -> bool:
    return all(len(pieces) == wish.count for wish, pieces in plan.items())


def _nodes_of(pieces: list[_Piece]) -> list[Node]:
    return [node for piece in pieces for node in piece]
