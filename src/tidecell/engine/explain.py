"""`tidecell why`: worked out on request, by the planner itself, and rolled back (rule 13)."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tidecell.engine.admission import never_fits
from tidecell.engine.bookings import Booking
from tidecell.engine.budgets import holding_up
from tidecell.engine.claims import Claim
from tidecell.engine.engine import Engine
from tidecell.engine.eviction import choose_victims
from tidecell.engine.fleet import Fleet
from tidecell.engine.holds import foresee
from tidecell.engine.misfits import misfit
from tidecell.engine.nodes import Node
from tidecell.engine.outlook import Outlook
from tidecell.engine.placement import offers_in
from tidecell.engine.plan import Plan
from tidecell.engine.queues import order_of
from tidecell.engine.reclaim import Capped
from tidecell.engine.remedies import smallest_change
from tidecell.engine.rights import Rights
from tidecell.engine.rooms import CLOSED
from tidecell.engine.shapes import P3, WHOLE
from tidecell.engine.sieve import Sieve
from tidecell.engine.status import state_of
from tidecell.engine.workloads import Replica, Workload, least_usage
from tidecell.messages.reasons import Blocker, Explanation, Reason
from tidecell.messages.states import Phase
from tidecell.specs.quantities import format_resource, format_seconds, plural

_MAX_BLOCKERS = 20
_MAX_NAMED = 5


def explain(engine: Engine, workload: Workload, remedy: bool = True) -> Explanation:
    record = workload.record
    explanation = _not_queued(engine, workload) or _Queued(engine, workload).explain(remedy)
    if not record.outcome:
        explanation.last_stop = record.reason
    return explanation


def explain_service(engine: Engine, fleet: Fleet) -> Explanation:
    record, total = fleet.record, fleet.census()[0]
    facts: dict[str, int | float | str] = {"wanted": record.wanted, "ready": total.ready}
    message = f"it has {total.ready:,} of {plural(record.wanted, 'replica')} ready"
    message += f", with {total.loans:,} on loan" if total.loans else ""
    if fleet.service.adopt and not fleet.service.deployment and total.placed > total.ready:
        message += f", as there is no process at its {' '.join(fleet.service.adopt.target())}"
    explanation = Explanation(Reason("stopping" if record.deleted else "serving", message, facts))
    if waiter := next((member for member in fleet.members if not member.replicas), None):
        explanation = explain(engine, waiter)
        reason = explanation.reason
        reason.message = f"{message}. The next has no place: {reason.message}"
        reason.facts |= facts
        if (
            record.rollout
            and total.placed >= record.wanted
            and not fleet.service.rollout.unavailable
        ):
            hint = "with rollout: {unavailable: 1} an old replica would make room"
            explanation.remedy = Reason(
                "change", hint, {"field": "rollout.unavailable", "value": "1"}
            )
    explanation.last_stop = record.last_fault
    return explanation


def _not_queued(engine: Engine, workload: Workload) -> Explanation | None:
    record, cluster = workload.record, engine.cluster
    if workload.is_stuck:
        node = next(r.node.name for r in workload.leaving if r.phase is Phase.QUARANTINED)
        message = f"a replica on {node} never confirmed its exit; uncordon {node} once it is gone"
        return Explanation(Reason("quarantined", message, {"node": node}))
    if record.outcome:
        why = f": {record.reason.message}" if record.reason else ""
        return Explanation(
            Reason("stopping", f"it is stopping{why}", {"replicas": len(workload.leaving)})
        )
    if record.after:
        others = [cluster.workloads[other] for other in record.after]
        message = f"it runs after {_names(others)}"
        return Explanation(Reason("dependency", message, {"jobs": len(others)}), _blockers(others))
    if record.running_since is not None:
        return Explanation(_running(workload))
    if workload.replicas:
        leaving = engine.arrivals.in_the_way(workload, list(workload.replicas))
        message = f"it has its place, and waits for {plural(len(leaving), 'replica')} to exit"
        start = max((replica.kill_at or 0.0 for replica in leaving), default=engine.journal.now)
        reason = Reason("victims_exiting", message, {"replicas": len(leaving)})
        return Explanation(reason, _blockers_of(leaving), estimated_start=start)
    if spent := cluster.holding_back(workload):
        message = f"{spent} has spent its budget for this month, which holds back new jobs"
        return Explanation(Reason("over_budget", message, {"tenant": spent.name}))
    reason_never = never_fits(cluster, workload)
    if reason_never:
        reason_never.message = f"it can no longer run: {reason_never.message}"
    return Explanation(reason_never) if reason_never else None


def _running(workload: Workload) -> Reason:
    size, loans, most = len(workload.replicas), workload.loans, workload.shape.most
    message = f"it is running with {size} of {most} replicas" if size < most else "it is running"
    if loans:
        message += " on loan" if loans == size else f", {loans} on loan"
        message += ", and may be called back"
    return Reason("running", message, {"replicas": size, "loans": loans})


class _Queued:
    def __init__(self, engine: Engine, workload: Workload) -> None:
        self._cluster = engine.cluster
        self._now = engine.journal.now
        self._workload = workload
        self._borrows = workload.may_borrow and self._cluster.settings.lending
        self._seats = bool(workload.queue.chain) and not (
            self._borrows and (workload.shuns_seats or self._needs_a_loan())
        )

    def explain(self, remedy: bool) -> Explanation:
        plan, workload = Plan(self._now), self._workload
        for hold in list(workload.holds):
            plan.lift_hold(hold)
        try:
            explanation = self._diagnose(plan)
            if remedy and explanation.reason.code != "fetching" and not workload.fleet:
                explanation.remedy = smallest_change(self._cluster, workload, self._now)
        finally:
            plan.roll_back()
        if held := sum(hold.demand.gpu for hold in workload.holds):
            explanation.reason.message += (
                f". It is first in line, with {format_resource('gpu', held)} held"
            )
            explanation.reason.facts["gpu_held"] = held / WHOLE
        return explanation

    def _diagnose(self, plan: Plan) -> Explanation:
        workload, cluster = self._workload, self._cluster
        made, obstacle = self._try()
        if isinstance(obstacle, Capped):
            return self._capped(obstacle)
        if obstacle:
            message = f"it could not be stopped, and its seats are booked for {obstacle.title}"
            facts: dict[str, int | float | str] = {
                "service": obstacle.service,
                "replicas": obstacle.replicas,
            }
            return Explanation(Reason("booked", message, facts))
        if made:
            names = [name for _, name in cluster.caches.fetching if name in workload.shape.datasets]
            if names:
                return Explanation(
                    Reason(
                        "fetching", f"it waits for {names[0]} to be fetched", {"dataset": names[0]}
                    )
                )
            return Explanation(Reason("next", "it fits, and starts at the next decision"))
        if kept_off := workload.record.kept_off:
            nodes, left = ", ".join(name for name, _ in kept_off), kept_off[0][1] - self._now
            message = (
                f"it is kept off {nodes} for {format_seconds(left)} more, and fits nowhere else"
            )
            return Explanation(Reason("kept_off", message, {"seconds": left}))
        if cluster.paused and self._fits_unpaused():
            return Explanation(Reason("paused", "it would evict others, and evictions are paused"))
        if budget := holding_up(cluster, workload, self._now):
            return Explanation(budget)
        ahead = self._ahead()
        holders = (
            [w for queue in workload.queue.pool.queues for w in queue.holders]
            if self._seats
            else []
        )
        holders = [
            w for w in holders if any(h.cell.commons in workload.queue.chain for h in w.holds)
        ]
        held = sum(hold.demand.gpu for holder in holders for hold in holder.holds)
        for hold in [hold for holder in holders for hold in holder.holds]:
            plan.lift_hold(hold)
        if holders and self._try()[0]:
            message = (
                f"the cells that it could use are held for {_names(holders)}, ahead in the queue"
            )
            facts = {"gpu_held": held / WHOLE, "ahead": ahead}
            return Explanation(Reason("held", message, facts), _blockers(holders))
        return self._no_room(ahead)

    def _no_room(self, ahead: int) -> Explanation:
        workload, cluster = self._workload, self._cluster
        shape, queue = workload.shape, workload.queue
        sieve = Sieve(workload, cluster.caches, self._seats)
        racks = sieve.roomy_racks_when_bare() if shape.within == "rack" else []
        sieve.rack = racks[0] if racks else None
        shared = self._seats and any(commons.owner.parent for commons in queue.chain)
        where = f"the cells open to {queue.tenant}" if shared else f"pool {queue.pool.name}"
        small = any(kind is not kind.model.whole for c in queue.chain for kind in c.kinds)
        noun = "cell" if self._seats and small else "node"
        if not Outlook(sieve, shape.minimum).lacking():
            reason = Reason(
                "no_hardware", f"there is room in {where}, but not on nodes that it may use"
            )
        else:
            reason = misfit(shape, sieve.offers(full_too=True), where, noun, bare=False)
        victims = choose_victims(
            sieve, shape.minimum, Rights(workload, cluster.settings, self._now)
        )
        blockers = _blockers_of(replica for victim in victims or () for replica in victim.replicas)
        notes = [self._constraints(sieve), self._damage(sieve)]
        if victims and self._seats and workload.priority < P3:
            notes.append(f"No {noun} can be cleared of work that it may evict")
        if shared and self._borrows:
            notes.append("Nothing idle is large enough to borrow")
        if ahead:
            notes.append(f"{plural(ahead, 'job')} {'is' if ahead == 1 else 'are'} ahead of it")
        reason.message = ". ".join([reason.message, *filter(None, notes)])
        reason.facts["ahead"] = ahead
        foreseen = None if ahead else foresee(sieve)
        return Explanation(reason, blockers, estimated_start=foreseen[0] if foreseen else None)

    def _needs_a_loan(self) -> bool:
        record = self._workload.record
        job = record.job.model_copy(update={"borrow": False})
        seated = Workload(replace(record, job=job), self._workload.shape, self._workload.queue)
        return never_fits(self._cluster, seated) is not None

    def _try(self) -> tuple[bool, Capped | Booking | None]:
        workload = self._workload
        obstacle: Capped | Booking | None = None
        seated = bool(workload.queue.chain) and not (self._borrows and workload.shuns_seats)
        for seats in [True] * seated + [False] * self._borrows:
            claim = Claim(self._cluster, workload, workload.shape.minimum, Plan(self._now), seats)
            made = claim.make()
            claim.plan.roll_back()
            if made:
                return True, None
            obstacle = obstacle or claim.capped or claim.booking
        return False, obstacle

    def _fits_unpaused(self) -> bool:
        self._cluster.paused = False
        try:
            return self._try()[0]
        finally:
            self._cluster.paused = True

    def _capped(self, capped: Capped) -> Explanation:
        cap, name = capped.cap, capped.resource
        needs = least_usage(self._workload, self._workload.shape.minimum)[name]
        used, most = cap.used[name], cap.amounts[name]
        message = (
            f"it needs {format_resource(name, needs)}; {cap.title} is {format_resource(name, most)}"
        )
        message += f", with {format_resource(name, used)} in use"
        message += f", and {capped.behind} has waited for the rest first" if capped.behind else ""
        scale = WHOLE if name in ("gpu", "cpu") else 1
        amounts = {"needs": needs / scale, "used": used / scale, "limit": most / scale}
        reason = Reason("limit", message, {"resource": name, **amounts})
        start, over = None, used + needs - most
        for time, _, other in self._workload.queue.pool.ends if not capped.behind else ():
            over -= sum(r.usage().get(name, 0) for r in other.replicas if r in cap.members)
            if over <= 0:
                start = time
                break
        return Explanation(reason, _blockers_of(cap.members), estimated_start=start)

    def _ahead(self) -> int:
        """How many wait before it, among those who compete for the same cells."""
        workload = self._workload
        queue, mine = workload.queue, order_of(workload, self._now)
        ahead = 0
        for rival in queue.chain[-1].queues if self._seats else queue.pool.queues:
            standing = rival.standing(self._now)
            for line in rival.waiting.values():
                if (line.band, standing) < mine[:2]:
                    ahead += len(line.entries)
                elif (line.band, standing) == mine[:2]:
                    ahead += line.behind(workload) - (line is workload.line)
        return ahead

    def _constraints(self, sieve: Sieve) -> str:
        workload = self._workload
        nodes = workload.queue.pool.nodes
        notes = []
        if workload.shape.selector:
            matching = sum(node.matches(workload.shape.selector) for node in nodes)
            notes.append(f"Its selector allows {matching} of {plural(len(nodes), 'node')}")
        for fence in dict.fromkeys(fence for fence in workload.fences if fence.barred):
            allowed = sum(node.name not in fence.barred for node in nodes)
            notes.append(f"It may use {allowed:,} of {plural(len(nodes), 'node')}: {fence.why}")
        if shared := len(workload.queue.pool.shared):
            notes.append(f"Other schedulers' pods use part of {plural(shared, 'node')}")
        if workload.queue.pool.online and (
            mixed := sum(bool(n.clashes(workload, n.seats | n.loans)) for n in nodes)
        ):
            other = "offline" if workload.online else "online"
            notes.append(f"It may not share {plural(mixed, 'node')} with the {other} work there")
        return ". ".join(notes)

    def _damage(self, sieve: Sieve) -> str:
        nodes: dict[Node, None] = {}
        for offer in offers_in(sieve.indexes):
            for ordinal in offer.members if offer.room.blocked else ():
                space = offer.index.spaces[ordinal]
                if node := space if isinstance(space, Node) else space.node:
                    nodes[node] = None
        notes = [_damage_of(node) for node in sorted(nodes, key=lambda node: node.name)]
        more = f", and {len(notes) - _MAX_NAMED} more" if len(notes) > _MAX_NAMED else ""
        return f"Out of use: {', '.join(notes[:_MAX_NAMED])}{more}" if notes else ""


def _damage_of(node: Node) -> str:
    if node.room.blocked == CLOSED:
        state = state_of(node)
        return f"{node.name} ({'others use more than is free' if state == 'ready' else state})"
    kinds = {
        "broken": node.condition.broken_gpus,
        "outsiders'": node.condition.outside_gpus,
        "quarantined": tuple(g for r in node.quarantined for g in r.gpus()),
    }
    parts = [f"{kind} GPU {' and '.join(map(str, gpus))}" for kind, gpus in kinds.items() if gpus]
    return f"{' and '.join(parts)} of {node.name}"


def _names(workloads: list[Workload]) -> str:
    names = ", ".join(workload.record.job.name for workload in workloads[:_MAX_NAMED])
    return names + (
        f" and {len(workloads) - _MAX_NAMED:,} more" if len(workloads) > _MAX_NAMED else ""
    )


def _blockers(workloads: Iterable[Workload]) -> list[Blocker]:
    return _listed({w: sum(r.demand.gpu for r in w.replicas) or w.shape.gpu for w in workloads})


def _blockers_of(replicas: Iterable[Replica]) -> list[Blocker]:
    gpus = Counter[Workload]()
    for replica in dict.fromkeys(replicas):
        gpus[replica.workload] += replica.demand.gpu
    return _listed(gpus)


def _listed(gpus: dict[Workload, int]) -> list[Blocker]:
    totals, jobs = Counter[int](), {workload.public_id: workload.record.job for workload in gpus}
    for workload, gpu in gpus.items():
        totals[workload.public_id] += gpu
    largest = sorted(totals, key=lambda id_: (-totals[id_], id_))[:_MAX_BLOCKERS]
    return [
        Blocker(i, jobs[i].name, jobs[i].tenant, jobs[i].priority, totals[i] / WHOLE)
        for i in largest
    ]
