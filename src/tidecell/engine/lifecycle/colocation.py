"""What measurements on a node can change in the books: its harvest, and who may stay."""

from tidecell.engine.lifecycle.departures import Departures
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.state import harvest
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.eviction_cost import Victim, victims_among
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.reasons import Reason


class Colocator:
    def __init__(
        self,
        cluster: Cluster,
        dirty: Dirty,
        outbox: Outbox,
        waiting: Waiting,
        departures: Departures,
    ) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._waiting = waiting
        self._departures = departures

    def offer(self, node: Node, unused: dict[Replica, harvest.Amounts]) -> None:
        for replica, amounts in unused.items():
            replica.unused = amounts
        if harvest.settle(node):
            self._outbox.conditions_changed = True
            self._dirty.freed(node, None)

    def call_back_harvest(self, node: Node, resource: int, reason: Reason) -> None:
        """Remove the mildest loans that bring its CPU (0) or memory (1) within what is offered."""
        loans = [r for r in node.loans if r.demand.amounts[resource] and not r.workload.online]
        for victim in victims_among(loans, seats=False):
            if harvest.overdraft_of(node)[resource] > harvest.offered_on(node)[resource]:
                self._departures.remove(victim, reason)

    def move(self, workload: Workload, node: Node, reason: Reason) -> None:
        """Take it off the node, by shrinking if that is enough, and keep it off for a while."""
        if workload.budget or workload.do_not_disrupt:
            return
        until = self._outbox.now + self._cluster.settings.keep_off
        workload.record.kept_off += ((node.name, until),)
        self._dirty.set(until, Timer.KEPT_OFF, workload)
        here = [replica for replica in workload.replicas if replica.node is node]
        victims = victims_among([r for r in here if not r.cell], seats=False)
        victims += victims_among([r for r in here if r.cell], seats=True)
        if any(victim.stops for victim in victims):
            victims = [Victim(workload, tuple(workload.replicas), stops=True)]
        for victim in victims:
            self._departures.remove(victim, reason)

    def let_back(self, workload: Workload) -> None:
        record, now = workload.record, self._outbox.now
        if not record.outcome:
            record.kept_off = tuple(each for each in record.kept_off if each[1] > now)
            self._outbox.changed[workload] = None
            if workload.replicas:
                self._departures.offer_growth(workload)
            else:
                self._waiting.enqueue(workload)
