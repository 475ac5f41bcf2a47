"""The name service: a service's replicas, and the weight of each that is ready."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter

from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.services import Member
from tidecell.messages.status import MemberStatus
from tidecell.policies import rollouts


def members_of(fleet: Fleet, quotas: Mapping[str, float]) -> list[MemberStatus]:
    """The statuses are shared with later answers, so must not be changed."""
    revisions, protocol = fleet.record.revisions, fleet.record.protocol
    versions = {each.number: each.service.version for each in revisions}
    alike = {each.number for each in revisions if each.service.protocol == protocol}
    weighed, sums = [], dict.fromkeys(versions, 0.0)
    for workload, member in (fleet.members | fleet.leaving).items():
        status, strength = fleet.listed.get(workload) or _status(workload, member)
        weight = strength * quotas.get(status.attempt or "", 1.0) * (status.revision in alike)
        sums[status.revision] += weight
        weighed.append((workload, status, strength, weight))
    factors, found = rollouts.factors(fleet.record, sums), []
    rounded = cache(partial(round, ndigits=6))  # Rounding is slow, and most weights are equal.
    for workload, status, strength, weight in weighed:
        version, final = versions[status.revision], rounded(weight * factors[status.revision])
        if status.weight == final and status.version == version:
            found.append(status)
            continue
        found.append(replace(status, version=version, weight=final))
        if strength:
            fleet.listed[workload] = found[-1], strength
    return sorted(found, key=attrgetter("replica"))


def check_listed(fleet: Fleet) -> None:
    """What is remembered of its members must be what would be found afresh."""
    remembered = members_of(fleet, {})
    fleet.listed.clear()
    assert remembered == members_of(fleet, {}), f"the name service of {fleet}"


def _status(workload: Workload, member: Member) -> tuple[MemberStatus, float]:
    """It has no version or weight yet. Only one that is ready has any strength."""
    replica = next(iter(workload.replicas or workload.leaving), None)
    strength = 0.0
    if not replica:
        state = "waiting"
    elif workload.leaving:
        state = "draining"
    elif member.ready:
        state, strength = "closing" if member.is_closing else "ready", _strength(replica)
    else:
        state = "unanswering" if member.was_ready else "warming"
    status = MemberStatus(
        replica=member.index,
        revision=member.revision,
        version=None,
        state=state,
        attempt=(replica.attempt or None) if replica else None,
        node=replica.node.name if replica else None,
        gpus=list(replica.gpus()) if replica else [],
        on_loan=bool(workload.loans),
        address=replica.address if replica else None,
        weight=0.0,
        sessions=len(member.sessions),
    )
    return status, strength


def _strength(replica: Replica) -> float:
    """Its size, in GPUs or else in CPUs, times its node's speed."""
    size = replica.demand.gpu or replica.demand.cpu or WHOLE
    return size / WHOLE * replica.node.model.speed
