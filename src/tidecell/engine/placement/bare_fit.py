"""Whether a workload would fit if nothing else ran: the real search, on rooms that are empty."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from tidecell.engine.placement import spanning
from tidecell.engine.placement.misfits import misfit, segment_misfit
from tidecell.engine.placement.search import Offer, Search, would_fit
from tidecell.engine.placement.span_misfits import has_cells_to_span, span_misfit
from tidecell.engine.state.capacity import CLOSED, CellKind
from tidecell.engine.state.cells import Cell, Commons
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason


def fits_its_cells(workload: Workload, healthy: bool = False) -> bool:
    """Whether it would have seats if nothing ran. `healthy` leaves out closed and barred nodes."""
    if unfit(workload, seats=True, healthy=healthy):
        return False
    if not (healthy and workload.is_constrained):
        return True
    shape, pool, bare = workload.shape, workload.queue.pool, _Bare(workload, True, healthy)
    usable = [n for n in pool.nodes if n.room.blocked != CLOSED and n.matches(shape.selector)]
    for constraint in dict.fromkeys(workload.constraints):
        wanted = tuple(
            w for w in shape.minimum if workload.constraints[w[0].position] is constraint
        )
        nodes = [node for node in usable if node.name not in constraint.barred]
        if constraint.quotas and sum(map(workload.quota_on, nodes)) < len(wanted):
            return False
        if wanted and not Search(shape, bare.offers(nodes)).run(wanted):
            return (
                bool(spanning.parts(workload)) and not spanning.search_bare(workload, nodes).stuck
            )
    return True


def unfit(workload: Workload, seats: bool, healthy: bool = False) -> Reason | None:
    """Why it would not fit its empty cells, or with `seats` False the empty pool."""
    shape, queue = workload.shape, workload.queue
    nodes = queue.pool.matching(shape.selector) if shape.choosy else None
    if nodes and healthy:
        nodes = [node for node in nodes if node.room.blocked != CLOSED]
    if shape.selector and not nodes:
        labels = ", ".join(f"{key}={value}" for key, value in shape.selector)
        return Reason("no_such_labels", f"no node in pool {queue.pool.name} has {labels}")
    scopes = [nodes]
    if nodes and shape.domain:
        scopes = [*sorted(_by_domain(nodes, shape.domain), key=len, reverse=True)] or [[]]
    if seats and not queue.chain:
        message = f"no cells in pool {queue.pool.name} are open to {queue.tenant}"
        return Reason("never_fits", message, {"largest": 0})
    where = f"the cells open to {queue.tenant}" if seats else f"pool {queue.pool.name}"
    bare, tried, split = _Bare(workload, seats, healthy), [], None
    for scope in scopes:
        tried.append(bare.offers(scope))
        if would_fit(shape, tried[-1]):
            if not (reason := bare.segment_misfit(scope or [], where)):
                return None
            split = split or reason
    if seats and has_cells_to_span(workload):
        stuck = min((spanning.search_bare(workload, scope).stuck for scope in scopes), key=len)
        spans = spanning.parts(workload) is not None
        if spans and not stuck:
            return _Bare(workload, False, healthy).segment_misfit(nodes or [], where)
        if stuck and (spans or nodes is None):
            return span_misfit(workload, stuck, where, bare=True)
    largest = max(tried, key=lambda offers: sum(o.room.gpu * len(o.members) for o in offers))
    return split or misfit(shape, largest, where, "cell" if seats else "node", bare=True)


class _Bare:
    """Empty rooms. A cell counts as at home, unless only `healthy` hardware is asked about."""

    def __init__(self, workload: Workload, seats: bool, healthy: bool) -> None:
        self._workload, self._seats, self._healthy = workload, seats, healthy

    def offers(self, nodes: list[Node] | None) -> list[Offer]:
        """With `nodes`, only those nodes, or the cells that are on them or could be bound there."""
        return list(self._cells(nodes) if self._seats else self._nodes(nodes))

    def segment_misfit(self, nodes: list[Node], where: str) -> Reason | None:
        workload, level = self._workload, self._workload.shape.segment_within
        if not workload.shape.segment:
            return None
        workload.queue.pool.domains.at(level)
        offers = [self.offers(there) for there in _by_domain(nodes, level)]

        def places(role: Role) -> list[int]:
            return [sum(self._places(offer, role) for offer in there) for there in offers]

        return segment_misfit(workload.shape, level, places, where, bare=True)

    def _places(self, offer: Offer, role: Role) -> int:
        demand = offer.room.kind.model.demand(role.request)
        each = offer.room.count(demand) if demand else 0
        is_alone = self._workload.shape.strategy == "strict_spread"
        return len(offer.members) * (min(each, 1) if is_alone else each)

    def _nodes(self, nodes: list[Node] | None) -> Iterator[Offer]:
        pool = self._workload.queue.pool
        for model, stock in pool.stocks.items():
            members = (
                stock.ordinals if nodes is None else [n.ordinal for n in nodes if n.model is model]
            )
            if members:
                yield Offer(model.whole.empty, members, pool.indexes()[0], 0)

    def _cells(self, nodes: list[Node] | None) -> Iterator[Offer]:
        fixed = {node: self._fixed_on(node) for node in nodes or ()}
        spreads = self._workload.shape.strategy == "strict_spread"
        for commons in self._workload.queue.chain:
            for kind, members in commons.kinds.items():
                if nodes is not None:
                    hosts = sum(not cell and n.model is kind.model for n, cell in fixed.items())
                    per_node = 1 if spreads else kind.model.whole.width // kind.width
                    own = (c for c in fixed.values() if c and c.commons is commons)
                    members = [cell.ordinal for cell in own if cell.kind is kind]
                    members += self._floating[commons, kind][: hosts * per_node]
                if members:
                    yield Offer(kind.empty, members, commons.index, 0, is_bare=True)

    @cached_property
    def _floating(self) -> dict[tuple[Commons, CellKind], list[int]]:
        return {
            (commons, kind): [ordinal for ordinal in members if not commons.cells[ordinal].fixed]
            for commons in self._workload.queue.chain
            for kind, members in commons.kinds.items()
        }

    def _fixed_on(self, node: Node) -> Cell | None:
        if self._healthy:
            return next((cell for cell in node.cells if cell.fixed), None)
        return node.fixed_cell


def _by_domain(nodes: Iterable[Node], level: str) -> list[list[Node]]:
    found: dict[object, list[Node]] = {}
    for node in nodes:
        if domain := node.domains.get(level):
            found.setdefault(domain, []).append(node)
    return list(found.values())
