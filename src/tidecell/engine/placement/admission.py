"""Refusing, at submission, what could never run (rule 13).

The real search is run on an empty copy of the pool's rooms, and of the tenant's cells if the
workload may not borrow. A request that has passed is remembered for its queue.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NoReturn

from tidecell.engine.placement.bare_fit import unfit
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.domains import NODE
from tidecell.engine.state.nodes import Pool
from tidecell.engine.state.requests import PRIORITIES, shape_of
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Workload, least_usage
from tidecell.messages.inputs import Submission
from tidecell.messages.reasons import Facts, QueueFullError, Reason, RefusedError
from tidecell.messages.records import Held, WorkloadRecord
from tidecell.specs import Job, Service
from tidecell.specs.base import DEFAULT_POOL
from tidecell.specs.errors import suggest
from tidecell.specs.quantities import format_resource, format_seconds

_MAX_REMEMBERED = 10_000


def admit(cluster: Cluster, submissions: Iterable[Submission], now: float) -> list[Workload]:
    """The workloads for some submissions, not yet in the cluster. Raises if any is refused."""
    admitted: dict[int, Workload] = {}
    names: dict[tuple[str, str], Workload] = {}
    added: dict[Tenant, int] = {}
    for each in submissions:
        id_, job = each.id, each.job
        name = tenant, own = job.tenant, job.name
        subject = ("Job", each.array or own)
        if not each.guest and (name in cluster.names or name in names or cluster.fleets):
            _check_name(cluster, name, names, subject)
        if id_ in cluster.workloads or id_ in admitted:
            raise RefusedError(Reason("id_taken", f"id {id_} is in use"), subject)
        for needed in each.after:
            if needed not in cluster.workloads and needed not in admitted:
                message = f"{own} runs after job {needed}, which does not come before it"
                raise RefusedError(Reason("unknown_job", message, {"job": needed}), subject)
        pool, online = pool_for(cluster, job, subject), each.online
        record = WorkloadRecord(
            id_, job, pool, now, each.after, each.array, each.array_index, online, waiting_since=now
        )
        record.expects = each.expects
        record.guest, record.priority_class = each.guest, each.priority_class
        record.unrecallable = each.unrecallable
        if job.segment:
            record.segment_level = lowest_level(cluster, job, pool)
        if job.delay:
            record.delayed_until = now + job.delay
        if job.hold:
            record.held = Held(job.owner or "")
        shape = shape_of(job, online, cluster.inner_levels, record.segment_level)
        workload = Workload(record, shape, cluster.queue(tenant, pool))
        check_fits(cluster, workload, subject)
        admitted[id_] = names[name] = workload
        for above in workload.queue.tenant.lineage[:-1] if each.counts_as else ():
            added[above] = added.get(above, 0) + each.counts_as
    for above, count in added.items():
        if above.waiting + count > above.max_queued:
            _refuse_queueing(above, count)
    return list(admitted.values())


def _check_name(
    cluster: Cluster,
    name: tuple[str, str],
    beside: dict[tuple[str, str], Workload],
    subject: tuple[str, str],
) -> None:
    tenant, own = name
    if other := cluster.names.get(name) or beside.get(name):
        message = f"tenant {tenant} already has an unfinished job named {own}"
        raise RefusedError(Reason("name_taken", message, {"job": other.id}), subject)
    if f"{tenant}/{own}" in map(str, cluster.fleets.values()):
        message = f"tenant {tenant} already has a service named {own}"
        raise RefusedError(Reason("name_taken", message), subject)


def check_fits(cluster: Cluster, workload: Workload, subject: tuple[str, str]) -> None:
    key = (workload.shape, workload.priority, workload.may_borrow, workload.online)
    if key not in workload.queue.admitted:
        if reason := never_fits(cluster, workload):
            reason.reword(f"{subject[1]} can never run: {reason}")
            raise RefusedError(reason, subject)
        if len(workload.queue.admitted) > _MAX_REMEMBERED:
            workload.queue.admitted.clear()
        workload.queue.admitted.add(key)


def lowest_level(cluster: Cluster, job: Job, pool: str) -> str:
    """Above the node, if the job has segments."""
    return "".join(cluster.pools[pool].domains.levels[-1:]) if job.segment else ""


def never_serves(cluster: Cluster, service: Service, pool: str, replicas: int) -> Reason | None:
    """Why so many replicas of a service could never run."""
    job = service.replica(replicas)
    record = WorkloadRecord(0, job, pool, 0.0, online=True)
    workload = Workload(record, shape_of(job, online=True), cluster.queue(job.tenant, pool))
    own, level = workload.queue.pool, service.spread_over
    if level and own.nodes:
        reason = _unknown_level(own, level) or _below_the_node(own, "spread_over", level)
        return reason or never_fits(cluster, workload, service)
    return never_fits(cluster, workload, service)


def never_fits(
    cluster: Cluster, workload: Workload, service: Service | None = None
) -> Reason | None:
    """Why it could not run even on an empty, healthy cluster."""
    shape, queue = workload.shape, workload.queue
    if workload.priority < queue.tenant.max_priority:
        highest = list(PRIORITIES)[queue.tenant.max_priority]
        message = f"the highest priority that {queue.tenant} may use is {highest}"
        return Reason("priority_not_allowed", message, {"max_priority": highest})
    for name in shape.datasets:
        if name not in cluster.caches.specs:
            message = f"there is no Dataset {name!r}{suggest(name, cluster.caches.specs)}"
            return Reason("unknown_dataset", message, {"dataset": name})
    if reason := _bad_layout(workload) or unfit(workload, seats=False):
        return reason
    job, lending = workload.record.job, cluster.settings.lending
    if not (workload.may_borrow and lending) and (reason := unfit(workload, seats=True)):
        if not lending:
            why = "lending is off"
        elif matches := (service.why_no_loan() if service else why_matches_bar_loans(workload)):
            why = f"it takes no loan, as {matches}"
        elif job.borrow is False:
            why = "it has borrow: false"
        elif not workload.takes_loans and not workload.waits_for_seats:
            why = f"it takes no loan, as {why_no_loan(workload)}"
        else:
            why = f"a {job.priority} job never starts on loan"
        reason.reword(f"{reason}, and {why}")
        return reason
    usage = least_usage(workload, shape.minimum) if workload.caps else Counter()
    for cap in workload.caps:
        for name, most in cap.amounts_in(cap.windows).items():
            if usage[name] > most:
                asked, allowed = format_resource(name, usage[name]), format_resource(name, most)
                message = f"it needs {asked}, and {cap.title} is {allowed}"
                return Reason("over_limit", message, {"resource": name, "largest": most})
    return None


def why_matches_bar_loans(workload: Workload) -> str | None:
    return workload.fleet.service.why_no_loan() if workload.fleet else None


def why_no_loan(workload: Workload) -> str:
    """Why work that states no `borrow` gets no loan."""
    if why := workload.record.unrecallable:
        return f"{why}; borrow: true accepts being called back"
    grace = format_seconds(workload.record.job.grace)
    cap = format_seconds(workload.queue.pool.max_loan_grace)
    return f"its grace of {grace} is longer than a borrower's {cap}; borrow: true accepts that"


def pool_for(cluster: Cluster, job: Job, subject: tuple[str, str]) -> str:
    pools = cluster.pools
    if job.pool in pools:
        return job.pool
    if job.pool is None:
        if len(pools) == 1:
            return next(iter(pools))
        owned = next((t.owned for t in cluster.tenant(job.tenant).lineage if t.owned), {})
        if len(owned) == 1:
            return next(iter(owned)).name
        if DEFAULT_POOL in pools:
            return DEFAULT_POOL
    wish = f"there is no pool {job.pool!r}" if job.pool else f"{subject[1]} needs a pool"
    message = f"{wish}{suggest(job.pool or '', pools)}" if pools else "there are no nodes"
    raise RefusedError(Reason("unknown_pool", message), subject)


def _bad_layout(workload: Workload) -> Reason | None:
    pool, shape = workload.queue.pool, workload.shape
    if not (pool.nodes and (shape.within or shape.segment)):
        return None
    if reason := _unknown_level(pool, shape.within) or _unknown_level(pool, shape.segment_within):
        return reason
    if shape.together and shape.strategy == "strict_spread":
        message = f"strict_spread needs several nodes, so not within: {shape.within}"
    elif not shape.segment:
        return None
    elif shape.together:
        message = "all its replicas share one node, so it has no segments"
    elif not workload.shape.segment_within:
        message = f"pool {pool.name} has no level above the node, such as racks, for its segments"
    else:
        return _below_the_node(pool, "segment_within", workload.shape.segment_within)
    return Reason("unknown_level", message)


def _unknown_level(pool: Pool, level: str | None) -> Reason | None:
    levels = {each for model in pool.stocks for each in model.level_sizes}.union(
        pool.domains.levels
    )
    if not level or level in levels:
        return None
    is_known = pool.domains.knows(level)
    hint = "; none of its nodes has a label for it" if is_known else suggest(level, levels)
    message = f"pool {pool.name} has no level {level!r}{hint}"
    return Reason("unknown_level", message, {"level": level})


def _below_the_node(pool: Pool, key: str, level: str) -> Reason | None:
    if level == NODE or level in pool.domains.levels:
        return None
    message = f"{key} is a node or a level above that, and a {level} is less"
    return Reason("unknown_level", message, {"level": level})


def _refuse_queueing(tenant: Tenant, count: int) -> NoReturn:
    most = tenant.max_queued
    facts: Facts = {"tenant": tenant.name, "max_queued": most}
    message = f"the queue of {tenant} holds at most {most:,} jobs"
    if count > most:
        raise RefusedError(Reason("too_many_jobs", f"{message}, not {count:,}", facts))
    raise QueueFullError(Reason("queue_full", f"{message}, and {tenant.waiting:,} wait", facts))
