"""Listing the workloads that are in another's way, the largest first."""

from collections import Counter
from collections.abc import Iterable

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import node_of
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.reasons import Blocker

MAX_NAMED = 5  # In one sentence.

_MAX_BLOCKERS = 20


def names_of(workloads: list[Workload]) -> str:
    names = ", ".join(each.mention(each.record.job.name) for each in workloads[:MAX_NAMED])
    more = len(workloads) - MAX_NAMED
    return f"{names} and {more:,} more" if more > 0 else names


def blockers_of(workloads: Iterable[Workload]) -> list[Blocker]:
    """Each with the GPUs that it has, or else with those that it waits for."""
    return _listed({w: sum(r.demand.counted for r in w.replicas) or w.shape.gpu for w in workloads})


def blockers_among(replicas: Iterable[Replica]) -> list[Blocker]:
    """Their workloads, each with the GPUs of these replicas alone."""
    gpus = Counter[Workload]()
    for replica in dict.fromkeys(replicas):
        gpus[replica.workload] += replica.demand.counted
    return _listed(gpus)


def occupants_in_the_way(node_filter: NodeFilter) -> list[Replica]:
    """What runs on the emptiest of the nodes that a borrower may use, and would need cleared."""
    shape, found = node_filter.workload.shape, list[Replica]()
    offers = sorted(node_filter.offers(full_too=True), key=lambda offer: -offer.room.gpu)
    for role in shape.roles:
        left = role.fewest
        for offer in offers:
            demand = offer.room.kind.model.demand(role.request)
            if not demand or not (room := offer.room.bare().count(demand)):
                continue
            for ordinal in offer.members:
                if left <= 0:
                    break
                taken = min(left, 1 if shape.strategy == "strict_spread" else room)
                node, left = node_of(offer.index.spaces[ordinal]), left - taken
                if node and offer.room.count(demand) < taken:
                    found += (*node.seats, *node.loans)
    return found


def _listed(gpus: dict[Workload, int]) -> list[Blocker]:
    totals, jobs = Counter[int](), {workload.public_id: workload.record.job for workload in gpus}
    for workload, gpu in gpus.items():
        totals[workload.public_id] += gpu
    largest = sorted(totals, key=lambda id_: (-totals[id_], id_))[:_MAX_BLOCKERS]
    return [
        Blocker(i, jobs[i].name, jobs[i].tenant, jobs[i].priority, totals[i] / WHOLE)
        for i in largest
    ]
