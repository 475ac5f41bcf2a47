"""Taking what a platform tells of each workload: its node constraints and its protection."""

from copy import copy
from functools import cache

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import queueing, stopping
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.node_constraints import NodeConstraint
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages import inputs
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Phase


def take(engine: Engine, told: inputs.SetTerms) -> None:
    known = engine.cluster.constraints
    _check(engine.cluster, told)
    known.enforce(engine.cluster.workloads.values())
    placed, changed = _placed_within_constraints(engine), False
    known.shifted = set()
    for number, constraint in told.constraints.items():
        if constraint is None:
            known.numbered.pop(number, None)
        else:
            changed |= number in known.numbered
            known.numbered.setdefault(number, NodeConstraint(known.tallies)).set(constraint)
    if recounted := known.tallies.take(told.tallies):
        constraints = (c for each in known.numbered.values() for c in each.spreading.constraints)
        changed |= any(each.tally in recounted for each in constraints)
    for id_, terms in told.workloads.items():
        if workload := engine.cluster.workloads.get(id_):
            known.unknown.pop(workload, None)
            changed |= bool(workload.budget) and not terms.budget
            changed |= workload.do_not_disrupt and not terms.do_not_disrupt
            workload.do_not_disrupt = terms.do_not_disrupt
            known.protect(workload, terms.budget)
            _assign(engine, workload, tuple([known.numbered[n] for n in terms.constraints]))
    for replica in placed:
        if (barring := _barring(replica)) and replica in replica.workload.replicas:
            message = f"it may no longer use {replica.node.name}: {barring.why}"
            reason = Reason("fenced_off", message, {"node": replica.node.name})
            stopping.lose(engine, replica, reason)
    if changed:
        for pool in engine.cluster.pools.values():
            engine.dirty.wake_pool(pool)


def carry_over(old: Cluster, engine: Engine) -> None:
    """Give a rebuilt engine the terms of the cluster that it was made from."""
    workloads, known = engine.cluster.workloads, engine.cluster.constraints
    known.tallies = old.constraints.tallies.copy()

    @cache
    def own(constraint: NodeConstraint) -> NodeConstraint:
        """A copy, so that what the new engine places is not counted in the old one."""
        constraint = copy(constraint)
        constraint.tallies = known.tallies
        return constraint

    known.numbered = {number: own(each) for number, each in old.constraints.numbered.items()}
    if known.in_force:
        known.shifted = {workloads[w.id] for w in old.constraints.shifted if w.id in workloads}
    for id_, was in old.workloads.items():
        if was.constraints or was.budget or was.held_by or was.do_not_disrupt:
            workloads[id_].held_by = was.held_by
            workloads[id_].do_not_disrupt = was.do_not_disrupt
            known.protect(workloads[id_], was.budget)
            _assign(engine, workloads[id_], tuple(map(own, was.constraints)))


def _check(cluster: Cluster, told: inputs.SetTerms) -> None:
    for id_, terms in told.workloads.items():
        workload = cluster.workloads.get(id_)
        if workload and (numbers := terms.constraints):
            known = all(told.constraints.get(n, n in cluster.constraints.numbered) for n in numbers)
            if not known or len(numbers) != len(workload.shape.roles):
                message = f"{workload} needs a known constraint for each role, not {numbers}"
                raise RefusedError(Reason("bad_terms", message))


def _placed_within_constraints(engine: Engine) -> list[Replica]:
    """The replicas that have yet to launch, and whose nodes are allowed to them so far.

    A pod with anti-affinity bars its own node once it is placed, which is no reason to leave it.
    """
    workloads = (w for w in engine.dirty.launches if w not in engine.cluster.constraints.shifted)
    replicas = (replica for workload in workloads for replica in workload.replicas)
    return [r for r in replicas if r.phase is Phase.PLACED and not _barring(r)]


def _barring(replica: Replica) -> NodeConstraint | None:
    constraints = replica.workload.constraints
    constraint = constraints[replica.role.position] if constraints else None
    return constraint if constraint and replica.node.name in constraint.barred else None


def _assign(engine: Engine, workload: Workload, constraints: tuple[NodeConstraint, ...]) -> None:
    if constraints != workload.constraints:
        workload.constraints = constraints
        queueing.retry(engine, workload)
