"""The physical layer: nodes, and the pools that they form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from typing import TYPE_CHECKING

from tidecell import specs
from tidecell.engine.state.buddy import FreeCell, Stock
from tidecell.engine.state.capacity import CLOSED, Room, mask_of
from tidecell.engine.state.domains import Domain, Domains
from tidecell.engine.state.index import Index, Occupants, Openings
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.requests import Request, Selector, Shape
from tidecell.engine.state.scoring import Mix
from tidecell.messages.records import NodeCondition
from tidecell.specs.hardware import CO_LOCATE_LABEL
from tidecell.specs.hostlists import NOT_NODES, ONLY_NODES, expand_hosts
from tidecell.specs.levels import Levels, Path, path_of

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Cell, Commons
    from tidecell.engine.state.limits import Cap
    from tidecell.engine.state.queues import Hardware, Holder, Queue
    from tidecell.engine.state.workloads import Replica, Workload


_MAX_USAGES = 10_000
_MAX_SELECTORS = 256


@lru_cache(_MAX_SELECTORS)
def _names_in(host_list: str) -> frozenset[str]:
    return frozenset(expand_hosts(host_list))


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One machine. `room` is what is free once the `leaving` replicas have exited."""

    name: str
    ordinal: int
    pool: Pool
    stock: Stock
    path: Path
    labels: dict[str, str]
    model: Model = field(init=False)
    room: Room = field(init=False)
    condition: NodeCondition = field(default_factory=NodeCondition)
    risk: float = -inf  # Of failing, as its history's `risk_at`.
    domains: dict[str, Domain] = field(default_factory=dict)  # By level.
    fixed_cell: Cell | None = None  # The one whose home this is, even while that is elsewhere.
    has_harvested: bool = False
    outside: tuple[int, ...] = ()  # Other schedulers' use, which is out of its room.
    overdrawn: bool = False
    seats: dict[Replica, None] = field(default_factory=dict)
    loans: dict[Replica, None] = field(default_factory=dict)
    leaving: dict[Replica, None] = field(default_factory=dict)
    quarantined: dict[Replica, None] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)  # The virtual cells that are bound here.
    taken: int = 0  # The cards of those cells, as a mask.
    # Its free cells, as the stock lists them.
    entries: list[tuple[int, FreeCell]] = field(default_factory=list)
    filed: tuple[Index, Room] | None = None  # Where the pool lists it.

    def __post_init__(self) -> None:
        self.model = self.stock.model
        self.room = self.model.whole.empty

    @property
    def hardware(self) -> Hardware:
        return self.pool, self.model

    def set_room(self, room: Room) -> None:
        self.room = room
        self.pool.stale[self] = None

    def replicas(self) -> Iterator[Replica]:
        yield from self.seats
        yield from self.loans

    def unusable(self) -> int:
        """The cards that nothing new may use, or CLOSED."""
        return CLOSED if self.condition.is_closed or self.overdrawn else self.unusable_cards()

    def unusable_cards(self) -> int:
        gpus = (*self.condition.broken_gpus, *self.condition.outside_gpus)
        cards = {self.model.card_of[gpu] for gpu in gpus}
        return mask_of(cards.union(*(replica.cards for replica in self.quarantined)))

    def matches(self, selector: Selector) -> bool:
        for key, value in selector:
            if key in (ONLY_NODES, NOT_NODES):
                if (self.name in _names_in(value)) != (key == ONLY_NODES):
                    return False
            elif self.labels.get(key) != value:
                return False
        return True

    def is_crowded_for(self, workload: Workload) -> bool:
        """Whether another heavy user of the same network or disk is here."""
        others = (replica.workload for replica in self.replicas()) if workload.heavy else ()
        return any(w.heavy & workload.heavy and w.public_id != workload.public_id for w in others)

    @property
    def allows_colocation(self) -> bool:
        return self.labels.get(CO_LOCATE_LABEL, "").lower() == "true"

    def clashes(self, workload: Workload, replicas: dict[Replica, None]) -> list[Replica]:
        """Those of the replicas that rule 9 keeps from sharing this node with the workload."""
        if self.model.time_sliced and self._gives_time_slices(workload):
            return [each for each in replicas if self._keeps_apart(workload, each.workload)]
        if self.allows_colocation:
            return []
        return [replica for replica in replicas if replica.workload.online != workload.online]

    def _keeps_apart(self, workload: Workload, other: Workload) -> bool:
        """The platform picks a time-slice's card, so any two on a node may share one."""
        if self._gives_time_slices(other):
            return (other.priority, other.online) != (workload.priority, workload.online)
        return other.online != workload.online and not self.allows_colocation

    def _gives_time_slices(self, workload: Workload) -> bool:
        return any(self.model.gives_time_slices(role.request) for role in workload.shape.roles)


class Pool:
    """A set of nodes that no workload leaves, with the indexes by which loans are placed."""

    def __init__(self, spec: specs.Pool, settings: specs.Settings, levels: Levels) -> None:
        self.name = spec.name
        self.spec = spec
        self.nodes: list[Node] = []
        self.stocks: dict[Model, Stock] = {}
        self.max_loan_grace = settings.max_loan_grace
        self.promote_after = settings.promote_after
        self.assume_resumable = settings.assume_resumable
        self._levels = levels
        self.domains = Domains(levels)
        self.mix = Mix()
        self.loans = Occupants()
        self.ceiling: Cap | None = None
        # Unfinished online workloads, and time-sliced types. With none, rule 9 costs nothing.
        self.online = 0
        self.queues: dict[Queue, None] = {}  # The queues that have work waiting or growing.
        self.openings = Openings()  # They are noted only while there are such queues.
        self.loan_holders: dict[Workload, Holder] = {}
        self.held: dict[Cell | Node, Holder] = {}  # Each has at most one.
        self.needed: dict[Node, Holder] = {}  # An owner waits for others to unbind these.
        self.ends: list[tuple[float, int, Workload]] = []  # Time limits, soonest first.
        self.has_small_cells = False  # With none, no replica spans cells.
        self.spans: dict[tuple[Commons, Shape], Shape | None] = {}  # A cache for `spanning.parts`.
        self._usages: dict[Request, Counter[str]] = {}
        self._matching: dict[Selector, list[Node]] = {}
        self.waiting_on_hardware: dict[Commons, None] = {}  # To retry when any node frees.
        # To retry when a share changes: in their own family, or anywhere if True, for loans.
        self.waiting_on_fair_share: dict[Queue, bool] = {}
        self.shared: set[Node] = set()  # The nodes that other schedulers use too.
        self.has_risks = False  # With none, a node's record costs placement nothing.
        self.on_probation: set[Node] = set()
        self.budgeted: set[Workload] = set()  # Those that a disruption budget protects.
        self.stale: dict[Node, None] = {}  # The nodes whose entries in the indexes are out of date.
        # An owner binds idle nodes first, but fills the cells that it has bound before that.
        self._unbound = Index(self.nodes, self.mix)
        self._bound = Index(self.nodes, self.mix)

    def add_node(self, name: str, spec: specs.Node, model: Model) -> Node:
        stock = self.stocks.get(model)
        if stock is None:
            stock = self.stocks[model] = Stock(model, self.nodes)
            self.online += bool(model.time_sliced)
        node = Node(name, len(self.nodes), self, stock, path_of(spec, self._levels), spec.labels)
        self.nodes.append(node)
        self.stale[node] = None
        stock.add(node)
        self.spans.clear()
        self._matching.clear()
        self.mix.supply[model.whole] += 1
        self.domains.add(node)
        return node

    def matching(self, selector: Selector) -> list[Node]:
        """The answer is shared, so must not be changed."""
        if (found := self._matching.get(selector)) is None:
            if len(self._matching) > _MAX_SELECTORS:
                self._matching.clear()
            found = self._matching[selector] = [n for n in self.nodes if n.matches(selector)]
        return found

    def least_usage(self, request: Request) -> Counter[str]:
        """It is empty if no node type suits. The answer is shared, so must not be changed."""
        if (least := self._usages.get(request)) is None:
            if len(self._usages) > _MAX_USAGES:
                self._usages.clear()
            usages = [model.usage(d) for model in self.stocks if (d := model.demand(request))]
            least = self._usages[request] = Counter()
            for name in usages[0] if usages else ():
                least[name] = min([usage.get(name, 0) for usage in usages])
        return least

    def indexes(self) -> tuple[Index, ...]:
        """Where to look for a loan, least likely to be called back first."""
        for node in self.stale:
            if node.filed:
                node.filed[0].remove(node.filed[1], node.ordinal)
            index = self._bound if node.taken else self._unbound
            index.add(node.room, node.ordinal)
            node.filed = (index, node.room)
        self.stale.clear()
        return self._unbound, self._bound
