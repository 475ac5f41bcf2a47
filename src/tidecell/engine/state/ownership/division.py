"""Splitting the hardware down the tenant tree into commons (rules 1 and 12).

The root begins with every node. Domains and pinned nodes are handed down first, since they are
particular machines. Each tenant's other cells are then cut from its parent's, splitting the
smallest larger cell as needed. What a tenant does not hand down is its commons.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from tidecell import specs
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.capacity import CellKind
from tidecell.engine.state.domains import NODE
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.ownership.allotment import Allotment, Given, Wish
from tidecell.engine.state.tenants import Tenant
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import Conditions
from tidecell.specs.errors import suggest
from tidecell.specs.hostlists import expand_hosts
from tidecell.specs.levels import RACK
from tidecell.specs.quantities import plural


@dataclass(slots=True)
class Holding:
    """Cells that may bind anywhere, and nodes that are these very ones."""

    counts: Counter[tuple[Stock, CellKind]] = field(default_factory=Counter)
    fixed: dict[Node, None] = field(default_factory=dict)


class Division:
    """Works out `kept`, each owner's commons, or refuses with the shortfall."""

    def __init__(
        self,
        root: Tenant,
        pools: dict[str, Pool],
        nodes: dict[str, Node],
        conditions: Conditions,
        implied: dict[str, tuple[tuple[str, str], ...]],
    ) -> None:
        self._implied = implied
        self.kept: dict[Tenant, Holding] = {}
        self.pinned_by: dict[Node, Tenant] = {}
        faulty = {name for name, each in conditions.nodes.items() if each.is_faulty}
        self.allotment = Allotment(_nodes_had(conditions, nodes), faulty, self.pinned_by)
        self._pools = pools
        everything = Holding(Counter((node.stock, node.model.whole) for node in nodes.values()))
        self._stated = {root: everything}
        self._wishes: dict[Tenant, list[Wish]] = {}
        for tenant in root.subtree():
            if tenant.spec and (tenant.spec.guarantee or tenant.spec.pinned):
                self._stated[tenant] = self._read(tenant, tenant.spec, nodes)
        self._allot(root, nodes.values())
        self._divide(root)
        self._fix_unshared(root, nodes)

    def _heirs(self, tenant: Tenant) -> list[Tenant]:
        """Its nearest descendants that state a guarantee."""
        found = []
        for child in tenant.children:
            found += [child] if child in self._stated else self._heirs(child)
        return found

    def _read(self, tenant: Tenant, spec: specs.Tenant, nodes: dict[str, Node]) -> Holding:
        holding, self._wishes[tenant] = Holding(), []
        for wish in spec.guarantee:
            pool, stock = self._stock_for(tenant, wish)
            kind = stock.model.kind_named(wish.cell)
            if kind and not wish.within:
                holding.counts[stock, kind] += wish.count
            elif wish.count:
                self._wishes[tenant].append(_wish_above_nodes(tenant, pool, stock, wish))
        for name in expand_hosts(spec.pinned) if spec.pinned else ():
            if name not in nodes:
                message = f"there is no node {name!r} to pin{suggest(name, nodes)}"
                raise _refusal(tenant, "unknown_node", message)
            other = self.pinned_by.get(nodes[name])
            if other and other not in tenant.lineage:
                raise _refusal(tenant, "pinned_twice", f"{other} has pinned {name} too")
            self.pinned_by[nodes[name]] = tenant
            holding.fixed[nodes[name]] = None
        return holding

    def _stock_for(self, tenant: Tenant, wish: specs.Guarantee) -> tuple[Pool, Stock]:
        every = [(pool, stock) for pool in self._pools.values() for stock in pool.stocks.values()]
        if had := next((k for k in self._implied.get(tenant.name, ()) if wish.allows(*k)), None):
            wish = wish.model_copy(update={"pool": had[0], "type": had[1]})
        found = [(pool, stock) for pool, stock in every if wish.allows(pool.name, stock.model.name)]
        if len(found) == 1:
            return found[0]
        choices = ", ".join(f"type {s.model.name} in pool {p.name}" for p, s in found or every)
        if found:
            raise _refusal(tenant, "ambiguous_guarantee", f"say which of these it owns: {choices}")
        asked = " in ".join(f"{k} {v}" for k, v in (("type", wish.type), ("pool", wish.pool)) if v)
        message = f"no node has {asked}; there is {choices}" if every else "there are no nodes"
        raise _refusal(tenant, "unknown_hardware", message)

    def _allot(self, owner: Tenant, available: Collection[Node]) -> None:
        heirs = self._heirs(owner)
        wishes = [wish for heir in heirs for wish in self._wishes[heir]]
        if wishes and (unmet := self.allotment.hand_out(wishes, available)):
            raise _shortfall(owner, unmet)
        for heir in heirs:
            self._stated[heir].fixed |= dict.fromkeys(self.allotment.nodes.get(heir, ()))
            self._allot(heir, self._stated[heir].fixed)

    def _divide(self, owner: Tenant) -> Holding:
        """Give the owner what its heirs leave. Returns all that it needs from its own parent."""
        whole = self._stated[owner]
        kept = self.kept[owner] = Holding(whole.counts.copy(), dict(whole.fixed))
        needs = [(heir, self._divide(heir)) for heir in self._heirs(owner)]
        for heir, need in needs:
            for node in need.fixed:
                if node not in kept.fixed:
                    # One of the cells that could have been anywhere is now this very node.
                    self._take(owner, heir, node.stock, node.model.whole, 1)
                    whole.counts[node.stock, node.model.whole] -= 1
                    whole.fixed[node] = None
                kept.fixed.pop(node, None)
        for heir, need in needs:
            for (stock, kind), wanted in need.counts.items():
                self._take(owner, heir, stock, kind, wanted)
        return whole

    def _take(self, owner: Tenant, heir: Tenant, stock: Stock, kind: CellKind, wanted: int) -> None:
        """Take cells from the owner, splitting its smallest larger ones as needed."""
        kept, kinds = self.kept[owner], stock.model.kinds
        while (short := wanted - kept.counts[stock, kind]) > 0:
            larger = next((k for k in kinds[kind.level + 1 :] if kept.counts[stock, k]), None)
            if larger:
                below = kinds[larger.level - 1]
                kept.counts[stock, larger] -= 1
                kept.counts[stock, below] += larger.width // below.width
            elif node := self._loosest(owner, stock):
                for holding in (kept, self._stated[owner]):
                    del holding.fixed[node]
                    holding.counts[stock, stock.model.whole] += 1
            else:
                cells = f"{kind.name} cell"
                message = (
                    f"it needs {plural(wanted, cells)} of {stock.model.name}, but {owner} has "
                    f"{wanted - short} left to give: {short} short"
                )
                raise _refusal(heir, "guarantee_shortfall", message, short=short, cell=kind.name)
        kept.counts[stock, kind] -= wanted

    def _loosest(self, owner: Tenant, stock: Stock) -> Node | None:
        """A fixed node that the owner can give up, because no descendant has pinned it."""
        nodes = reversed(self.kept[owner].fixed)
        free = (
            n for n in nodes if n.stock is stock and self.pinned_by.get(n, owner) in owner.lineage
        )
        return next(free, None)

    def _fix_unshared(self, root: Tenant, nodes: dict[str, Node]) -> None:
        """Where only the root has cells to bind, they may as well stay bound."""
        others = [holding for tenant, holding in self.kept.items() if tenant is not root]
        shared = {stock for holding in others for stock, _ in +holding.counts}
        taken = {node for holding in others for node in holding.fixed}
        kept = self.kept[root]
        for node in nodes.values():
            if node.stock not in shared and node not in taken:
                kept.counts[node.stock, node.model.whole] -= 1
                kept.fixed[node] = None


def _nodes_had(conditions: Conditions, nodes: dict[str, Node]) -> Given:
    had = {
        tenant: {wish: {nodes[n] for n in names if n in nodes} for wish, names in wishes.items()}
        for tenant, wishes in conditions.guaranteed.items()
    }
    for tenant, racks in conditions.racks.items():
        had[tenant] = {
            RACK: {
                node
                for node in nodes.values()
                if RACK in node.domains
                if (node.pool.name, node.model.name, node.domains[RACK].name) in racks
            }
        }
    return had


def _wish_above_nodes(tenant: Tenant, pool: Pool, stock: Stock, stated: specs.Guarantee) -> Wish:
    levels, model = pool.domains.levels, stock.model
    for level in filter(None, (stated.cell, stated.within)):
        if level not in levels and level not in model.level_sizes:
            hint = suggest(level, [*model.level_sizes, *levels])
            message = f"type {model.name} in pool {pool.name} has no level {level!r}{hint}"
            raise _refusal(tenant, "unknown_level", message)
    order = (*levels, NODE)
    if stated.cell not in order:
        message = f"`within` is for cells of a node or more; a {stated.cell} is less"
        raise _refusal(tenant, "unknown_level", message)
    if stated.within and stated.within not in order[: order.index(stated.cell)]:
        message = f"a {stated.within} is no larger than a {stated.cell}, so cannot be its `within`"
        raise _refusal(tenant, "unknown_level", message)
    return Wish(tenant, pool, stock, stated.cell, stated.count, stated.within)


def _shortfall(owner: Tenant, wish: Wish) -> RefusedError:
    cells = f"{plural(wish.count, wish.cell)} of {wish.stock.model.name}"
    short, message = wish.count, f"{owner} is short of {cells} in pool {wish.pool.name}"
    if wish.within:
        short = wish.count - wish.most
        message = f"it needs {cells} in one {wish.within}, but {owner} has at most {wish.most} "
        message += f"left to give in any: {short} short"
    return _refusal(wish.tenant, "guarantee_shortfall", message, short=short, cell=wish.cell)


def _refusal(tenant: Tenant, code: str, message: str, **facts: int | str) -> RefusedError:
    reason = Reason(code, f"tenant {tenant}: {message}", {"tenant": tenant.name, **facts})
    return RefusedError(reason, ("Tenant", tenant.name))
