"""Which free physical cell a virtual one may take, in buddy order (rule 1)."""

from collections.abc import Iterator
from operator import sub

from tidecell.engine.state.buddy import FreeCell
from tidecell.engine.state.capacity import CellKind, Room, mask_of
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.nodes import Node, Pool

Site = tuple[Node, int]  # A node, and the first card of a cell in it.


def sources(
    pool: Pool, kind: CellKind, domain: Domain | None = None
) -> Iterator[tuple[CellKind, list[FreeCell]]]:
    """The free cells that one of this kind may be cut from: smallest level, least borrowed."""
    stock = pool.stocks[kind.model]
    ranked = stock.ranked(domain)
    for source in kind.model.kinds[kind.level :]:
        if ranked[source.level] and stock.can_split(source.level, kind.level):
            yield source, ranked[source.level]


def sites_in(pool: Pool, entry: FreeCell, source: CellKind, kind: CellKind) -> list[Site]:
    _, _, ordinal, first = entry
    return [(pool.nodes[ordinal], at) for at in range(first, first + source.width, kind.width)]


def left_for_seats(room: Room, node: Node, offset: int, heeds_budgets: bool) -> Room:
    """A cell's room at a site, less what no call-back frees: outsiders' and protected loans'."""
    budgets = heeds_budgets and node.pool.budgeted
    kept = [loan for loan in node.loans if loan.workload.budget] if budgets else ()
    if not (kept or node.outside):
        return room
    most = node.model.whole.capacity
    for amounts in filter(None, (node.outside, *(r.demand.amounts for r in (*node.seats, *kept)))):
        most = tuple(map(sub, most, amounts))
    cards = mask_of({card for loan in kept for card in loan.cards})
    return room.at_most(most).only(~(cards >> offset))


def free_sites(pool: Pool, kind: CellKind, domain: Domain | None = None) -> Iterator[Site]:
    for source, entries in sources(pool, kind, domain):
        for entry in entries:
            yield from sites_in(pool, entry, source, kind)
