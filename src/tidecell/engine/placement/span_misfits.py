"""Saying, with numbers, why a workload does not fit even by spanning cells (rule 13)."""

from collections.abc import Iterator
from operator import add

from tidecell.engine.placement.misfits import misfit
from tidecell.engine.placement.search import Offer, Search
from tidecell.engine.state.capacity import CLOSED, UNUSED, CardUse, Room
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.workloads import Wanted, Workload
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import plural


def has_cells_to_span(workload: Workload) -> bool:
    """Whether some commons that is open to it has several cells that could share a node."""
    return workload.queue.pool.has_small_cells and any(
        sum(len(cells) for kind, cells in commons.kinds.items() if kind in model.kinds[:-1]) > 1
        for commons in workload.queue.chain
        for model in commons.pool.stocks
    )


def span_misfit(workload: Workload, stuck: Wanted, where: str, bare: bool) -> Reason:
    """`stuck` are the replicas for which a search found no place."""
    shape, offers = workload.shape, list(_pooled(workload, bare))
    alone = [shape.minimum] if shape.together else [((r, 0),) for r in shape.roles if r.fewest]
    if not all(Search(shape, offers).run(wanted) for wanted in alone):
        return misfit(shape, offers, where, "node", bare)
    wanted, code = len(shape.minimum), "never_fits" if bare else "no_room"
    most = wanted - len(stuck)
    if most:
        message = f"it needs {plural(wanted, 'replica')}, and there is "
        message += f"{'only ever ' if bare else ''}room for {most} in {where}"
    else:
        message = f"there is room in {where}, but not in cells that can be bound together"
        message += " on a node that it may use"
    return Reason(code, message, {"replicas": wanted, "largest": most})


def _pooled(workload: Workload, bare: bool) -> Iterator[Offer]:
    """Its whole nodes, and each commons' smaller cells as if they were on one more."""
    for commons in workload.queue.chain:
        small: dict[Model, list[Room]] = {}
        empty = {kind.empty: members for kind, members in commons.kinds.items()}
        for room, members in (empty if bare else commons.index.groups).items():
            if room.kind is room.kind.model.whole:
                yield Offer(room, members, commons.index, 0)
            elif room.blocked != CLOSED:
                small.setdefault(room.kind.model, []).extend([room] * len(members))
        for model, rooms in small.items():
            yield Offer(_side_by_side(model, rooms), [0], commons.index, 0)


def _side_by_side(model: Model, rooms: list[Room]) -> Room:
    """One node's worth of the emptiest rooms, as a single one."""
    cards: tuple[CardUse, ...] = ()
    blocked, free = 0, (0,) * len(model.capacity)
    for room in sorted(rooms, key=lambda each: -each.gpu):
        if len(cards) + len(room.cards) <= model.gpus:
            blocked |= room.blocked << len(cards)
            cards, free = (*cards, *room.cards), tuple(map(add, free, room.free))
    blocked |= model.whole.mask & -1 << len(cards)
    return model.whole.room((*cards, *[UNUSED] * (model.gpus - len(cards))), free, blocked)
