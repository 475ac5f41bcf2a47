"""The name service: a service's replicas, and the weight of each that is ready."""

from collections.abc import Mapping
from functools import cache, partial
from operator import attrgetter

from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Workload
from tidecell.messages.services import Member
from tidecell.messages.status import MemberStatus
from tidecell.policies import rollouts


def members_of(fleet: Fleet, quotas: Mapping[str, float]) -> list[MemberStatus]:
    revisions, protocol = fleet.record.revisions, fleet.record.protocol
    versions = {each.number: each.service.version for each in revisions}
    alike = {each.number for each in revisions if each.service.protocol == protocol}
    found, sums = [], dict.fromkeys(versions, 0.0)
    for workload, member in (fleet.members | fleet.leaving).items():
        status = _status(workload, member, versions[member.revision], quotas)
        status.weight *= member.revision in alike
        sums[member.revision] += status.weight
        found.append(status)
    factors = rollouts.factors(fleet.record, sums)
    rounded = cache(partial(round, ndigits=6))  # Rounding is slow, and most weights are equal.
    for status in found:
        status.weight = rounded(status.weight * factors[status.revision])
    return sorted(found, key=attrgetter("replica"))


def _status(
    workload: Workload, member: Member, version: str | None, quotas: Mapping[str, float]
) -> MemberStatus:
    """Its arguments are positional, since so many keywords would double the time for each."""
    who, sessions = (member.index, member.revision, version), len(member.sessions)
    if not (replica := next(iter(workload.replicas or workload.leaving), None)):
        return MemberStatus(*who, "waiting", None, None, [], False, None, 0.0, sessions)
    node, weight = replica.node, 0.0
    if workload.leaving:
        state = "draining"
    elif member.ready:
        state = "closing" if member.is_closing else "ready"
        size = replica.demand.gpu or replica.demand.cpu or WHOLE
        weight = size / WHOLE * node.model.speed * quotas.get(replica.attempt, 1.0)
    else:
        state = "unanswering" if member.was_ready else "warming"
    attempt, gpus = replica.attempt or None, list(replica.gpus())
    on_loan = not replica.cell and replica in workload.replicas
    return MemberStatus(
        *who, state, attempt, node.name, gpus, on_loan, replica.address, weight, sessions
    )
