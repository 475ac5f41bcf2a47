"""The state for one configuration: its nodes, tenants and commons, and the workloads in them."""

from collections import Counter
from itertools import islice

from tidecell import specs
from tidecell.engine.state.array_turns import ArrayName, Turns
from tidecell.engine.state.bookings import Moment
from tidecell.engine.state.capacity import CellKind
from tidecell.engine.state.cells import Commons
from tidecell.engine.state.datasets import Caches
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.node_constraints import NodeConstraints
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.ownership.division import Division, Holding
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.traffic import Traffic
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.reasons import Facts, Reason, RefusedError
from tidecell.messages.records import Conditions
from tidecell.specs import Configuration
from tidecell.specs.errors import suggest
from tidecell.specs.quantities import format_resource


class Cluster:
    """The root of the engine's state. Building one raises RefusedError for a bad configuration."""

    def __init__(self, configuration: Configuration, conditions: Conditions) -> None:
        self.configuration = configuration
        self.settings = configuration.settings
        self.levels, self.inner_levels = configuration.levels(), configuration.inner_levels()
        self.paused = conditions.paused
        self.over_budget = frozenset(conditions.over_budget)
        self.pools: dict[str, Pool] = {}
        self.nodes: dict[str, Node] = {}
        self.root = Tenant("", None, None, self.settings)
        self.tenants: dict[str, Tenant] = {}
        self.workloads: dict[int, Workload] = {}
        self.names: dict[tuple[str, str], Workload] = {}
        self.attempts: dict[str, Replica] = {}
        self.arrays: dict[ArrayName, Turns] = {}  # Those that have a limit.
        self.fleets: dict[int, Fleet] = {}
        self.constraints = NodeConstraints()
        self.moments: list[Moment] = []  # The times at which the bookings differ.
        self._queues: dict[tuple[str, str], Queue] = {}
        self._declared = configuration.granted_tenants()
        self._add_nodes()
        for name in self._declared:
            self.tenant(name)
        division = Division(self.root, self.pools, self.nodes, conditions, configuration.implied)
        self.allotment = division.allotment
        newest_first = [self.tenants[name] for name in reversed(self._declared)]
        for owner in (self.root, *newest_first):
            if owner in division.kept:
                self._add_commons(owner, division.kept[owner])
        for commons in self.all_commons():
            above = (t.commons.get(commons.pool) for t in reversed(commons.owner.lineage))
            commons.top = next(filter(None, above))
        self._recall_replacements(division, conditions.replacements)
        self._add_caps()
        self.timed_caps = self._add_windows()
        self.traffic = Traffic((), self.settings.heavy_traffic)
        self.caches = Caches(configuration.datasets, self.nodes, conditions)

    def tenant(self, name: str) -> Tenant:
        """The tenant of that name, made if it was never declared."""
        tenant = self.tenants.get(name)
        if tenant is None:
            above = name.rpartition("/")[0]
            parent = self.tenant(above) if above else self.root
            spec = self._declared.get(name)
            tenant = self.tenants[name] = Tenant(name, parent, spec, self.settings)
        return tenant

    def queue(self, tenant_name: str, pool_name: str) -> Queue:
        queue = self._queues.get((tenant_name, pool_name))
        if queue is None:
            tenant, pool = self.tenant(tenant_name), self.pools[pool_name]
            queue = Queue(tenant, pool, self.settings.usage_half_life)
            self._queues[tenant_name, pool_name] = tenant.queues[pool] = queue
        return queue

    def mark(self) -> tuple[int, int]:
        return len(self.tenants), len(self._queues)

    def roll_back(self, mark: tuple[int, int]) -> None:
        """Checking a request makes its tenant and queue, which a refusal must not leave behind."""
        tenants, queues = mark
        while len(self._queues) > queues:
            self._queues.popitem()[1].drop()
        while len(self.tenants) > tenants:
            tenant = self.tenants.popitem()[1]
            tenant.lineage[1].children.remove(tenant)

    def add_nodes(self, configuration: Configuration) -> list[Node]:
        """Take a configuration that differs only by further nodes. They are the root's."""
        joined = dict(islice(configuration.nodes.items(), len(self.nodes), None))
        self.configuration = configuration
        for name, spec in joined.items():
            pool = self.pools[spec.pool]
            model = next(model for model in pool.stocks if model.name == spec.type)
            node = self.nodes[name] = pool.add_node(name, spec, model)
            self.root.commons[pool].add_node(node)
            _add_owned(self.root, pool, Counter([model.whole]))
        for pool in dict.fromkeys(self.pools[spec.pool] for spec in joined.values()):
            self._rescale(pool)
        return [self.nodes[name] for name in joined]

    def _rescale(self, pool: Pool) -> None:
        """Bring up to date all that is measured against the size of a pool."""
        pool.mix.forget_scores()
        self.root.commons[pool].renumber()
        for queue in (each for each in self._queues.values() if each.pool is pool):
            queue.rescale()
        if ceiling := pool.ceiling:
            amounts = self._ceiling_of(pool)
            ceiling.windows = dict.fromkeys(ceiling.windows, amounts)
            if not ceiling.windows:
                ceiling.usual = ceiling.amounts = amounts

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            message = f"there is no node {name!r}{suggest(name, self.nodes)}"
            raise RefusedError(Reason("unknown_node", message, {"node": name}))
        return self.nodes[name]

    def holding_back(self, workload: Workload) -> Tenant | None:
        """The tenant whose spent budget keeps it out of the queue."""
        is_new = workload.record.started_at is None and not workload.replicas
        if not (self.over_budget and is_new and workload.is_batch):
            return None
        return next((t for t in workload.queue.tenant.lineage if t.name in self.over_budget), None)

    def all_commons(self) -> list[Commons]:
        return [c for tenant in self.root.subtree() for c in tenant.commons.values()]

    def _add_nodes(self) -> None:
        configuration = self.configuration
        models = {name: Model(spec) for name, spec in configuration.node_types.items()}
        terms = configuration.settings, self.levels
        self.pools = {name: Pool(spec, *terms) for name, spec in configuration.pools.items()}
        for name, spec in configuration.nodes.items():
            if spec.pool not in self.pools:
                self.pools[spec.pool] = Pool(specs.Pool(name=spec.pool), *terms)
            self.nodes[name] = self.pools[spec.pool].add_node(name, spec, models[spec.type])

    def _add_commons(self, owner: Tenant, holding: Holding) -> None:
        def commons_in(pool: Pool) -> Commons:
            if pool not in owner.commons:
                owner.commons[pool] = Commons(owner, pool)
            return owner.commons[pool]

        for node in sorted(holding.fixed, key=lambda node: node.ordinal):
            commons_in(node.pool).add_cell(node.model.whole).fix_to(node)
        # By name, so that cells are numbered alike on a shared cluster and on a private one.
        counts = sorted(
            (+holding.counts).items(), key=lambda c: (c[0][0].model.name, c[0][1].level)
        )
        for (stock, kind), count in counts:
            commons = commons_in(stock.nodes[0].pool)
            if commons not in stock.owners:
                stock.owners.append(commons)
            for _ in range(count):
                commons.add_cell(kind)
        for pool, commons in owner.commons.items():
            _add_owned(owner, pool, Counter(cell.kind for cell in commons.cells))

    def _recall_replacements(self, division: Division, replacements: dict[str, str]) -> None:
        for owned in (node for nodes in self.allotment.nodes.values() for node in nodes):
            if owned.fixed_cell and owned not in division.pinned_by:
                owned.stock.replaceable.add(owned)
        for names in replacements.items():
            home, node = map(self.nodes.get, names)
            if home and node and home in node.stock.replaceable and home.fixed_cell:
                spare = self.root.commons.get(node.pool)
                is_roots = all(cell.commons is spare for cell in node.cells)
                if is_roots and spare and node.model.whole in spare.kinds:
                    home.fixed_cell.move_to(node)
                    node.stock.replaced[home] = node

    def _add_caps(self) -> None:
        known = {name for kind in self.configuration.node_types.values() for name in kind.custom}
        for spec in self._declared.values():
            tenant, amounts = self.tenants[spec.name], spec.limit.amounts()
            if not amounts:
                continue
            cells = (cell for t in tenant.subtree() for c in t.commons.values() for cell in c.cells)
            owned = _resources_of(Counter(cell.kind for cell in cells))
            if unknown := spec.limit.custom.keys() - known:
                name = min(unknown)
                message = (
                    f"tenant {tenant}: no node type has {name!r} to limit{suggest(name, known)}"
                )
                raise RefusedError(Reason("unknown_resource", message), ("Tenant", tenant.name))
            for name, most in amounts.items():
                if most < owned[name]:
                    message = (
                        f"tenant {tenant}: its limit of {format_resource(name, most)} is below "
                        f"its guarantee of {format_resource(name, owned[name])}"
                    )
                    facts: Facts = {"limit": most, "owned": owned[name]}
                    reason = Reason("limit_below_guarantee", message, facts | {"resource": name})
                    raise RefusedError(reason, ("Tenant", tenant.name))
            tenant.cap = Cap(f"the limit of {tenant}", tenant, amounts)
        for pool in self.pools.values():
            if pool.spec.offline_ceiling < 1:
                title = f"the offline ceiling of pool {pool.name}"
                pool.ceiling = Cap(title, self.root, self._ceiling_of(pool))

    def _ceiling_of(self, pool: Pool) -> dict[str, int]:
        totals = zip(("gpu", "cpu", "memory"), self.root.owned.get(pool, ()), strict=False)
        return {name: round(total * pool.spec.offline_ceiling) for name, total in totals}

    def _add_windows(self) -> list[Cap]:
        caps: dict[Cap, None] = {}
        for window in self.configuration.windows.values():
            for name, limit in window.limits.items():
                cap = self.tenants[name].cap if name in self.tenants else None
                for resource, most in limit.amounts().items():
                    if not cap or most < cap.usual.get(resource, most + 1):
                        message = f"tenant {name} has no lower limit on {resource} for it to raise"
                        raise _bad_window(window, message)
                    cap.windows.setdefault(window.name, {})[resource] = most
                    caps[cap] = None
            for name in window.pools:
                if name not in self.pools:
                    hint = suggest(name, self.pools)
                    raise _bad_window(window, f"there is no pool {name!r}{hint}")
                pool = self.pools[name]
                amounts = self._ceiling_of(pool)
                if not pool.ceiling or not pool.ceiling.windows:
                    title = f"the ceiling for jobs in pool {name}, which window {window.name} sets,"
                    pool.ceiling = Cap(title, self.root, dict.fromkeys(amounts, 0))
                pool.ceiling.windows[window.name] = amounts
                caps[pool.ceiling] = None
        return list(caps)


def _bad_window(window: specs.Window, message: str) -> RefusedError:
    reason = Reason("bad_window", f"window {window.name}: {message}")
    return RefusedError(reason, (window.kind, window.name))


def _add_owned(owner: Tenant, pool: Pool, kinds: Counter[CellKind]) -> None:
    owned = _resources_of(kinds)
    owned["gpu"] += sum(n * k.model.gpu_in_slices(k.assured) for k, n in kinds.items())
    for tenant in owner.lineage:
        gpu, cpu, memory = tenant.owned.get(pool, (0, 0, 0))
        tenant.owned[pool] = gpu + owned["gpu"], cpu + owned["cpu"], memory + owned["memory"]


def _resources_of(kinds: Counter[CellKind]) -> Counter[str]:
    total = Counter[str]()
    for kind, count in kinds.items():
        total["gpu"] += count * kind.size * kind.model.card_size
        total["gpu_memory"] += count * kind.size * kind.model.card_memory
        for name, amount in zip(kind.model.capacity, kind.assured, strict=True):
            total[name] += count * amount
    return total
