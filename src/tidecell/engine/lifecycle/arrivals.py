"""Making a plan real: stopping its victims, and launching its replicas once they have exited."""

from bisect import bisect_left, insort

from tidecell.engine.lifecycle.departures import Departures
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.occupancy import room_with
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import P3, WHOLE
from tidecell.engine.state.workloads import Replica, Workload, in_order
from tidecell.messages.actions import Launch
from tidecell.messages.events import Loss, StayBegan, StayChanged
from tidecell.messages.reasons import Facts, Reason, capped_grace
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_resource

_WHY = {
    "call_back": "its loan was called back for {claimant}, which needs {needs}",
    "priority": "it gave way to {claimant}, which ranks higher and needs {needs}",
    "elastic": "its elastic replicas gave way to the minimum of {claimant}, which needs {needs}",
    "fair_share": "it had more than its fair share, and {claimant} needs {needs}",
    "limit": "{claimant} needs {needs} under a limit that they share",
    "defragment": "it was moved to clear {needs} in one piece for {claimant}",
}


class Arrivals:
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

    def commit(self, plan: Plan, claimant: Workload) -> None:
        plan.keep()
        if plan.reseated:
            self._note_seats(plan, claimant)
        if plan.victims:
            self._evict(plan, claimant)
        for replica in plan.placed:
            if replica.cell and replica.node.loans:
                self._dirty.rebound[replica.node] = None
        if claimant.shape.elastic or claimant.queue.pool.waiting_on_fair_share:
            self._dirty.gained(claimant)
        if plan.placed:
            self.placed(claimant)

    def placed(self, workload: Workload) -> None:
        record = workload.record
        if record.running_since is None and workload not in self._dirty.launches:
            self._waiting.dequeue(workload)
            self.start_clock(workload)
            self._shield_if_promoted(workload)
            if workload.shape.elastic:
                self._departures.offer_growth(workload)
        self._dirty.launches[workload] = None
        self._waiting.set_state(workload)
        if workload.fleet:
            self._outbox.stir(workload.fleet)

    def start_clock(self, workload: Workload) -> None:
        """Note when its time limit would end it, if it ran from now."""
        left = workload.time_left(self._outbox.now)
        if left is not None:
            ends = workload.queue.pool.ends
            if workload.ends_at is not None:
                del ends[bisect_left(ends, (workload.ends_at, workload.id))]
            workload.ends_at = self._outbox.now + left
            insort(ends, (workload.ends_at, workload.id, workload))
            self._dirty.set(workload.ends_at, Timer.TIME_LIMIT, workload)

    def launch_ready(self) -> None:
        launches = self._dirty.launches
        for workload in sorted(launches, key=lambda each: (each.priority, each.id)):
            placed = [replica for replica in workload.replicas if replica.phase is Phase.PLACED]
            backs_off = workload.not_before > self._outbox.now
            unsure = workload in self._cluster.constraints.unknown
            if not (backs_off or unsure or self.in_the_way(workload, placed)):
                del launches[workload]
                if placed:
                    self._launch(workload, placed)

    def found_running(self, workload: Workload) -> None:
        """Launch it in the books at once, or a plan could take its place without stopping it."""
        self.placed(workload)
        del self._dirty.launches[workload]
        self._launch(workload, list(workload.replicas))

    def in_the_way(self, workload: Workload, placed: list[Replica]) -> list[Replica]:
        """Some replicas that must exit before these launch; none if the way is clear."""
        if workload.leaving:
            return list(workload.leaving)
        if workload.record.awaits:
            attempts = self._cluster.attempts
            awaited = [attempts[name] for name in workload.record.awaits if name in attempts]
            if awaited := [replica for replica in awaited if replica.phase is Phase.STOPPING]:
                return awaited
        for node in {replica.node: None for replica in placed if replica.node.leaving}:
            if not _has_room_now(node, workload):
                return list(node.leaving)
        return []

    def launch_of(self, replica: Replica, peers: dict[str, list[str]]) -> Launch:
        record, amounts = replica.workload.record, replica.demand.amounts
        member, fleet = record.member, replica.workload.fleet
        service = fleet.record.revision(member.revision).service if fleet and member else None
        return Launch(
            replica.attempt,
            replica.workload.public_id,
            record.job,
            replica.role.name,
            member.index if member else replica.index,
            replica.node.name,
            replica.gpus(),
            amounts[0],
            amounts[1],
            record.starts - 1,
            record.array_index,
            peers,
            member.revision if member else None,
            replica.demand.share,
            replica.demand.card_memory,
            service is not None and service.whole_cores,
            service.adopt if service else None,
            record.guest[replica.role.name][replica.index] if record.guest else None,
            replica.workload.time_left(self._outbox.now),
        )

    def _launch(self, workload: Workload, replicas: list[Replica]) -> None:
        outbox, record = self._outbox, workload.record
        now, starts = outbox.now, record.running_since is None
        record.awaits, workload.held_by = (), None
        if starts:
            self.start_clock(workload)
            record.running_since = now
            record.starts += 1
            if record.started_at is None:
                record.started_at = now
            self._shield_if_promoted(workload)
            record.promoted = False
        else:
            record.resized_at = now
        peers, job = peers_of(workload), record.job
        datasets = sum(self._cluster.caches.specs[name].size for name in workload.shape.datasets)
        loses: Loss = "all" if workload.priority == P3 else "some"
        if workload.online:
            loses = "nothing"
        for replica in in_order(replicas):
            record.attempts += 1
            replica.attempt = f"{workload.public_id}.{record.attempts}"
            replica.phase, replica.launched_at = Phase.LAUNCHED, now
            self._cluster.attempts[replica.attempt] = replica
            launch, demand = self.launch_of(replica, peers), replica.demand
            model = replica.node.model
            gpu = model.gpu_in(demand)
            outbox.actions.append(launch)
            outbox.events.append(
                StayBegan(
                    now,
                    launch.workload,
                    launch.attempt,
                    launch.role,
                    launch.replica,
                    launch.node,
                    launch.gpus,
                    gpu,
                    model.gpu_memory_in(demand),
                    launch.cpu,
                    launch.memory,
                    replica.cell is None,
                    job.tenant,
                    job.name,
                    job.priority,
                    model.gpu_model if gpu else "",
                    job.has_image or bool(record.guest),
                    datasets,
                    loses,
                )
            )
            if not replica.cell:
                # What it would cost to call this loan back has changed.
                replica.node.stock.stale[replica.node] = None
        if workload.fleet:
            assert record.member
            warmup = workload.fleet.record.revision(record.member.revision).service.warmup
            self._dirty.set(now + warmup, Timer.READINESS, workload)
        capped = loan_cap(workload) if any(not replica.cell for replica in replicas) else None
        outbox.tell(workload, "started" if starts else "grew", capped, replicas=replicas)
        self._waiting.set_state(workload)

    def _shield_if_promoted(self, workload: Workload) -> None:
        if workload.record.promoted:
            workload.record.shielded_until = self._outbox.now + self._cluster.settings.min_run_time

    def _note_seats(self, plan: Plan, claimant: Workload) -> None:
        outbox = self._outbox
        # One may have been reseated twice, and only the seat that it began with matters.
        first_seats = dict(reversed(plan.reseated))
        for replica, cell in first_seats.items():
            workload = replica.workload
            if cell:
                self._dirty.freed(replica.node, cell)
            if replica.node.loans:
                self._dirty.rebound[replica.node] = None
            stays = replica in workload.replicas and replica.launched_at is not None
            if stays and bool(cell) != bool(replica.cell):
                event = StayChanged(
                    outbox.now, workload.public_id, replica.attempt, not replica.cell
                )
                outbox.events.append(event)
        for workload, cause in {v.workload: cause for v, cause in plan.unseated}.items():
            if workload.loans:
                outbox.tell(workload, "unseated", _reason(cause, claimant, plan))
        if not plan.placed:
            outbox.tell(claimant, "seated", replicas=list(first_seats))

    def _evict(self, plan: Plan, claimant: Workload) -> None:
        departures = self._departures
        unseated = {victim.workload: cause for victim, cause in plan.unseated}
        seats = {replica for replica, cell in plan.reseated if cell}
        grouped: dict[Workload, list[Victim]] = {}
        reasons: dict[str, Reason] = {}
        for victim in plan.victims:
            grouped.setdefault(victim.workload, []).append(victim)
        for workload, victims in grouped.items():
            cause = unseated.get(workload) or plan.causes[victims[0]]
            replicas = [replica for victim in victims for replica in victim.replicas]
            stops = victims[0].stops
            is_killed = workload.priority == P3 and not workload.record.guest
            grace = 0.0 if is_killed else workload.record.job.grace
            if seats.isdisjoint(replicas) and workload.loan_grace is not None:
                grace = workload.loan_grace
            for replica in replicas:
                self._dirty.freed(replica.node, None)
                departures.dismiss(replica, Outcome.PREEMPTED if stops else Outcome.SHRUNK, grace)
            departures.relieve_caps(workload)
            if any(cap in claimant.caps for cap in workload.caps):
                awaited = (replica.attempt for replica in replicas if replica.attempt)
                claimant.record.awaits = tuple(sorted((*claimant.record.awaits, *awaited)))
            reason = reasons[cause] = reasons.get(cause) or _reason(cause, claimant, plan)
            if stops:
                departures.stop(workload, Outcome.PREEMPTED, reason, replicas)
            else:
                departures.shrunk(workload, replicas, reason)


def loan_cap(workload: Workload) -> Reason | None:
    return (
        None
        if workload.loan_grace is None
        else capped_grace(workload.record.job.grace, workload.loan_grace)
    )


def peers_of(workload: Workload) -> dict[str, list[str]]:
    peers: dict[str, list[str]] = {role.name: [] for role in workload.shape.roles}
    for replica in sorted(workload.replicas, key=lambda replica: replica.index):
        peers[replica.role.name].append(replica.node.name)
    return peers


def _has_room_now(node: Node, workload: Workload) -> bool:
    if node.pool.online and node.clashes(workload, node.leaving):
        return False
    room = node.room.blocking(0)
    for replica in node.replicas():
        if replica.phase is Phase.PLACED and replica.workload is not workload:
            room = room.give(replica.demand, replica.cards)
    return room_with(room, node.leaving) is not None


def _reason(cause: str, claimant: Workload, plan: Plan) -> Reason:
    demands = [replica.demand for replica in plan.placed if replica.workload is claimant]
    gpu, cpu = sum(d.counted for d in demands), sum(d.cpu for d in demands)
    needs = format_resource("gpu", gpu) if gpu else format_resource("cpu", cpu)
    facts: Facts = {
        "claimant": claimant.public_id,
        "claimant_name": claimant.record.job.name,
        "claimant_tenant": claimant.record.job.tenant,
        "gpu": gpu / WHOLE,
        "cpu": cpu / WHOLE,
    }
    return Reason(cause, _WHY[cause].format(claimant=claimant, needs=needs), facts)
