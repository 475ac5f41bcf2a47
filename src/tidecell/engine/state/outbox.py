"""What the engine has to tell its driver: actions, events, and the records that changed."""

from collections.abc import Container, Sequence
from itertools import islice
from operator import attrgetter

from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.actions import Action
from tidecell.messages.events import Decision, DecisionKind, Event, Notice, StayChanged, StayEnded
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome

_NODE_NAME = attrgetter("node.name")


class Outbox:
    """All that has come of the inputs since the driver last asked. It also keeps the time."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.actions: list[Action] = []
        self.events: list[Event] = []
        self.changed: dict[Workload, None] = {}  # Workloads whose records must be stored.
        self.sessions: dict[Workload, None] = {}  # The same, for a change that moves no route.
        self.conditions_changed = self.configuration_changed = False
        self.histories: dict[str, None] = {}  # Nodes whose records must be stored.
        self.fleets: dict[Fleet, None] = {}  # Services whose records must be stored.
        self.unsteered: dict[Fleet, None] = {}  # Services that their policies must look at.

    def store(self, workload: Workload) -> None:
        self.changed[workload] = None

    def store_sessions(self, member: Workload) -> None:
        self.sessions[member] = None

    def store_service(self, fleet: Fleet) -> None:
        self.fleets[fleet] = None

    def store_history(self, node: str) -> None:
        self.histories[node] = None

    def store_conditions(self) -> None:
        self.conditions_changed = True

    def store_configuration(self) -> None:
        self.configuration_changed = True

    def take(self) -> tuple[list[Action], list[Event]]:
        taken = self.actions, self.events
        self.actions, self.events = [], []
        return taken

    def stored(self) -> None:
        """The driver has taken all that had to be stored."""
        self.changed.clear()
        if self.sessions or self.fleets or self.histories:
            self.sessions, self.fleets, self.histories = {}, {}, {}
        self.conditions_changed = self.configuration_changed = False

    def stored_elsewhere(self, ids: Container[int]) -> None:
        """Another engine has had these workloads' last records stored."""
        self.changed = {each: None for each in self.changed if each.id not in ids}

    def steer(self, fleet: Fleet) -> None:
        self.unsteered[fleet] = None

    def service_changed(self, fleet: Fleet) -> None:
        self.fleets[fleet] = self.unsteered[fleet] = None

    def stay_changed(self, replica: Replica) -> None:
        """Tell that its seat became a loan, or the reverse, if it has been launched."""
        if attempt := replica.attempt:
            id_ = replica.workload.public_id
            self.events.append(StayChanged(self.now, id_, attempt, on_loan=not replica.cell))

    def stay_ended(self, replica: Replica, at: float, outcome: Outcome, code: int | None) -> None:
        id_ = replica.workload.public_id
        self.events.append(StayEnded(at, id_, replica.attempt, outcome, code))

    def tell(
        self,
        workload: Workload,
        kind: DecisionKind,
        reason: Reason | None = None,
        outcome: Outcome | None = None,
        replicas: Sequence[Replica] = (),
    ) -> None:
        """Add a step to a job's history, and have its record stored."""
        self.changed[workload] = None
        if workload.fleet:
            # A service has one history, and its members have none.
            self.service_changed(workload.fleet)
            return
        (tenant, name), record = workload.name, workload.record
        time = self.now if workload.exited_at is None else workload.last_exit
        decision = Decision(time, workload.id, name, tenant, kind, reason, outcome)
        decision.priority = record.job.priority
        if workload.replicas:
            decision.replicas = len(workload.replicas)
            decision.loans = decision.replicas - sum(workload.seated)
        if replicas and len(replicas) == 1:
            decision.nodes = (replicas[0].node.name,)
        elif replicas:
            decision.nodes = tuple(dict.fromkeys(map(_NODE_NAME, replicas)))
        if kind == "started":
            decision.waited = self.now - record.waiting_since
        self.events.append(decision)

    def tell_of(
        self,
        fleet: Fleet,
        kind: DecisionKind,
        reason: Reason | None = None,
        outcome: Outcome | None = None,
    ) -> None:
        """Add a step to a service's history, and have its record stored."""
        record, service = fleet.record, fleet.service
        self.events.append(
            Decision(
                self.now,
                record.id,
                service.name,
                service.tenant,
                kind,
                reason,
                outcome,
                record.wanted,
                online=True,
            )
        )
        self.fleets[fleet] = None

    def mark(self) -> tuple[int, int, int]:
        return len(self.events), len(self.fleets), len(self.unsteered)

    def roll_back(self, mark: tuple[int, int, int]) -> None:
        """Forget what was told of services since the mark."""
        events, fleets, unsteered = mark
        del self.events[events:]
        self.fleets = dict.fromkeys(islice(self.fleets, fleets))
        self.unsteered = dict.fromkeys(islice(self.unsteered, unsteered))

    def notice(self, reason: Reason, alert: bool = False) -> None:
        """Tell of something that concerns the cluster. Its conditions are stored with the news."""
        self.events.append(Notice(self.now, reason, alert))
        self.conditions_changed = True
