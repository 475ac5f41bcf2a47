"""Why a queued workload waits (rule 13).

The answer comes from the scheduler's own code, on a plan that is rolled back, so the two cannot
disagree. The claim is tried as it is, and then with one obstacle waived at a time: the pause on
evictions, disruption budgets, and the cells held for others. The first waiver with which it would
start is the reason. If none helps, there is no room, and the reason says what is lacking and who is
in the way.
"""

from collections.abc import Callable
from dataclasses import replace

from tidecell.engine.engine import Engine
from tidecell.engine.explain.blockers import (
    MAX_NAMED,
    blockers_among,
    blockers_of,
    names_of,
    occupants_in_the_way,
)
from tidecell.engine.explain.remedies import smallest_change
from tidecell.engine.explain.status import state_of
from tidecell.engine.placement import spanning
from tidecell.engine.placement.admission import never_fits, why_matches_bar_loans, why_no_loan
from tidecell.engine.placement.census import Census, roomiest
from tidecell.engine.placement.filter import NodeFilter, must_heed
from tidecell.engine.placement.holds import foresee, usable_hardware
from tidecell.engine.placement.misfits import misfit, segment_misfit
from tidecell.engine.placement.search import node_of, offers_in
from tidecell.engine.placement.span_misfits import span_misfit
from tidecell.engine.placement.what_if import WhatIf
from tidecell.engine.preemption.limits import Capped, wanted_by_first
from tidecell.engine.preemption.policy import PreemptionPolicy
from tidecell.engine.preemption.span_victims import choose_span_victims
from tidecell.engine.preemption.victims import choose_victims
from tidecell.engine.scheduling.allocation import Allocation, try_minimum
from tidecell.engine.scheduling.disruption_budgets import holding_up
from tidecell.engine.scheduling.share_reviews import next_review
from tidecell.engine.state.capacity import CLOSED
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Hardware, order_of
from tidecell.engine.state.requests import P3, WHOLE, Role
from tidecell.engine.state.workloads import Wanted, Workload, least_usage, segments_in
from tidecell.messages.reasons import Explanation, Facts, Reason
from tidecell.specs.quantities import format_resource, format_seconds, plural


class Diagnosis:
    """The search for the reason why one queued workload waits."""

    def __init__(self, engine: Engine, workload: Workload) -> None:
        self._cluster = engine.cluster
        self._now = engine.outbox.now
        self._workload = workload
        self._borrows = workload.may_borrow and self._cluster.settings.lending
        self._seats = bool(workload.queue.chain) and not (
            self._borrows and (workload.shuns_seats or self._needs_a_loan())
        )

    def explain(self, has_time: Callable[[], bool]) -> Explanation:
        plan, workload = Plan(self._now), self._workload
        for hold in list(workload.holds):
            plan.lift_hold(hold)
        try:
            explanation = self._diagnose(plan)
        finally:
            plan.roll_back()
        if has_time() and explanation.reason.code != "fetching" and not workload.fleet:
            explanation.remedy = smallest_change(self._cluster, workload, self._now, has_time)
        if held := sum(hold.demand.gpu for hold in workload.holds):
            gpus = format_resource("gpu", held)
            first, behind = f"It is first in line, with {gpus} held", f"It has {gpus} held for it"
            explanation.reason.reword(f"{explanation.reason}. {behind if self._ahead() else first}")
            explanation.reason.facts["gpu_held"] = held / WHOLE
        holder = workload.queue.holders.get(workload)
        if holder and (taken := [node.name for node in holder.nodes if node.seats]):
            nodes = " and ".join(taken) if len(taken) < 3 else plural(len(taken), "node")
            waits = f"It waits for other owners to leave {nodes}, which their new work avoids"
            explanation.reason.reword(f"{explanation.reason}. {waits}")
        holder = workload.queue.pool.loan_holders.get(workload)
        if holder and holder.hardware and holder.places:
            others = "Other borrowers"
            others += ", and new seats in the cells open to it," if holder.closed else ""
            kept = f"{others} are kept off {plural(len(holder.places), 'node')} for it"
            explanation.reason.reword(f"{explanation.reason}. {kept}")
        return explanation

    def _image_reason(self, fits: bool) -> Reason | None:
        images, own = self._cluster.caches.images, self._workload.shape.images
        if fits and (pull := next((each for each in images.pulls if each.image in own), None)):
            message = f"it waits for {pull.image} to be pulled to {pull.node}"
            return Reason("fetching", message, {"node": pull.node})
        for image in () if fits else own:
            for node, failure in images.failures.get(image, {}).items():
                if failure.until is not None:
                    message = f"{node} cannot pull {image}: {failure.cause}; it fits nowhere else"
                    return Reason("pull_failed", message, {"node": node})
        if not fits and (unable := self._unable_nodes()):
            name, why = unable[0], images.no_gpus[unable[0]]
            message = f"it fits nowhere else, and {name} cannot give an image its GPUs: {why}"
            return Reason("no_gpus_in_images", message, {"node": name})
        return None

    def _unable_nodes(self) -> list[str]:
        """Those that it could use and that give an image no GPUs, if that is why it waits."""
        cluster, workload, images = self._cluster, self._workload, self._cluster.caches.images
        nodes = (cluster.nodes[name] for name in sorted(images.no_gpus))
        own = (node for node in nodes if node.pool is workload.queue.pool)
        if not (names := [node.name for node in own if node.matches(workload.shape.selector)]):
            return []
        no_gpus, images.no_gpus = images.no_gpus, {}
        try:
            return names if try_minimum(cluster, workload, self._now)[0] else []
        finally:
            images.no_gpus = no_gpus

    def _diagnose(self, plan: Plan) -> Explanation:
        workload, cluster = self._workload, self._cluster
        made, obstacle = try_minimum(cluster, workload, self._now)
        if isinstance(obstacle, Capped):
            return self._capped(obstacle)
        if obstacle:
            message = f"it could not be stopped, and its seats are booked for {obstacle.title}"
            facts: Facts = {"service": obstacle.service, "replicas": obstacle.replicas}
            return Explanation(Reason("booked", message, facts))
        fetching = (name for _, name in cluster.caches.fetching if name in workload.shape.datasets)
        if made and (name := next(fetching, None)):
            message = f"it waits for {name} to be fetched"
            return Explanation(Reason("fetching", message, {"dataset": name}))
        if workload.shape.images and (reason := self._image_reason(made)):
            return Explanation(reason)
        if made:
            fits = Reason("next", "it fits, and starts at the next decision")
            return self._awaits_share_review() or self._awaits_turn() or Explanation(fits)
        if (kept_off := workload.record.kept_off) and self._starts_if_let_back():
            names, times = zip(*kept_off, strict=True)
            nodes, left = ", ".join(names), times[0] - self._now
            message = (
                f"it is kept off {nodes} for {format_seconds(left)} more, and fits nowhere else"
            )
            return Explanation(Reason("kept_off", message, {"seconds": left}))
        if cluster.paused and try_minimum(cluster, workload, self._now, heeds_pause=False)[0]:
            return Explanation(Reason("paused", "it would evict others, and evictions are paused"))
        if budget := holding_up(cluster, workload, self._now):
            return Explanation(budget)
        ahead = self._ahead()
        holders = self._holders() if self._seats else []
        holds = [hold for holder in holders for hold in holder.holds]
        for hold in holds:
            plan.lift_hold(hold)
        if holders and try_minimum(cluster, workload, self._now)[0]:
            message = (
                f"the cells that it could use are held for {names_of(holders)}, ahead in the queue"
            )
            facts = {"gpu_held": sum(hold.demand.gpu for hold in holds) / WHOLE, "ahead": ahead}
            return Explanation(Reason("held", message, facts), blockers_of(holders))
        if self._seats and (gangs := self._oversized_first()):
            message = f"the hardware for its seats is kept for {names_of(gangs)}, which has long"
            message += " been first and is too large for the cells that they share"
            return Explanation(Reason("held", message, {"ahead": ahead}), blockers_of(gangs))
        if self._borrows and (first := self._borrowers_first()):
            message = f"the idle hardware that it could borrow is held for {names_of(first)}"
            reason = Reason("held", f"{message}, which has long been first", {"ahead": ahead})
            return Explanation(reason, blockers_of(first))
        return self._no_room(ahead)

    def _awaits_share_review(self) -> Explanation | None:
        """If it fits only by stops for fairness, which its queue is due to look for."""
        queue, now = self._workload.queue, self._now
        due = next_review(queue, self._cluster.settings, now)
        if due <= now or queue.wake_at is None or queue.wake_at > due:
            return None
        served_at, queue.served_at = queue.served_at, now
        try:
            if try_minimum(self._cluster, self._workload, now)[0]:
                return None
        finally:
            queue.served_at = served_at
        message = "it fits if work over its fair share is stopped, and shares are next compared in "
        reason = Reason("share_review", message + format_seconds(due - now), {"seconds": due - now})
        return Explanation(reason, estimated_start=due)

    def _awaits_turn(self) -> Explanation | None:
        """If it was behind another at a limit. Past usage fades without waking anybody."""
        workload = self._workload
        usage = least_usage(workload, workload.shape.minimum)
        for cap in workload.caps:
            if workload.queue in cap.stalled and (name := wanted_by_first(cap, workload, usage)):
                return self._capped(Capped(cap, name, behind=cap.first))
        return None

    def _oversized_first(self) -> list[Workload]:
        """The gangs on loan, or waiting for one, but for which it would get seats."""
        workload, plan = self._workload, Plan(self._now)
        allocation = Allocation(self._cluster, workload, workload.shape.minimum, plan, seats=True)
        allocation.make()
        plan.roll_back()
        return list(allocation.kept_for)

    def _borrowers_first(self) -> list[Workload]:
        """Those for which idle hardware is held, if it would start but for that."""
        workload, pool = self._workload, self._workload.queue.pool
        holders, pool.loan_holders = pool.loan_holders, {}
        first = [w for w, h in holders.items() if h.hardware and must_heed(workload, w)]
        try:
            return first if first and try_minimum(self._cluster, workload, self._now)[0] else []
        finally:
            pool.loan_holders = holders

    def _starts_if_let_back(self) -> bool:
        record = self._workload.record
        kept_off, record.kept_off = record.kept_off, ()
        try:
            return try_minimum(self._cluster, self._workload, self._now)[0]
        finally:
            record.kept_off = kept_off

    def _holders(self) -> list[Workload]:
        """The workloads for which cells are held in a commons that is open to this one."""
        queue = self._workload.queue
        every = (holder for other in queue.pool.queues for holder in other.holders)
        return [w for w in every if any(hold.cell.commons in queue.chain for hold in w.holds)]

    def _no_room(self, ahead: int) -> Explanation:
        workload, cluster = self._workload, self._cluster
        shape, queue = workload.shape, workload.queue
        node_filter = NodeFilter(workload, cluster.caches, self._seats)
        if shape.domain:
            node_filter.domain = next(
                iter(roomiest(node_filter, shape.domain, shape.gpu, None)), None
            )
        shared = self._seats and any(commons.owner.parent for commons in queue.chain)
        where = f"the cells open to {queue.tenant}" if shared else f"pool {queue.pool.name}"
        small = any(kind is not kind.model.whole for c in queue.chain for kind in c.kinds)
        noun = "cell" if self._seats and small else "node"
        what_if = WhatIf(node_filter, shape.minimum)
        has_room, wanted = what_if.is_met(), shape.minimum
        if has_room and shape.segment and (split := _segment_misfit(node_filter, where)):
            reason, wanted = split, _one_more_segment(node_filter)
        elif self._seats and spanning.parts(workload) and not has_room:
            stuck = spanning.search(node_filter, shape.minimum, queue.chain).stuck
            reason = span_misfit(workload, stuck or shape.minimum, where, bare=False)
        elif what_if.is_skewed:
            message = f"there is room in {where}, but not where its topology spread allows"
            reason = Reason("no_hardware", message)
        elif has_room:
            message = f"there is room in {where}, but not on nodes that it may use"
            if shape.segment:
                message += f" with each segment in one {shape.segment_within}"
            reason = Reason("no_hardware", message)
        else:
            reason = misfit(shape, node_filter.offers(full_too=True), where, noun, bare=False)
        anyone = PreemptionPolicy(workload, cluster.settings, self._now)
        victims = choose_victims(node_filter, wanted, anyone) or []
        if not victims and self._seats and spanning.parts(workload):
            victims = choose_span_victims(node_filter, shape.minimum, anyone) or []
        blockers = blockers_among(replica for victim in victims for replica in victim.replicas)
        if not self._seats:
            # Victims are sought only among loans, but owners' work is in a borrower's way too.
            blockers = blockers or blockers_among(occupants_in_the_way(node_filter))
            reason.reword(f"it can only borrow, as {self._why_no_seats()}. {_sentence(reason)}")
        notes = [_constraints(workload), _damage(node_filter)]
        if victims and not workload.preempts:
            notes.append("Its priority class never preempts")
        elif victims and self._seats and workload.priority < P3:
            notes.append(f"No {noun} can be cleared of work that it may evict")
        if shared and self._borrows:
            notes.append("Nothing idle is large enough to borrow")
        elif shared and (matches := why_matches_bar_loans(workload)):
            notes.append(f"It takes no loan, as {matches}")
        elif shared and workload.record.unrecallable and not workload.takes_loans:
            notes.append(f"It takes no loan, as {why_no_loan(workload)}")
        if ahead:
            notes.append(f"{plural(ahead, 'job')} {'is' if ahead == 1 else 'are'} ahead of it")
        reason.reword(". ".join([f"{reason}", *filter(None, notes)]))
        reason.facts["ahead"] = ahead
        foreseen = None if ahead else foresee(node_filter)
        return Explanation(reason, blockers, estimated_start=foreseen[0] if foreseen else None)

    def _why_no_seats(self) -> str:
        queue = self._workload.queue
        if self._workload.shuns_seats:
            return "it has loans_only"
        if not queue.chain:
            return f"no cells are open to {queue.tenant}"
        return f"it does not fit in the cells open to {queue.tenant}"

    def _needs_a_loan(self) -> bool:
        """Whether the workload could never fit in seats alone."""
        record = self._workload.record
        job = record.job.model_copy(update={"borrow": False})
        seated = Workload(replace(record, job=job), self._workload.shape, self._workload.queue)
        return never_fits(self._cluster, seated) is not None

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
        start = None if capped.behind else self._freed_at(capped, used + needs - most)
        return Explanation(reason, blockers_among(cap.members), estimated_start=start)

    def _freed_at(self, capped: Capped, amount: int) -> float | None:
        """When time limits will have freed that much under the cap."""
        for time, _, other in self._workload.queue.pool.ends:
            counted = (replica for replica in other.replicas if replica in capped.cap.members)
            amount -= sum(replica.usage().get(capped.resource, 0) for replica in counted)
            if amount <= 0:
                return time
        return None

    def _ahead(self) -> int:
        """How many wait before it, among those who compete for the same hardware."""
        workload = self._workload
        queue, mine = workload.queue, order_of(workload, self._now)
        ahead, wanted = 0, set(usable_hardware(workload) if self._seats else ())
        for rival in queue.top.queues if self._seats else queue.pool.queues:
            standing = rival.standing(self._now)
            for line in rival.waiting.values():
                if not (line is workload.line or _competes(line.head, workload, wanted)):
                    continue
                if (line.band, standing) < mine[:2]:
                    ahead += len(line.entries)
                elif (line.band, standing) == mine[:2]:
                    ahead += line.behind(workload) - (line is workload.line)
        return ahead


def _competes(rival: Workload, workload: Workload, cells: set[Hardware]) -> bool:
    """For those cells, or with none for loans on a type of node that suits both."""
    if cells:
        return not (rival.shuns_seats or cells.isdisjoint(usable_hardware(rival)))
    return rival.may_borrow and any(
        all(any(model.demand(role.request) for role in w.shape.roles) for w in (rival, workload))
        for model in workload.queue.pool.stocks
    )


def _segment_misfit(node_filter: NodeFilter, where: str) -> Reason | None:
    workload, level = node_filter.workload, node_filter.workload.shape.segment_within

    def places(role: Role) -> list[int]:
        census = Census(node_filter, role)
        return [census.count(domain) for domain in census.domains(level, node_filter.domain)]

    return segment_misfit(workload.shape, level, places, where, bare=False)


def _one_more_segment(node_filter: NodeFilter) -> Wanted:
    """Keep the filter to the domain that is nearest to one more. Returns what it would hold."""
    shape, level = node_filter.workload.shape, node_filter.workload.shape.segment_within
    replicas = tuple(each for run in segments_in(shape.minimum, shape.segment) for each in run)
    census, size = Census(node_filter, replicas[0][0]), shape.segment
    counts = {domain: census.count(domain) for domain in census.domains(level, node_filter.domain)}
    if not counts:
        return shape.minimum
    nearest = max(counts, key=lambda domain: (counts[domain] % size, len(domain.nodes)))
    node_filter.domain = nearest
    return replicas[: (counts[nearest] // size + 1) * size]


def _sentence(reason: Reason) -> str:
    text = f"{reason}"
    return text[:1].upper() + text[1:]


def _constraints(workload: Workload) -> str:
    nodes = workload.queue.pool.nodes
    notes = []
    if workload.shape.selector:
        matching = sum(node.matches(workload.shape.selector) for node in nodes)
        notes.append(f"Its selector allows {matching} of {plural(len(nodes), 'node')}")
    for constraint in dict.fromkeys(c for c in workload.constraints if c.barred or c.quotas):
        allowed = sum(node.name not in constraint.barred for node in nodes)
        notes.append(f"It may use {allowed:,} of {plural(len(nodes), 'node')}: {constraint.why}")
    if shared := len(workload.queue.pool.shared):
        notes.append(f"Other schedulers' pods use part of {plural(shared, 'node')}")
    if workload.queue.pool.online and (
        mixed := sum(bool(n.clashes(workload, n.seats | n.loans)) for n in nodes)
    ):
        other = "offline" if workload.online else "online"
        notes.append(f"It may not share {plural(mixed, 'node')} with the {other} work there")
    return ". ".join(notes)


def _damage(node_filter: NodeFilter) -> str:
    damaged = (offer for offer in offers_in(node_filter.indexes) if offer.room.blocked)
    spaces = (offer.index.spaces[ordinal] for offer in damaged for ordinal in offer.members)
    nodes = set(filter(None, map(node_of, spaces)))
    notes = [_damage_of(node) for node in sorted(nodes, key=lambda node: node.name)]
    more = f", and {len(notes) - MAX_NAMED} more" if len(notes) > MAX_NAMED else ""
    return f"Out of use: {', '.join(notes[:MAX_NAMED])}{more}" if notes else ""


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
