"""Letting an array's jobs into the queue a few at a time, the lowest index first.

A job that is held, or waits for another, takes no turn.
"""

from collections.abc import Iterator
from heapq import heappop, heappush

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.array_turns import ArrayName, Turns
from tidecell.engine.state.dirty import take_all
from tidecell.engine.state.workloads import Workload


def turns_of(ctx: Context, workload: Workload) -> Turns:
    return ctx.cluster.arrays.setdefault(_name_of(workload), Turns())


def await_turn(ctx: Context, workload: Workload) -> None:
    turns = turns_of(ctx, workload)
    if workload.id not in turns.waiting:
        turns.waiting[workload.id] = workload
        heappush(turns.order, workload.id)
    ctx.dirty.review_array(_name_of(workload))


def take_turn(ctx: Context, workload: Workload) -> None:
    workload.record.has_turn = True
    turns_of(ctx, workload).taken.add(workload)


def leave(ctx: Context, workload: Workload) -> None:
    """It neither has a turn nor waits for one any more."""
    workload.record.has_turn = False
    if turns := ctx.cluster.arrays.get(_name_of(workload)):
        turns.taken.discard(workload)
        turns.waiting.pop(workload.id, None)
        ctx.dirty.review_array(_name_of(workload))


def give_turns(ctx: Context) -> Iterator[Workload]:
    """Yields the jobs whose turn has come."""
    for name in take_all(ctx.dirty.arrays):
        turns = ctx.cluster.arrays[name]
        while turns.order:
            if workload := turns.waiting.get(turns.order[0]):
                if len(turns.taken) >= (workload.record.job.array_limit or 0):
                    break
                del turns.waiting[workload.id]
                take_turn(ctx, workload)
                yield workload
            heappop(turns.order)
        if not (turns.taken or turns.waiting):
            del ctx.cluster.arrays[name]


def _name_of(workload: Workload) -> ArrayName:
    return workload.record.job.tenant, workload.record.array
