"""Who has hardware held for it, and who must leave that alone (rules 3 and 8).

Without holds, small jobs would take each GPU as it frees and a large one would never start. The
first blocked workload on some hardware becomes its *holder*. One that wants other nodes, by its
selector or its constraints, becomes a holder too. A holder stays one until it starts, unless a
higher priority or an older job of its tenant is blocked there. Those that come before it by fair
share may still take what is held, until it has long been first. From then on it gives way only
to a higher priority, and to those that have been first for longer.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from tidecell.engine.lifecycle import holding
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.holds import usable_hardware, waits_for_repairs
from tidecell.engine.state.queues import UNTRIED, Hardware, Holder, Lane, Queue, rank_of
from tidecell.engine.state.requests import is_no_larger
from tidecell.engine.state.workloads import Workload

_MAX_HOLDERS = 32  # For one commons or pool. Each costs a little whenever room opens there.


def holders_around(workload: Workload, seats: bool) -> Iterator[Holder]:
    queue = workload.queue
    if seats:
        return (holder for each in queue.top.queues for holder in each.holders.values())
    return iter(queue.pool.loan_holders.values())


def yields(
    holder: Workload,
    claimant: Workload,
    now: float,
    standing: Callable[[Queue], tuple[float, ...]] | None = None,
) -> bool:
    """Whether the claimant may have the cells that are held. A pass knows each `standing`."""
    if holder is claimant:
        return True
    own, theirs = rank_of(claimant, now), rank_of(holder, now)
    if own != theirs:
        return own < theirs
    if claimant.queue is not holder.queue:
        standing = standing or partial(Queue.standing, now=now)
        if (mine := standing(claimant.queue)) != (others := standing(holder.queue)):
            return mine < others
    return (claimant.age, claimant.id) < (holder.age, holder.id)


def lacks_holder(lane: Lane, workload: Workload, now: float) -> bool:
    """Whether it would be first for any cells that its lane could use."""
    if lane.hardware is None:
        request = workload.shape.minimum[0][0].request
        lane.hardware = [
            (commons, model)
            for commons in workload.queue.chain
            for model in dict.fromkeys(kind.model for kind in commons.kinds)
            if model.gpus or not request.gpu
            if model.gpu_model in request.models or not request.models
        ]
    return bool(_unclaimed(workload, lane.hardware, True, now))


def elect(ctx: Context, workload: Workload, seats: bool) -> Holder | None:
    """Make a blocked workload the holder of all the hardware for which it is first, if any."""
    queue, record = workload.queue, workload.record
    holders = queue.holders if seats else queue.pool.loan_holders
    holder = holders.get(workload)
    if record.job.max_wait == 0 or record.kept_off:
        return None
    usable = usable_hardware(workload) if seats else _usable_nodes(workload)
    hardware = _unclaimed(workload, usable, seats, ctx.now)
    is_senior = workload.has_long_been_first(ctx.now)
    if holder:
        holder.is_senior = is_senior
    if holder and holder.seen != UNTRIED and hardware == holder.claimed:
        return holder
    if hardware and seats and waits_for_repairs(workload):
        queue.pool.waiting_on_hardware[queue.top], hardware = None, set()
        if workload.line and workload.line.lane:
            workload.line.lane.on_hardware = queue.on_hardware = True
    if not hardware or not (holder or _is_worth_adding(workload, hardware, seats)):
        if holder:
            holding.release(ctx, holder)
        return None
    if not holder:
        holder = holders[workload] = Holder(workload, seats, is_senior=is_senior)
    if hardware != holder.claimed:
        holder.claimed, holder.chosen_at = hardware, None
    holder.is_partial = len(hardware) < len(set(usable))
    return holder


def take_over(ctx: Context, holder: Holder) -> None:
    """It has places to hold, so those that held the same hardware for lesser claims give way."""
    holding.give_up(ctx, holder, holder.hardware - holder.claimed)
    holder.hardware = set(holder.claimed)
    for other in displaced_by(holder, ctx.now):
        holding.release(ctx, other)


def displaced_by(holder: Holder, now: float) -> list[Holder]:
    workload = holder.workload
    return [
        other
        for other in holders_around(workload, holder.seats)
        if not other.hardware.isdisjoint(holder.claimed)
        and other is not holder
        and _covers(workload, other.workload)
        and _comes_before(workload, other.workload, now)
    ]


def outranked_by(holder: Holder, now: float) -> list[Holder]:
    """Those that stay holders, as they may use other nodes too, but must give it those it picks."""
    workload = holder.workload
    if not workload.has_long_been_first(now):
        return []
    return [
        other
        for other in holders_around(workload, holder.seats)
        if other.places
        and not other.hardware.isdisjoint(holder.claimed)
        and not _covers(workload, other.workload)
        and _comes_before(workload, other.workload, now)
    ]


def _unclaimed(
    workload: Workload, hardware: Iterable[Hardware], seats: bool, now: float
) -> set[Hardware]:
    left = set(hardware)
    for other in holders_around(workload, seats):
        holder = other.workload
        if holder is workload or left.isdisjoint(other.hardware):
            continue
        if _covers(holder, workload) and not _comes_before(workload, holder, now):
            left -= other.hardware
    return left


def _is_worth_adding(workload: Workload, hardware: set[Hardware], seats: bool) -> bool:
    """Not if a smaller request ahead of it has found that waiting would not help."""
    lane, rivals = workload.line and workload.line.lane, 0
    for other in holders_around(workload, seats):
        line = other.workload.line
        is_ahead = line and line.lane is lane and line.head.age <= workload.age
        if is_ahead and not other.hardware and is_no_larger(other.workload.shape, workload.shape):
            return False
        rivals += not other.claimed.isdisjoint(hardware)
    return rivals < _MAX_HOLDERS


def _usable_nodes(workload: Workload) -> list[Hardware]:
    pool, requests = workload.queue.pool, [r.request for r in workload.shape.roles if r.fewest]
    return [
        (pool, model)
        for model in pool.stocks
        if any((d := model.demand(r)) and model.whole.empty.count(d) for r in requests)
    ]


def _covers(holder: Workload, other: Workload) -> bool:
    """Whether the holder may use every node that the other may."""
    if holder.is_constrained and holder.constraints != other.constraints:
        return False
    return not holder.shape.selector or set(holder.shape.selector) <= set(other.shape.selector)


def _comes_before(claimant: Workload, holder: Workload, now: float) -> bool:
    """Fair share is left out, since it swings too often for any hold to be met."""
    own, theirs = rank_of(claimant, now), rank_of(holder, now)
    if own != theirs or claimant.queue is not holder.queue:
        return own < theirs
    return (claimant.age, claimant.id) < (holder.age, holder.id)
