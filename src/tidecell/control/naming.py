"""The name service: a service's replicas, and the weight of each that is ready."""

from collections.abc import Mapping

from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.services import Member
from tidecell.messages.status import MemberStatus
from tidecell.policies import rollouts


def members_of(fleet: Fleet, quotas: Mapping[str, float]) -> list[MemberStatus]:
    versions = {each.number: each.service.version for each in fleet.record.revisions}
    members = (fleet.members | fleet.leaving).items()
    found = [_status(workload, each, versions[each.revision], quotas) for workload, each in members]
    sums: dict[int, float] = dict.fromkeys((each.number for each in fleet.record.revisions), 0.0)
    protocol = fleet.record.protocol
    alike = {each.number for each in fleet.record.revisions if each.service.protocol == protocol}
    for status in found:
        status.weight *= status.revision in alike
        sums[status.revision] += status.weight
    factors = rollouts.factors(fleet.record, sums)
    for status in found:
        status.weight = round(status.weight * factors[status.revision], 6)
    return sorted(found, key=lambda status: status.replica)


def _status(
    workload: Workload, member: Member, version: str | None, quotas: Mapping[str, float]
) -> MemberStatus:
    replica = next(iter(workload.replicas or workload.leaving), None)
    weight = 0.0
    if not replica:
        state = "waiting"
    elif workload.leaving:
        state = "draining"
    elif member.ready:
        state = "closing" if member.is_closing else "ready"
        weight = _strength(replica) * quotas.get(replica.attempt, 1.0)
    else:
        state = "unanswering" if member.was_ready else "warming"
    return MemberStatus(
        replica=member.index,
        revision=member.revision,
        version=version,
        state=state,
        attempt=(replica.attempt or None) if replica else None,
        node=replica.node.name if replica else None,
        gpus=list(replica.gpus()) if replica else [],
        on_loan=bool(workload.loans),
        address=replica.address if replica else None,
        weight=weight,
        sessions=len(member.sessions),
    )


def _strength(replica: Replica) -> float:
    """Its size, in GPUs or else in CPUs, times its node's speed."""
    size = replica.demand.gpu or replica.demand.cpu or WHOLE
    return size / WHOLE * replica.node.model.speed
