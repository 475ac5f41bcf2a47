"""Refusing, at submission, what could never run (rule 13).

The real search is run on an empty copy of the pool's rooms, and of the tenant's cells if the
workload may not borrow. A request that has passed is remembered for its queue.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from tidecell.engine.placement import spanning
from tidecell.engine.placement.misfits import misfit
from tidecell.engine.placement.search import Offer, Search, would_fit
from tidecell.engine.placement.span_misfits import has_cells_to_span, span_misfit
from tidecell.engine.state.capacity import CLOSED
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import PRIORITIES, shape_of
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Workload, least_usage
from tidecell.messages.inputs import Submission
from tidecell.messages.reasons import Facts, QueueFullError, Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.specs import Job, Service
from tidecell.specs.base import DEFAULT_POOL
from tidecell.specs.errors import suggest
from tidecell.specs.quantities import format_resource, format_seconds

_MAX_REMEMBERED = 10_000


def admit(cluster: Cluster, submissions: Iterable[Submission], now: float) -> list[Workload]:
    """The workloads for some submissions, not yet in the cluster. Raises if any is refused."""
    admitted: dict[tuple[str, str], Workload] = {}
    ids: set[int] = set()
    added: dict[Tenant, int] = {}
    for each in submissions:
        job = each.job
        subject = ("Job", each.array or job.name)
        name = (job.tenant, job.name)
        if not each.guest:
            if other := cluster.names.get(name) or admitted.get(name):
                message = f"tenant {job.tenant} already has an unfinished job named {job.name}"
                raise RefusedError(Reason("name_taken", message, {"job": other.id}), subject)
            if cluster.fleets and "/".join(name) in map(str, cluster.fleets.values()):
                message = f"tenant {job.tenant} already has a service named {job.name}"
                raise RefusedError(Reason("name_taken", message), subject)
        if each.id in cluster.workloads or each.id in ids:
            raise RefusedError(Reason("id_taken", f"id {each.id} is in use"), subject)
        for needed in each.after:
            if needed not in cluster.workloads and needed not in ids:
                message = f"{job.name} runs after job {needed}, which does not come before it"
                raise RefusedError(Reason("unknown_job", message, {"job": needed}), subject)
        pool = pool_for(cluster, job, subject)
        record = WorkloadRecord(each.id, job, pool, now, each.after, waiting_since=now)
        record.array, record.array_index = each.array, each.array_index
        record.online, record.guest = each.online, each.guest
        record.priority_class, record.unrecallable = each.priority_class, each.unrecallable
        workload = Workload(record, shape_of(job, each.online), cluster.queue(job.tenant, pool))
        key = (workload.shape, workload.priority, workload.may_borrow, workload.online)
        if key not in workload.queue.admitted:
            if reason := never_fits(cluster, workload):
                reason.reword(f"{subject[1]} can never run: {reason}")
                raise RefusedError(reason, subject)
            if len(workload.queue.admitted) > _MAX_REMEMBERED:
                workload.queue.admitted.clear()
            workload.queue.admitted.add(key)
        admitted[name] = workload
        ids.add(each.id)
        for tenant in workload.queue.tenant.lineage[:-1] if each.counts_as else ():
            added[tenant] = added.get(tenant, 0) + each.counts_as
    _check_queues(cluster, added)
    return list(admitted.values())


def never_serves(cluster: Cluster, service: Service, pool: str, replicas: int) -> Reason | None:
    """Why so many replicas of a service could never run."""
    job = service.replica(replicas)
    record = WorkloadRecord(0, job, pool, 0.0, online=True)
    workload = Workload(record, shape_of(job, online=True), cluster.queue(job.tenant, pool))
    return never_fits(cluster, workload)


def never_fits(cluster: Cluster, workload: Workload) -> Reason | None:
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
    if reason := _unknown_level(workload) or _unfit(workload, seats=False):
        return reason
    job, lending = workload.record.job, cluster.settings.lending
    if not (workload.may_borrow and lending) and (reason := _unfit(workload, seats=True)):
        if not lending:
            why = "lending is off"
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


def why_no_loan(workload: Workload) -> str:
    """Why work that states no `borrow` gets no loan."""
    if why := workload.record.unrecallable:
        return f"{why}; borrow: true accepts being called back"
    grace = format_seconds(workload.record.job.grace)
    cap = format_seconds(workload.queue.pool.max_loan_grace)
    return f"its grace of {grace} is longer than a borrower's {cap}; borrow: true accepts that"


def fits_its_cells(workload: Workload, healthy: bool = False) -> bool:
    """Whether it would have seats if nothing ran. `healthy` leaves out closed and barred nodes."""
    if _unfit(workload, seats=True, healthy=healthy):
        return False
    if not (healthy and workload.is_constrained):
        return True
    shape, pool = workload.shape, workload.queue.pool
    usable = [n for n in pool.nodes if n.room.blocked != CLOSED and n.matches(shape.selector)]
    for constraint in dict.fromkeys(workload.constraints):
        wanted = tuple(
            w for w in shape.minimum if workload.constraints[w[0].position] is constraint
        )
        nodes = [node for node in usable if node.name not in constraint.barred]
        if constraint.quotas and sum(map(workload.quota_on, nodes)) < len(wanted):
            return False
        if wanted and not Search(shape, list(_bare_cells(workload, nodes))).run(wanted):
            return (
                bool(spanning.parts(workload)) and not spanning.search_bare(workload, nodes).stuck
            )
    return True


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


def _unknown_level(workload: Workload) -> Reason | None:
    pool, within = workload.queue.pool, workload.shape.within
    levels = {level for model in pool.stocks for level in model.level_sizes}
    levels |= {"rack"} if pool.racks else set()
    if within is None or within in levels or not pool.nodes:
        return None
    message = f"pool {pool.name} has no level {within!r}{suggest(within, levels)}"
    return Reason("unknown_level", message, {"level": within})


def _unfit(workload: Workload, seats: bool, healthy: bool = False) -> Reason | None:
    shape, queue = workload.shape, workload.queue
    nodes = queue.pool.matching(shape.selector) if shape.choosy else None
    if nodes and healthy:
        nodes = [node for node in nodes if node.room.blocked != CLOSED]
    if shape.selector and not nodes:
        labels = ", ".join(f"{key}={value}" for key, value in shape.selector)
        return Reason("no_such_labels", f"no node in pool {queue.pool.name} has {labels}")
    scopes = [nodes]
    if nodes and shape.within == "rack":
        racks: dict[str, list[Node]] = {}
        for node in nodes:
            if node.rack:
                racks.setdefault(node.rack, []).append(node)
        scopes = [*sorted(racks.values(), key=len, reverse=True)] or [[]]
    if seats and not queue.chain:
        return Reason(
            "never_fits",
            f"no cells in pool {queue.pool.name} are open to {queue.tenant}",
            {"largest": 0},
        )
    tried = []
    for scope in scopes:
        tried.append(list(_bare_cells(workload, scope) if seats else _bare_nodes(workload, scope)))
        if would_fit(shape, tried[-1]):
            return None
    if seats and has_cells_to_span(workload):
        stuck = min((spanning.search_bare(workload, scope).stuck for scope in scopes), key=len)
        spans = spanning.parts(workload) is not None
        if spans and not stuck:
            return None
        if stuck and (spans or nodes is None):
            return span_misfit(workload, stuck, f"the cells open to {queue.tenant}", bare=True)
    largest = max(tried, key=lambda offers: sum(o.room.gpu * len(o.members) for o in offers))
    where = f"the cells open to {queue.tenant}" if seats else f"pool {queue.pool.name}"
    return misfit(shape, largest, where, "cell" if seats else "node", bare=True)


def _bare_nodes(workload: Workload, nodes: list[Node] | None) -> Iterator[Offer]:
    pool = workload.queue.pool
    for model, stock in pool.stocks.items():
        members = (
            stock.ordinals if nodes is None else [n.ordinal for n in nodes if n.model is model]
        )
        if members:
            yield Offer(model.whole.empty, members, pool.indexes()[0], 0)


def _bare_cells(workload: Workload, nodes: list[Node] | None) -> Iterator[Offer]:
    """Its cells, empty. With `nodes`, only as many as are on those or could be bound there."""
    allowed = set(nodes or ())
    for commons in workload.queue.chain:
        for kind, members in commons.kinds.items():
            if nodes is not None:
                cells: list[Cell] = [commons.cells[ordinal] for ordinal in members]
                movable = [
                    n for n in nodes if n.model is kind.model and not any(c.fixed for c in n.cells)
                ]
                spreads = workload.shape.strategy == "strict_spread"
                per_node = 1 if spreads else kind.model.whole.width // kind.width
                most = len(movable) * per_node
                floating = [cell.ordinal for cell in cells if not cell.fixed][:most]
                members = [c.ordinal for c in cells if c.fixed and c.node in allowed] + floating
            if members:
                yield Offer(kind.empty, members, commons.index, 0, is_bare=True)


def _check_queues(cluster: Cluster, added: dict[Tenant, int]) -> None:
    for tenant, count in added.items():
        stated = tenant.spec.max_queued if tenant.spec else None
        most = cluster.settings.max_queued if stated is None else stated
        if tenant.waiting + count > most:
            facts: Facts = {"tenant": tenant.name, "max_queued": most}
            message = f"the queue of {tenant} holds at most {most:,} jobs"
            if count > most:
                raise RefusedError(Reason("too_many_jobs", f"{message}, not {count:,}", facts))
            message += f", and {tenant.waiting:,} wait"
            raise QueueFullError(Reason("queue_full", message, facts))
