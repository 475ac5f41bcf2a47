"""Joining the policies to the engine: how many replicas each revision should have."""

from dataclasses import dataclass, field, replace
from math import inf

from tidecell.control.calendar import Floor
from tidecell.engine.engine import Engine
from tidecell.engine.state.dirty import take_all
from tidecell.engine.state.services import Census, Fleet
from tidecell.messages.events import Gauge
from tidecell.messages.forecasts import ForecastState
from tidecell.messages.inputs import ReplicaSample, Sampled
from tidecell.messages.latencies import LONGEST_POOLED
from tidecell.messages.reasons import Reason
from tidecell.policies import idleness, rollouts
from tidecell.policies.canary import Evidence
from tidecell.policies.scaling import (
    PERIOD,
    Autoscaler,
    Standing,
    planner_class,
    prepare_to_forecast,
)
from tidecell.specs.quantities import plural

_REPEAT_NOTES_AFTER = 600.0
_SIMILAR_LOAD = 0.8
_FIRST_METRICS = 90.0  # After its first replica is ready.


@dataclass(slots=True)
class Watch:
    """What is known of one service's load. None of it is stored, but for the forecast."""

    scaler: Autoscaler
    gauge: Gauge | None = None  # The last that was told.
    sample: Sampled | None = None
    sampled_at: float = -inf
    peak: float | None = None  # Of the samples since that gauge.
    worst: float | None = None  # Their highest p99.
    # A quiet service has a p99 only in some samples, so the latest stands until the next is due.
    p99: float | None = None
    p99_until: float = -inf
    evidence: Evidence = field(default_factory=Evidence)
    quotas: dict[str, float] = field(default_factory=dict)
    notes: dict[str, float] = field(default_factory=dict)  # When each kind was last told.
    observed: int | None = None
    expects_metrics_by: float = inf
    wake_at: float = inf

    def lacks_metrics(self, now: float) -> bool:
        never_came = self.scaler.silent_from() == -inf and now >= self.expects_metrics_by
        return never_came or self.scaler.has_fallen_silent(now)


class Steering:
    """Takes each service's samples, and sets the sizes that the policies ask for."""

    def __init__(self, forecasts: dict[int, ForecastState], epoch: float) -> None:
        self._epoch = epoch
        self.watches = {id_: Watch(Autoscaler(state)) for id_, state in forecasts.items()}
        self.wake_at = inf

    def watch(self, service: int) -> Watch:
        if service not in self.watches:
            self.watches[service] = Watch(Autoscaler())
        return self.watches[service]

    def train(self, fleet: Fleet, state: ForecastState) -> None:
        self.watch(fleet.record.id).scaler.planner = planner_class()(state)

    def forecasts(self) -> dict[int, ForecastState]:
        planners = ((id_, watch.scaler.planner) for id_, watch in self.watches.items())
        return {id_: planner.state() for id_, planner in planners if planner}

    def latest(self, engine: Engine) -> dict[int, Sampled]:
        """Each service's last sample, if that is recent."""
        since = engine.outbox.now - 2 * engine.cluster.settings.sample_every
        return {
            id_: w.sample for id_, w in self.watches.items() if w.sample and w.sampled_at >= since
        }

    def sampled(self, engine: Engine, sample: Sampled) -> None:
        fleet, outbox = engine.cluster.fleets.get(sample.service), engine.outbox
        if not fleet or fleet.record.deleted:
            return
        record, watch, total = fleet.record, self.watch(sample.service), fleet.census()[0]
        watch.sample, watch.quotas = sample, {each.attempt: each.quota for each in sample.replicas}
        watch.sampled_at, fleet.busyness = outbox.now, idleness.busyness_of(sample.replicas)
        if sample.load is not None:
            watch.peak = max(watch.peak or 0.0, sample.load)
        if sample.p99 is not None:
            watch.worst, watch.p99 = max(watch.worst or 0.0, sample.p99), sample.p99
            watch.p99_until = outbox.now + LONGEST_POOLED + 2 * engine.cluster.settings.sample_every
        if sample.fault:
            self._note(engine, fleet, Reason("unreadable_metrics", sample.fault))
        standing = Standing(
            record.size, total.ready, total.mean_speed, record.start_time, self._epoch
        )
        note = watch.scaler.observe(outbox.now, sample, fleet.service, standing)
        if note and fleet.service.scales_itself:
            self._note(engine, fleet, note)
        by_revision: dict[int, list[ReplicaSample]] = {}
        for each in sample.replicas if record.rollout else ():
            replica = engine.cluster.attempts.get(each.attempt)
            if replica and (member := replica.workload.record.member):
                by_revision.setdefault(member.revision, []).append(each)
        if record.rollout and watch.evidence.candidate != record.rollout.candidate:
            watch.evidence = Evidence(record.rollout.candidate)
        if reason := rollouts.judge(record, by_revision, watch.evidence):
            _tell_rollout(engine, fleet, reason)
        outbox.steer(fleet)

    def steer(self, engine: Engine, floors: dict[int, Floor]) -> None:
        fleets, outbox = engine.cluster.fleets, engine.outbox
        if self.wake_at <= outbox.now:
            for id_, watch in self.watches.items():
                if watch.wake_at <= outbox.now and id_ in fleets:
                    outbox.steer(fleets[id_])
        if not outbox.unsteered:
            return
        for fleet in take_all(outbox.unsteered):
            if fleet.record.deleted:
                self.watches.pop(fleet.record.id, None)
            else:
                self._steer(engine, fleet, floors.get(fleet.record.id))
        self.wake_at = min((watch.wake_at for watch in self.watches.values()), default=inf)

    def gauge(self, engine: Engine, fleet: Fleet, total: Census) -> Gauge:
        now, watch = engine.outbox.now, self.watches.get(fleet.record.id) or Watch(Autoscaler())
        sample = None if watch.scaler.has_fallen_silent(now) else watch.sample
        declared = fleet.service.load_for_one()
        speed = 1.0 if fleet.service.scales_on_sessions else total.mean_speed
        return Gauge(
            time=now,
            workload=fleet.record.id,
            load=sample.load if sample else None,
            forecast=watch.scaler.expected(now) if sample else None,
            capacity=declared * speed if declared else watch.scaler.capacity,
            p99=watch.p99 if sample and now <= watch.p99_until else None,
            wanted=fleet.record.wanted,
            booked=0,
            running=total.placed,
            ready=total.ready,
        )

    def _steer(self, engine: Engine, fleet: Fleet, floor: Floor | None) -> None:
        record, watch, now = fleet.record, self.watch(fleet.record.id), engine.outbox.now
        total, each = fleet.census()
        if not watch.scaler.planner:
            prepare_to_forecast(fleet.service)
        if total.ready and fleet.service.scales_itself:
            watch.expects_metrics_by = min(watch.expects_metrics_by, now + _FIRST_METRICS)
        self._resize(engine, fleet, total, floor)
        while not engine.cluster.paused and (reason := rollouts.advance(record, each, now)):
            _tell_rollout(engine, fleet, reason)
        early = floor is not None and now < floor.start
        wanted = rollouts.allot(record, each, idle=record.wanted - record.size if early else 0)
        for revision in record.revisions:
            if revision.wanted != wanted[revision.number]:
                revision.wanted = wanted[revision.number]
                engine.dirty.reconcile(fleet)
        watch.wake_at = watch.scaler.next_change(now, record.size)
        if watch.expects_metrics_by > now:
            watch.wake_at = min(watch.wake_at, watch.expects_metrics_by)
        if not engine.cluster.paused:
            watch.wake_at = min(watch.wake_at, rollouts.next_step_at(record))
        # Report only once the engine has reconciled the service, which steers it again.
        if fleet not in engine.dirty.fleets:
            _forget_revisions(fleet, each)
            self._report(engine, fleet, total, floor)

    def _resize(self, engine: Engine, fleet: Fleet, total: Census, floor: Floor | None) -> None:
        record, outbox, watch = fleet.record, engine.outbox, self.watch(fleet.record.id)
        proposal = watch.scaler.size(outbox.now, fleet.service)
        if fleet.service.sessions and fleet.service.scales_itself:
            for_spares = watch.scaler.size_with_spares(outbox.now, fleet.service, total.hosts)
            if for_spares[0] > (proposal[0] if proposal else record.size):
                proposal = for_spares
        if fleet.service.scales_itself and proposal:
            size, reason = proposal
            if fleet.queue.pool.spec.mode != "observe":
                if size != record.size:
                    record.size, record.reason = size, reason
                    outbox.store_service(fleet)
            elif size != (record.size if watch.observed is None else watch.observed):
                message = f"scaling would give it {plural(size, 'replica')}: {reason}"
                outbox.tell_of(
                    fleet, "observed", Reason("would_scale", message, {"replicas": size})
                )
                watch.observed = size
        elif fleet.service.scales_itself and watch.lacks_metrics(outbox.now):
            self._note(engine, fleet, Reason("no_metrics", "its metrics are missing"))
        wanted, why = record.size, record.reason
        if floor and floor.replicas > wanted:
            wanted = floor.replicas
            why = Reason("event", f"for {floor.title}", {"event": floor.event})
        if wanted > record.wanted or (wanted < record.wanted and not engine.cluster.paused):
            record.wanted = wanted
            outbox.tell_of(fleet, "scaled", why)

    def _report(self, engine: Engine, fleet: Fleet, total: Census, floor: Floor | None) -> None:
        record, outbox, watch = fleet.record, engine.outbox, self.watch(fleet.record.id)
        gauge, last = self.gauge(engine, fleet, total), watch.gauge
        gauge.booked = floor.replicas if floor else 0
        if last and total.ready >= record.wanted > (last.ready or 0):
            outbox.tell_of(fleet, "ready")
        waiting = total.members - total.placed
        short = bool(waiting or (total.loans and not fleet.service.loans_only))
        if short != record.short:
            record.short = short
            outbox.store_service(fleet)
            if short:
                _tell_shortfall(engine, fleet, total)
        # A gauge holds until the next, so a peak that is told late would be put in the wrong time.
        loads = (gauge.load or 0.0, (last and last.load) or 0.0)
        has_moved = min(loads) < _SIMILAR_LOAD * max(loads) and watch.peak is not None
        target, has_news = fleet.service.slo.p99 or inf, (watch.peak, watch.worst) != (None, None)
        is_slow = None if gauge.p99 is None else gauge.p99 > target
        has_crossed = last and is_slow not in (None, (last.p99 or 0.0) > target)
        if (
            not last
            or has_moved
            or has_crossed
            or _counts_of(gauge) != _counts_of(last)
            or (has_news and outbox.now >= last.time + PERIOD - 1)
        ):
            load = gauge.load if has_moved or watch.peak is None else watch.peak
            p99 = gauge.p99 if has_crossed or watch.worst is None else watch.worst
            watch.gauge, watch.peak, watch.worst = replace(gauge, load=load, p99=p99), None, None
            outbox.events.append(watch.gauge)

    def _note(self, engine: Engine, fleet: Fleet, reason: Reason) -> None:
        notes, now = self.watch(fleet.record.id).notes, engine.outbox.now
        if now >= notes.get(reason.code, -inf) + _REPEAT_NOTES_AFTER:
            notes[reason.code] = now
            engine.outbox.tell_of(fleet, "held", reason)


def _counts_of(gauge: Gauge) -> object:
    """What calls for a new gauge as soon as it changes."""
    return gauge.wanted, gauge.booked, gauge.running, gauge.ready, gauge.load is None


def _forget_revisions(fleet: Fleet, each: dict[int, Census]) -> None:
    record = fleet.record
    used = {record.stable, rollouts.newest(record).number}
    used |= {member.revision for member in fleet.leaving.values()}
    record.revisions = [r for r in record.revisions if r.number in used or each[r.number].members]


def _tell_rollout(engine: Engine, fleet: Fleet, reason: Reason) -> None:
    engine.outbox.tell_of(fleet, "rollout", reason)
    if reason.code == "rolled_back":
        engine.outbox.notice(replace(reason, message=f"{fleet}: {reason}"), alert=True)


def _tell_shortfall(engine: Engine, fleet: Fleet, total: Census) -> None:
    waiting = total.members - total.placed
    counts = {"on loan": total.loans, "waiting": waiting}
    parts = [f"{count:,} {state}" for state, count in counts.items() if count]
    message = f"of {plural(total.members, 'replica')} it has {' and '.join(parts)}"
    reason = Reason("short_of_seats", message, {"loans": total.loans, "waiting": waiting})
    engine.outbox.tell_of(fleet, "short", reason)
    if fleet.service.tier == "gold":
        text = f"gold service {fleet} is short of seats: {message}"
        engine.outbox.notice(replace(reason, message=text), alert=True)
