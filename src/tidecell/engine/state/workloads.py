"""A workload and its replicas while the engine holds them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import countOf, itemgetter
from typing import TYPE_CHECKING

from tidecell.engine.state.capacity import ANYWHERE, Cards, Demand
from tidecell.engine.state.requests import P0, P1, P2, PRIORITIES, Role, Shape
from tidecell.messages.guests import PriorityClass
from tidecell.messages.mentions import OTHERS_WORK, mention
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.jobs import MAX_REPLICAS

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Cell, Hold
    from tidecell.engine.state.limits import Cap
    from tidecell.engine.state.node_constraints import NodeConstraint
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.queues import Line, Queue
    from tidecell.engine.state.services import Fleet

MAX_BOUNCES = 50

Wanted = tuple[tuple[Role, int], ...]  # Replicas to place, by role and index.
ClassOrder = tuple[int, int]  # Of a guest's priority class. The lower comes first.
Band = tuple[int, int, bool]  # A place in the queue that neither fair share nor age can change.


@dataclass(slots=True, eq=False, repr=False)
class Replica:
    """One process of a workload, on one node. `cell` is its seat, and None while it is on loan."""

    workload: Workload
    role: Role
    index: int
    node: Node
    demand: Demand
    cards: Cards
    cell: Cell | None = None
    phase: Phase = Phase.PLACED
    attempt: str = ""  # The name of its launch, by which the back end knows it.
    address: str | None = None
    launched_at: float | None = None
    kill_at: float | None = None
    grace: float = 0.0  # The time that it was given when it was told to stop.
    outcome: Outcome | None = None  # Why it was told to stop.
    unused: tuple[int, int] = (0, 0)  # The CPU and memory that a service's replica can lend.

    @property
    def position(self) -> tuple[int, int, int]:
        return self.workload.id, self.role.position, self.index

    @property
    def key(self) -> str:
        """What it and its replacements go by in `Setbacks`."""
        return key_of(self.role.name, self.index)

    @property
    def is_replacement(self) -> bool:
        """Whether it has yet to launch, in place of one that failed or was lost."""
        setbacks = self.workload.record.setbacks
        return bool(setbacks and self.launched_at is None and self.key in setbacks.replacing)

    @property
    def is_newcomer(self) -> bool:
        """Whether it has joined a gang that runs, and has yet to run itself."""
        since = self.workload.newcomers_from
        return since is not None and (self.launched_at is None or self.launched_at >= since)

    @property
    def spaces(self) -> tuple[Cell | Node, ...]:
        """The cells of its seat, or else the node of its loan."""
        return self.cell.members if self.cell else (self.node,)

    def gpus(self) -> tuple[int, ...]:
        return self.node.model.gpus_at(self.cards)

    def usage(self) -> dict[str, int]:
        return self.node.model.usage(self.demand)


@dataclass(slots=True, eq=False, repr=False)
class Workload:
    """A job, or one replica of a service: the unit that is queued, placed and evicted.

    `record` and the replicas are stored. The rest is worked out again after a restart.
    """

    record: WorkloadRecord
    shape: Shape
    queue: Queue
    fleet: Fleet | None = None  # Set if it is one replica of a service.

    id: int = field(init=False)
    public_id: int = field(init=False)  # The id that users know it by.
    name: tuple[str, str] = field(init=False)  # Its tenant's, and its own.
    rank: int = field(init=False)  # Among its service's replicas, oldest first.
    online: bool = field(init=False)
    priority: int = field(init=False)
    priority_class: PriorityClass | None = None  # A service's pods go by its tier.
    class_order: ClassOrder | None = None
    group: tuple[int, bool, Queue, ClassOrder | None] = field(init=False)
    caps: tuple[Cap, ...] = field(init=False)
    takes_loans: bool = field(init=False)

    replicas: dict[Replica, None] = field(default_factory=dict)
    leaving: dict[Replica, None] = field(default_factory=dict)
    placed: list[int] = field(init=False)  # Replicas of each role.
    seated: list[int] = field(init=False)
    unstarted: int = 0  # Replicas that are launched, and not yet known to run.
    newcomers_from: float | None = None  # Set while it has any. No older launch is one.
    age: float = field(init=False)  # The queue takes it to have waited since then.
    line: Line | None = None
    heavy: int = 0  # Whether it uses the network or the disk heavily, as a mask.
    holds: dict[Hold, None] = field(default_factory=dict)
    ends_at: float | None = None
    # News of an exit comes late when the server was down, so these are the real times.
    exited_at: float | None = None  # Of the exit that is being handled just now.
    last_exit: float = 0.0
    halted_at: float = 0.0  # Up to when its last run is counted in its run time.
    bounced_at: float = 0.0  # The last instant in which it lost its place.
    bounces: int = 0  # How often it did then.
    constraints: tuple[NodeConstraint, ...] = ()  # One for each role, or none.
    budget: str = ""  # The disruption budget that forbids evicting it.
    do_not_disrupt: bool = False
    held_by: str | None = None  # The budget that it was last reported to wait for.

    def __post_init__(self) -> None:
        record, queue, fleet = self.record, self.queue, self.fleet
        job, pool, online = record.job, queue.pool, record.online
        self.id, self.online, self.age = record.id, online, record.submitted_at
        self.public_id = fleet.record.id if fleet else record.id
        self.name = job.tenant, job.name
        self.rank = len(fleet.members) if fleet else 0
        self.priority = priority = PRIORITIES[job.priority]
        if record.guest and not fleet:
            own = record.priority_class or PriorityClass(job.priority, is_plain=True)
            self.priority_class, self.class_order = own, (PRIORITIES[own.priority], -own.rank)
        self.group = (priority, online, queue, self.class_order)
        self.caps = (*queue.caps, pool.ceiling) if pool.ceiling and not online else queue.caps
        self.takes_loans = record.lent_job.takes_loans(pool.max_loan_grace)
        self.placed = [0] * len(self.shape.roles)
        self.seated = self.placed.copy()

    def __str__(self) -> str:
        job = self.record.job
        return f"{job.name} ({job.tenant}, {job.priority})"

    def __format__(self, _: str) -> str:
        return self.mention(str(self), f"{OTHERS_WORK} ({self.record.job.priority})")

    def mention(self, name: str, otherwise: str = OTHERS_WORK) -> str:
        """A name that is only for those who may see this workload."""
        guest = self.record.guest
        namespace = next(iter(guest.values()))[0].namespace if guest else ""
        return mention(name, self.record.job.tenant, otherwise, namespace)

    @property
    def images_since(self) -> float:
        """The time as of which the names of its images are looked up."""
        member = self.record.member
        if self.fleet and member:
            return self.fleet.record.revision(member.revision).created_at
        return self.record.submitted_at

    @property
    def is_booked(self) -> bool:
        return self.fleet is not None and self.rank < self.fleet.booked

    @property
    def is_spare(self) -> bool:
        """Whether it is beyond a service's minimum, so that stopping it only shrinks that."""
        return self.fleet is not None and self.rank >= self.fleet.service.replicas.low

    @property
    def has_sessions(self) -> bool:
        member = self.record.member
        return member is not None and bool(member.sessions)

    @property
    def is_firm(self) -> bool:
        """Whether its minimum's seats are safe from preemption: it is P0, P1 or booked."""
        if not self.fleet:
            return self.priority <= P1
        return self.priority == P0 or (self.priority == P1 and not self.is_spare) or self.is_booked

    @property
    def is_resumable(self) -> bool:
        """Whether it may be stopped for fairness, or moved to defragment (rule 6)."""
        return self.record.is_resumable(self.queue.pool.assume_resumable)

    @property
    def survives_shrinking(self) -> bool:
        """torchrun restarts every worker at a resize, which loses as much as a stop does."""
        return self.is_resumable or not self.record.job.needs_rendezvous

    @property
    def is_counted_by_platform(self) -> bool:
        """A kubelet or Ray admits it by its requests, and knows of no harvest."""
        return bool(self.record.guest or self.record.job.driver)

    @property
    def preempts(self) -> bool:
        """False under `preemptionPolicy: Never`, which still calls back other tenants' loans."""
        return self.record.priority_class is None or self.record.priority_class.preempts

    @property
    def goes_by_class(self) -> bool:
        """Whether it is a pod ranked by its PriorityClass, which any higher class may preempt."""
        return self.priority_class is not None and not self.priority_class.is_plain

    @property
    def is_constrained(self) -> bool:
        return bool(self.constraints) and any(
            each.barred or each.quotas or each.gpu_sets or each.spreading.constraints
            for each in self.constraints
        )

    @property
    def must_spread(self) -> bool:
        return bool(self.constraints) and any(
            each.spreading.constraints for each in self.constraints
        )

    @property
    def has_preferences(self) -> bool:
        return any(each.spreading.has_preferences for each in self.constraints)

    def count_on(self, node: Node, role: Role, step: int) -> None:
        """Add a replica to the tallies that count it, or take one away."""
        constraint = self.constraints[role.position]
        constraint.tallies.add(constraint.spreading.counted_in, node.name, step)

    @property
    def is_tied(self) -> bool:
        return bool(self.constraints) and any(each.tied for each in self.constraints)

    @property
    def picks_gpus(self) -> bool:
        """Whether its platform keeps it to certain GPUs of some nodes."""
        return bool(self.constraints) and any(each.gpu_sets for each in self.constraints)

    def cards_on(self, node: Node, idle: int = ANYWHERE) -> int:
        """The cards that all its roles could use on the node if those were idle, as a mask."""
        cards = ANYWHERE
        for each in self.constraints:
            cards &= each.cards_on(node, idle)
        return cards

    def roles_barred_from(self, node: Node) -> int:
        """The roles that may not use the node, as a mask of their positions."""
        return sum(1 << i for i, each in enumerate(self.constraints) if node.name in each.barred)

    @property
    def roles_with_quotas(self) -> int:
        """The roles of which a node takes only so many, as a mask of their positions."""
        return sum(1 << i for i, each in enumerate(self.constraints) if each.quotas)

    def quota_on(self, node: Node | None) -> int:
        """How many replicas of the roles that have quotas the node can take."""
        found = (each.quotas.get(node.name, MAX_REPLICAS) for each in self.constraints if node)
        return min(found, default=MAX_REPLICAS)

    def segment_of(self, replica: Replica) -> tuple[Replica, ...]:
        """The replicas that come and go with this one as an elastic workload changes its size."""
        if not (size := self.shape.segment):
            return (replica,)
        role, number = replica.role, replica.index // size
        return tuple(
            in_order(r for r in self.replicas if r.role is role and r.index // size == number)
        )

    @property
    def is_being_replaced(self) -> bool:
        members = self.fleet.members if self.fleet else {}
        return self in members and any(other.replaces == self.id for other in members.values())

    @property
    def band(self) -> Band:
        """Its priority as queues order it. Promotion takes a guest only past its equals."""
        promoted = self.record.promoted
        if self.class_order:
            return *self.class_order, not promoted
        return max(P1, self.priority - 1) if promoted else self.priority, 0, True

    def has_long_been_first(self, now: float) -> bool:
        """Whether it has led its lane for so long that fair share no longer overrules its hold."""
        since = self.record.blocked_since
        return since is not None and since + self.queue.pool.promote_after <= now

    @property
    def waits_for_seats(self) -> bool:
        """Whether its priority keeps its minimum off loans. A pod's high class alone does not."""
        return not (self.online or self.priority >= P2 or self.goes_by_class)

    @property
    def may_borrow(self) -> bool:
        """Whether its minimum may run on loan."""
        return self.takes_loans and (self.priority >= P2 or not self.waits_for_seats)

    @property
    def is_batch(self) -> bool:
        """Batch work may use what services leave idle, and gives way when they need it."""
        return not self.online and self.priority >= P2

    @property
    def shuns_seats(self) -> bool:
        return self.fleet is not None and self.fleet.service.loans_only

    @property
    def may_grow_on_loan(self) -> bool:
        return self.takes_loans and (self.online or self.priority != P0)

    @property
    def loan_grace(self) -> float | None:
        """Its grace when a loan is called back, if that is shorter than its own."""
        return self.record.lent_job.loan_grace(self.queue.pool.max_loan_grace)

    @property
    def not_before(self) -> float:
        """When its back-off ends, after a crash or a lost start."""
        return (self.record.member or self.record).not_before

    @property
    def has_seats(self) -> bool:
        return any(self.seated)

    @property
    def loans(self) -> int:
        return len(self.replicas) - sum(self.seated)

    @property
    def is_single(self) -> bool:
        """Whether it has never had more than one replica at a time."""
        changed = self.record.changed
        return self.shape.most == 1 and not ("replicas" in changed or "roles" in changed)

    @property
    def is_stuck(self) -> bool:
        """Whether an old replica may still run. Nothing new starts, or it could run twice."""
        return bool(self.leaving) and any(r.phase is Phase.QUARANTINED for r in self.leaving)

    @property
    def can_grow(self) -> bool:
        most, setbacks = self.shape.most, self.record.setbacks
        if setbacks and (setbacks.vacant or setbacks.given_up):
            most = 0 if setbacks.vacant else sum(map(self.most_of, self.shape.roles))
        return 0 < len(self.replicas) < most and not (self.record.done or self.is_stuck)

    def most_of(self, role: Role) -> int:
        """How many replicas the role can have in this run."""
        return role.most - len(self.absent(role)) if self.record.setbacks else role.most

    def absent(self, role: Role) -> list[int]:
        """The indexes of a role's replicas that were given up, or await a new place."""
        setbacks = self.record.setbacks
        gone = (*setbacks.vacant, *setbacks.given_up) if setbacks else ()
        return [index for name, index in gone if name == role.name]

    def spare(self, role: Role, seats: bool) -> int:
        """How many of a role's replicas, or of its seats, can go without breaking the gang."""
        position = role.position
        if not seats and self.has_seats:
            return self.placed[position] - self.seated[position]
        done = countOf(map(itemgetter(0), self.record.done), role.name) if self.record.done else 0
        spare = (self.seated if seats else self.placed)[position] + done - role.fewest
        # Absent replicas make up its minimum, but are no reason to give up any other.
        return min(0, spare + len(self.absent(role))) if spare < 0 else spare

    def spare_like(self, replica: Replica) -> int:
        """As `spare`, but newcomers know nothing of the run, so no other can go in their stead."""
        role, seats = replica.role, replica.cell is not None
        spare = self.spare(role, seats)
        if self.newcomers_from is None or seats != self.has_seats:
            return spare
        new = sum(r.role is role and bool(r.cell) == seats and r.is_newcomer for r in self.replicas)
        return min(spare, new) if replica.is_newcomer else spare - new

    def without_need(self, role: Role) -> int:
        """How many of a role's replicas count towards its minimum, though they have no place."""
        return countOf(map(itemgetter(0), self.record.done), role.name) + len(self.absent(role))

    def may_evict(self, now: float) -> bool:
        """False once it has lost its place too often in one instant, so that cycles end."""
        return self.bounced_at != now or self.bounces < MAX_BOUNCES

    def cooled_at(self, cooldown: float, now: float) -> float:
        """When it may next be resized by choice. Changes in one instant are one resize."""
        resized = self.record.resized_at
        return now if resized is None or resized == now else resized + cooldown

    def time_left(self, now: float) -> float | None:
        record = self.record
        if record.job.time_limit is None:
            return None
        running = 0.0 if record.running_since is None else now - record.running_since
        earlier = 0.0 if record.job.time_limit_each_start else record.run_time
        return record.job.time_limit - earlier - running


def key_of(role: str, index: int) -> str:
    return f"{role}/{index}"


def in_order(replicas: Iterable[Replica]) -> list[Replica]:
    """Sort replicas. Their order in the state depends on history, which a restart loses."""
    return sorted(replicas, key=lambda replica: replica.position)


def segments_in(wanted: Wanted, size: int) -> list[Wanted]:
    """Each role's replicas in runs of so many indexes. Its last run may be shorter."""
    many = (each for each in wanted if each[0].most > 1) if size else ()
    return [tuple(run) for _, run in groupby(many, lambda each: (each[0], each[1] // size))]


def loners_in(wanted: Wanted) -> Wanted:
    """A role of one replica, such as a head, has nobody to stay near, so it is in no segment."""
    return tuple(each for each in wanted if each[0].most == 1)


def is_shared(workload: Workload, seat: Cell | None) -> bool:
    """Whether other tenants compete for a place, so that it counts towards a fair share."""
    tenant = workload.queue.tenant
    return not seat or seat.commons.owner is not tenant or bool(tenant.children)


def usage_of(replicas: Iterable[Replica]) -> dict[str, int]:
    total: dict[str, int] = {}
    for replica in replicas:
        for name, amount in replica.usage().items():
            total[name] = total.get(name, 0) + amount
    return total


def least_usage(workload: Workload, wanted: Wanted) -> Counter[str]:
    """What the replicas would count against a limit, on the hardware where they take least."""
    pool, shape = workload.queue.pool, workload.shape
    if len(wanted) == 1:
        return pool.least_usage(wanted[0][0].request)
    total = Counter[str]()
    is_minimum = wanted is shape.minimum
    counts = {r: r.fewest for r in shape.roles} if is_minimum else Counter(r for r, _ in wanted)
    for role, count in counts.items():
        for name, amount in pool.least_usage(role.request).items() if count else ():
            total[name] += count * amount
    return total
