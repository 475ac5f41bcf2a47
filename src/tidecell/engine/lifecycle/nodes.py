"""What makes hardware unusable: faults, cordons, outsiders and quarantines (rule 12)."""

from collections import Counter

from tidecell.engine.lifecycle.damage import reassess, recharge, shortfalls
from tidecell.engine.lifecycle.departures import Departures
from tidecell.engine.lifecycle.exits import Exits
from tidecell.engine.lifecycle.services import ServiceController
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.state import foreign_usage
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.capacity import CLOSED, mask_of
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.eviction_cost import victims_among
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.requests import P0, P2
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Replica, Workload, in_order
from tidecell.messages.inputs import Cause, Exited, NodeReport, SetHealth
from tidecell.messages.reasons import Facts, Reason, RefusedError
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_seconds, plural


class Health:
    def __init__(
        self,
        cluster: Cluster,
        dirty: Dirty,
        outbox: Outbox,
        waiting: Waiting,
        departures: Departures,
        services: ServiceController,
    ) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._waiting = waiting
        self._departures = departures
        self._services = services
        self._exits = Exits(cluster, dirty, outbox, waiting, departures)
        self.draining: dict[Node, None] = {}
        self.squeezed_stocks: dict[Stock, None] = {}
        self._reported: dict[Stock, Counter[Tenant]] = {}  # With the shortfalls before that.

    def set_health(self, change: SetHealth, cause: str = "") -> None:
        node = self._cluster.node(change.node)
        condition, gpus = node.condition, set(change.gpus)
        if unknown := gpus - node.model.card_of.keys():
            message = f"{node.name} has {plural(node.model.gpus, 'GPU')}, so no GPU {min(unknown)}"
            raise RefusedError(Reason("unknown_gpu", message, {"node": node.name}))
        if gpus:
            broken = set(condition.broken_gpus)
            condition.broken_gpus = tuple(sorted(broken | gpus if change.broken else broken - gpus))
        else:
            condition.broken = change.broken
            condition.broken_gpus = condition.broken_gpus if change.broken else ()
        what = f"GPU {', '.join(map(str, sorted(gpus)))} of {node.name}" if gpus else node.name
        state = "broken" if change.broken else "mended"
        message = f"{what} is {state} ({cause})" if cause else f"{what} is {state}"
        reason = Reason(state, message, {"node": node.name})
        if change.broken:
            self._lose_work(node, reason)
        self._changed(node, reason, alert=change.broken)

    def report(self, report: NodeReport) -> None:
        """Reports come by the thousand, so `review` works out what they cost the guarantees."""
        node = self._cluster.node(report.node)
        condition, name = node.condition, node.name
        used = {key: n for key, n in (report.amounts | {"gpu": report.gpus}).items() if n > 0}
        if report.state != condition.reported:
            condition.reported, lost = report.state, report.state == "lost"
            reason = Reason(report.state, f"{name} is {report.state}", {"node": name})
            is_planned = report.removed and not (node.seats or node.loans)
            if lost:
                self._lose_work(node, reason)
            self._changed(node, reason, alert=lost and not is_planned, later=True)
        if report.which_gpus:
            self.leave_to_outsiders(node, report.which_gpus, later=True)
        if used != condition.outside:
            had_gpus, condition.outside = "gpu" in condition.outside, used
            self._outbox.conditions_changed = True
            if had_gpus and not report.gpus:
                self.leave_to_outsiders(node, (), later=True)
            self._share(node)

    def review(self) -> None:
        """Finish what reports began."""
        while self._dirty.shared:
            self._share(self._dirty.shared.popitem()[0])
        while self._reported:
            self._charge(*self._reported.popitem())
        self._report_squeezes()

    def _share(self, node: Node) -> None:
        """Leave outsiders what they use. Replicas that have yet to launch give way."""
        before, was_overdrawn = node.outside, node.overdrawn
        facts: Facts = {"node": node.name}
        for replica in reversed([r for r in node.replicas() if r.phase is Phase.PLACED]):
            if not foreign_usage.fit(node):
                message = f"others have taken its place on {node.name}"
                self._withdraw([replica], Reason("outside_use", message, facts))
        foreign_usage.settle(node)
        if node.overdrawn != was_overdrawn:
            state = "more than is free" if node.overdrawn else "no more than is free again"
            reason = Reason("outside_use", f"on {node.name} others use {state}", facts)
            self._changed(node, reason, later=True)
        if "gpu" in node.condition.outside:
            self.leave_to_outsiders(node, foreign_usage.gpus_for(node), later=True)
        if node.outside != before:
            self._dirty.freed(node, None)
            self._dirty.families |= {cell.commons.top: None for cell in node.cells}
            self.squeezed_stocks[node.stock] = None
        self._dirty.shared.pop(node, None)

    def recall_squeezes(self, old: Cluster) -> None:
        """So that a new configuration does not repeat their alerts."""
        for pool in old.pools.values():
            for was in (stock for stock in pool.stocks.values() if stock.squeezed):
                names = {tenant.name for tenant in was.squeezed}
                for stock in self.squeezed_stocks:
                    if (stock.nodes[0].pool.name, stock.model.name) == (pool.name, was.model.name):
                        stock.squeezed = {c.owner for c in stock.owners if c.owner.name in names}

    def _report_squeezes(self) -> None:
        """Alert of the guarantees whose CPU or memory outsiders have newly taken."""
        while self.squeezed_stocks:
            stock = self.squeezed_stocks.popitem()[0]
            before, stock.squeezed = stock.squeezed, foreign_usage.squeezed(stock)
            for tenant in sorted(stock.squeezed - before, key=str):
                message = (
                    f"the guarantee of {tenant} is short of CPU or memory that others use "
                    f"on nodes of type {stock.model.name}"
                )
                reason = Reason("guarantee_short", message, {"tenant": tenant.name})
                self._outbox.notice(reason, alert=True)

    def leave_to_outsiders(self, node: Node, gpus: tuple[int, ...], later: bool = False) -> None:
        """Start nothing new on these GPUs. What runs there already goes on."""
        if gpus != node.condition.outside_gpus:
            node.condition.outside_gpus = gpus
            which = f"GPU {', '.join(map(str, gpus))}" if gpus else "no GPU"
            message = f"{which} of {node.name} is left to processes that Tidecell did not start"
            reason = Reason("outside_use", message, {"node": node.name, "gpus": len(gpus)})
            self._changed(node, reason, later=later)

    def cordon(self, name: str, drain: bool) -> None:
        node = self._cluster.node(name)
        node.condition.cordoned = True
        node.condition.draining |= drain
        state = "draining" if node.condition.draining else "cordoned"
        self._changed(node, Reason(state, f"{name} is {state}", {"node": name}))

    def uncordon(self, name: str) -> None:
        """This also tells that nothing is left of the node's quarantined replicas."""
        node = self._cluster.node(name)
        node.condition.cordoned = node.condition.draining = False
        node.condition.launch_failures = 0
        self._cluster.caches.forget_failures(node)
        for replica in list(node.quarantined):
            self.exited(replica, Exited(replica.attempt, Cause.LOST, None))
        self._dirty.fleets |= {r.workload.fleet: None for r in node.replicas() if r.workload.fleet}
        self._changed(node, Reason("uncordoned", f"{name} is uncordoned", {"node": name}))

    def started(self, replica: Replica) -> None:
        if replica.node.condition.launch_failures:
            replica.node.condition.launch_failures = 0
            self._outbox.conditions_changed = True

    def exited(self, replica: Replica, news: Exited) -> None:
        node = replica.node
        self._exits.exited(replica, news)
        if replica.phase is Phase.QUARANTINED:
            del node.quarantined[replica]
            message = f"{replica.workload} has exited, so the quarantine on {node.name} is over"
            self._changed(node, Reason("quarantine_over", message, {"node": node.name}))
        if news.cause is Cause.NODE_FAULT and not node.condition.cordoned:
            failures = node.condition.launch_failures = node.condition.launch_failures + 1
            self._outbox.conditions_changed = True
            if failures >= self._cluster.settings.max_launch_failures:
                node.condition.cordoned = True
                message = f"{node.name} failed {failures} launches in a row, so it is cordoned"
                facts: Facts = {"node": node.name, "failures": failures}
                self._changed(node, Reason("launch_failures", message, facts), alert=True)

    def quarantine(self, replica: Replica) -> None:
        node, workload = replica.node, replica.workload
        replica.phase = Phase.QUARANTINED
        del node.leaving[replica]
        node.quarantined[replica] = node.stock.stale[node] = None
        timeout = self._cluster.settings.exit_timeout
        gpus = ", ".join(map(str, replica.gpus()))
        message = f"{workload} has not exited {format_seconds(timeout)} after it was killed"
        message += f", so GPU {gpus} of {node.name} is quarantined" if gpus else f" on {node.name}"
        reason = Reason("quarantined", message, {"node": node.name, "job": workload.public_id})
        self._withdraw([r for r in workload.replicas if r.phase is Phase.PLACED], reason)
        if not workload.replicas:
            self._waiting.dequeue(workload)
        self._waiting.set_state(workload)
        self._changed(node, reason, alert=True)

    def drain(self) -> None:
        """Move what may be moved. P0 jobs, and the minimum of a P1 job, stay until they end."""
        for node in self.draining:
            reason = Reason("drained", f"{node.name} is being drained", {"node": node.name})
            for workload in [replica.workload for replica in node.replicas()]:
                if workload.fleet and not workload.is_being_replaced:
                    self._move(workload, reason)
            for seats, replicas in ((False, node.loans), (True, node.seats)):
                jobs = [replica for replica in replicas if not replica.workload.fleet]
                movable = [r for r in jobs if not seats or r.workload.priority != P0]
                for victim in victims_among(movable, seats, may_stop=_may_move):
                    self._departures.remove(victim, reason)

    def _move(self, member: Workload, reason: Reason) -> None:
        assert member.record.member
        assert member.fleet
        if member.record.member.ready and not member.record.guest:
            self._services.enrol(self._services.replacement_for(member), reason)
            return
        # A guest's Deployment makes the next, so one at a time keeps the service up.
        is_whole = not member.fleet.leaving and all(m.ready for m in member.fleet.members.values())
        if not (member.budget or member.do_not_disrupt) and (
            is_whole or not member.record.member.ready
        ):
            self._departures.stop(member, Outcome.PREEMPTED, reason)

    def apply(self, node: Node) -> None:
        reassess(node, self._dirty)
        if node.condition.outside:
            self._dirty.shared[node] = None
        if node.condition.draining:
            self.draining[node] = None
        else:
            self.draining.pop(node, None)

    def _changed(
        self, node: Node, reason: Reason, alert: bool = False, later: bool = False
    ) -> None:
        """With `later`, what it costs the guarantees is left for `review` to work out."""
        stock = node.stock
        if stock not in self._reported:
            self._reported[stock] = shortfalls(self._cluster, stock)
        self.apply(node)
        blocked = node.room.blocked
        placed = [replica for replica in node.replicas() if replica.phase is Phase.PLACED]
        self._withdraw(
            [r for r in placed if blocked == CLOSED or blocked & mask_of(r.cards)], reason
        )
        self._outbox.notice(reason, alert)
        if not later:
            self._charge(stock, self._reported.pop(stock))

    def _charge(self, stock: Stock, before: Counter[Tenant]) -> None:
        recharge(stock, self._dirty)
        for tenant, short in shortfalls(self._cluster, stock).items():
            if short > before.get(tenant, 0):
                message = f"the guarantee of {tenant} is {plural(short, 'GPU')} short"
                facts: Facts = {"tenant": tenant.name, "gpu": short}
                self._outbox.notice(Reason("guarantee_short", message, facts), alert=True)

    def _withdraw(self, placed: list[Replica], reason: Reason) -> None:
        for replica in in_order(placed):
            if replica in replica.workload.replicas:
                self._departures.lose(replica, reason)

    def _lose_work(self, node: Node, reason: Reason) -> None:
        cards = mask_of(node.model.card_of[gpu] for gpu in node.condition.broken_gpus)
        for replica in in_order(node.replicas()):
            hit = node.condition.is_dead or cards & mask_of(replica.cards)
            if hit and replica in replica.workload.replicas:
                self._departures.lose(replica, reason, kill=True)
        if node.condition.is_dead:
            # A dead node confirms nothing.
            for replica in [*node.leaving, *node.quarantined]:
                node.quarantined.pop(replica, None)
                self._exits.exited(replica, Exited(replica.attempt, Cause.LOST, None))


def _may_move(workload: Workload) -> bool:
    return not workload.do_not_disrupt and (workload.priority >= P2 or not workload.has_seats)
