"""Lending services' idle CPU and memory, and taking them back before anyone runs short."""

from tidecell.control.watching import Measured, NodeWatch
from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import colocation
from tidecell.engine.state import harvest
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.signals import NodeSignals
from tidecell.policies.restraint import cpu_quota
from tidecell.policies.slack import WINDOW, Trend
from tidecell.specs.quantities import format_resource, format_seconds, format_size

# Loans are called back after this many samples over the offer. CPU waits, as it can be throttled.
_PATIENCE = {"cpu": 60, "memory": 1}
_SAMPLES_TO_LEARN = 10  # No loan is called back until a node has this many samples.
_QUOTA_STEP = 0.05  # Of a loan's booking.
_RESERVE, _TIGHT = 0.05, 0.25  # Of a node's memory.
_SAMPLES_AHEAD = 12


def lend(engine: Engine, node: Node, watch: NodeWatch, measured: Measured, allowed: bool) -> None:
    margin, unused = engine.cluster.settings.harvest_margin, {}
    # A platform admits by requests, so its loans must not come to depend on harvested room.
    allowed = allowed and not any(replica.workload.is_counted_by_platform for replica in node.loans)
    for replica in measured:
        cpu, memory = _lendable_part(replica) if allowed else (0, 0)
        unused[replica] = watch.replicas[replica.attempt].slack.lendable(cpu, memory, margin)
    older = (replica for replica in unused if (replica.launched_at or 0.0) < watch.began)
    if watch.samples < WINDOW and any(any(unused[replica]) for replica in older):
        # Its peaks before the restart are not known, so nothing more is lent for now.
        cpu, memory = harvest.overdraft_of(node)
        for replica, spare in unused.items():
            unused[replica] = min(cpu, spare[0]), min(memory, spare[1])
            cpu, memory = cpu - unused[replica][0], memory - unused[replica][1]
    colocation.offer(engine, node, unused)
    for resource, (name, patience) in enumerate(_PATIENCE.items()):
        owed, offered = harvest.overdraft_of(node)[resource], harvest.offered_on(node)[resource]
        watch.short[resource] = watch.short[resource] + 1 if owed > offered else 0
        due = watch.short[resource] >= patience and watch.samples > _SAMPLES_TO_LEARN
        if due and not engine.cluster.paused:
            message = (
                f"services on {node.name} can now spare {format_resource(name, offered)}, "
                f"and {format_resource(name, owed)} was lent"
            )
            facts: Facts = {"resource": name, "node": node.name}
            colocation.call_back_harvest(engine, node, resource, Reason("harvest", message, facts))


def quotas_of(engine: Engine, node: Node, watch: NodeWatch) -> dict[str, float]:
    """CPU quotas by attempt, which throttle all loans alike when services need lent CPU back."""
    margin, watches = engine.cluster.settings.harvest_margin, watch.replicas
    idle = sum(
        watches[replica.attempt].slack.idle_cpu(_lendable_part(replica)[0], margin)
        for replica in node.replicas()
        if replica.attempt in watches
    )
    loans = [r for r in node.loans if r.attempt and r.workload.is_batch and r.demand.cpu]
    if (short := harvest.overdraft_of(node)[0] - idle) <= 0 or not loans:
        return {}
    kept = (1 - short / sum(loan.demand.cpu for loan in loans)) // _QUOTA_STEP * _QUOTA_STEP
    return {r.attempt: cpu_quota(kept * r.demand.cpu / WHOLE) for r in loans}


def memory_hog(
    engine: Engine, watch: NodeWatch, signals: NodeSignals, measured: Measured
) -> tuple[Workload, Reason] | None:
    """The job to move, if the node's memory is about to run out under a service."""
    total, available = signals.memory_total, signals.memory_available
    slope = watch.available.slope()
    if not total or available is None or slope is None or available > _TIGHT * total:
        return None
    horizon = _SAMPLES_AHEAD * engine.cluster.settings.sample_every
    if not watch.available.is_falling() or available + slope * horizon > _RESERVE * total:
        return None
    threats, leaks, bounded = dict[Workload, float](), dict[Workload, float](), 0.0
    over = dict[Workload, float]()
    for replica, each in measured.items():
        used, booked = each.memory or 0, replica.demand.memory
        growth = max(0.0, watch.replicas[replica.attempt].memory.slope() or 0.0) * horizon
        # Growth beyond a memory limit is no threat, since the kernel kills the job first.
        limit = replica.role.request.memory
        beyond = max(0.0, used + growth - booked)
        excess = beyond if limit and signals.can_limit_memory else 0.0
        bounded += min(growth, excess)
        if replica.workload.is_batch:
            threats[replica.workload] = threats.get(replica.workload, 0.0) + used + growth
            leaks[replica.workload] = leaks.get(replica.workload, 0.0) + max(0.0, growth - excess)
            over[replica.workload] = over.get(replica.workload, 0.0) + beyond - excess
    # Jobs that are over their bookings go first. Among them it is the one that is taking the
    # memory, or else the one that is furthest over.
    far_over = {job: amount for job, amount in over.items() if amount >= _RESERVE * total / 5}
    ranks = far_over or threats
    leaks = {job: leaks[job] for job in ranks}
    by = leaks if 2 * max(leaks.values(), default=0.0) > -slope * horizon else ranks
    hog = max(by, key=by.__getitem__, default=None)
    safe = available + slope * horizon + bounded > _RESERVE * total
    if safe or not hog or threats[hog] < _RESERVE * total / 5:
        return None
    watch.available = Trend()
    left = available / -slope
    message = (
        f"{signals.node} has {format_size(available >> 20 << 20)} of memory left beside its "
        f"services, which would last {format_seconds(left)}"
    )
    return hog, Reason("memory_trend", message, {"available": available, "seconds": round(left, 1)})


def _lendable_part(replica: Replica) -> harvest.Amounts:
    fleet, (cpu, memory, *_) = replica.workload.fleet, replica.demand.amounts
    if not (fleet and fleet.service.harvest and replica.cell):
        return 0, 0
    return (0 if fleet.service.whole_cores else cpu), memory
