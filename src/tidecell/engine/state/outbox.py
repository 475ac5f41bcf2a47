"""What the engine has to tell its driver: actions, events, and the records that changed."""

from collections.abc import Iterable
from itertools import islice

from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.actions import Action
from tidecell.messages.events import Decision, DecisionKind, Event, Notice
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome


class Outbox:
    def __init__(self, now: float) -> None:
        self.now = now
        self.actions: list[Action] = []
        self.events: list[Event] = []
        self.changed: dict[Workload, None] = {}
        self.conditions_changed = self.configuration_changed = False
        self.fleets: dict[Fleet, None] = {}  # Their records have changed.
        self.stirred: dict[Fleet, None] = {}  # The same, since their policies last looked.

    def tell(
        self,
        workload: Workload,
        kind: DecisionKind,
        reason: Reason | None = None,
        outcome: Outcome | None = None,
        replicas: Iterable[Replica] = (),
    ) -> None:
        """Add a step to a job's story."""
        self.changed[workload] = None
        if workload.fleet:
            # A service's story is told of the whole, not of each member.
            self.stir(workload.fleet)
            return
        job, size = workload.record.job, len(workload.replicas)
        nodes = tuple({replica.node.name: None for replica in replicas}) if replicas else ()
        loans = workload.loans if size else 0
        waited = self.now - workload.record.waiting_since if kind == "started" else 0.0
        self.events.append(
            Decision(
                self.now if workload.exited_at is None else workload.last_exit,
                workload.id,
                job.name,
                job.tenant,
                kind,
                reason,
                outcome,
                size,
                loans,
                nodes,
                priority=job.priority,
                waited=waited,
            )
        )

    def tell_of(
        self,
        fleet: Fleet,
        kind: DecisionKind,
        reason: Reason | None = None,
        outcome: Outcome | None = None,
    ) -> None:
        """Add a step to a service's story."""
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

    def stir(self, fleet: Fleet) -> None:
        """Have its record stored, and its policies look at it again."""
        self.fleets[fleet] = self.stirred[fleet] = None

    def mark(self) -> tuple[int, int, int]:
        return len(self.events), len(self.fleets), len(self.stirred)

    def roll_back(self, mark: tuple[int, int, int]) -> None:
        """Forget what was told of services since the mark."""
        events, fleets, stirred = mark
        del self.events[events:]
        self.fleets = dict.fromkeys(islice(self.fleets, fleets))
        self.stirred = dict.fromkeys(islice(self.stirred, stirred))

    def notice(self, reason: Reason, alert: bool = False) -> None:
        self.events.append(Notice(self.now, reason, alert))
        self.conditions_changed = True
