"""Recomputing every index from the replicas, and checking the rules. For tests and debugging."""

from collections import Counter
from collections.abc import Iterable

from tidecell.engine.state import foreign_usage, harvest
from tidecell.engine.state.array_turns import Turns
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.capacity import CLOSED, Cards, Demand, Room, mask_of
from tidecell.engine.state.cells import Cell, Commons, Hold, Span, add_up_to
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.domains import NODE
from tidecell.engine.state.index import Index, Occupants
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.occupancy import room_with
from tidecell.engine.state.queues import Holder, Queue
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.services import Fleet, standing_of
from tidecell.engine.state.tenants import Account
from tidecell.engine.state.workloads import Replica, Workload, usage_of
from tidecell.messages.states import FINISHED, Phase, State


def validate(cluster: Cluster) -> None:
    """Raises AssertionError at the first thing that is wrong."""
    workloads = list(cluster.workloads.values())
    replicas = [replica for workload in workloads for replica in workload.replicas]
    holds = [hold for workload in workloads for hold in workload.holds]
    for workload in workloads:
        _check_workload(cluster, workload)
    for pool in cluster.pools.values():
        _check_pool(pool, [replica for replica in replicas if replica.node.pool is pool])
    for commons in cluster.all_commons():
        _check_commons(commons, replicas, holds)
    for pool in cluster.pools.values():
        _check_holders(pool, [each for each in workloads if each.queue.pool is pool])
    for queue in {workload.queue: None for workload in workloads}:
        _check_lanes(queue)
    _check_totals(cluster, replicas)
    for fleet in cluster.fleets.values():
        _check_fleet(fleet, [workload for workload in workloads if workload.fleet is fleet])
    launched = {r.attempt: r for w in workloads for r in (*w.replicas, *w.leaving) if r.attempt}
    _expect(launched == cluster.attempts, "attempts")


def _expect(holds: object, what: object) -> None:
    if not holds:
        raise AssertionError(what)


def _check_workload(cluster: Cluster, workload: Workload) -> None:
    record, shape, replicas = workload.record, workload.shape, workload.replicas
    _expect(record.state not in FINISHED, f"{workload} is finished but kept")
    _expect(not (replicas and workload.holds), f"cells are held for {workload}, which runs")
    _expect(not (replicas and record.outcome), f"{workload} has ended but keeps its place")
    _expect(not (replicas and record.held), f"{workload} is held but keeps its place")
    if record.setbacks:
        _expect(record.running_since is not None, f"{workload} has the setbacks of another run")
        is_settled = not record.setbacks.vacant or cluster.constraints.are_stale
        _expect(is_settled, f"{workload} is left below its minimum")
    queued = workload.line and workload.line.lines is workload.queue.waiting
    free_to_run = not (
        replicas or record.after or record.outcome or record.held or workload.is_stuck
    )
    free_to_run = free_to_run and not record.delayed_until
    if record.job.array_limit:
        turns = cluster.arrays.get((record.job.tenant, record.array), Turns())
        _expect(record.has_turn == (workload in turns.taken), f"the turn of {workload}")
        _expect(record.has_turn or not replicas, f"{workload} runs out of turn")
        is_next = free_to_run and not record.has_turn
        _expect((workload.id in turns.waiting) == is_next, f"{workload} awaits no turn")
        if is_next and workload.id == turns.order[0]:
            _expect(len(turns.taken) >= record.job.array_limit, f"it is the turn of {workload}")
        free_to_run = free_to_run and record.has_turn
    free_to_run = free_to_run and not cluster.holding_back(workload)
    _expect(bool(queued) == free_to_run, f"{workload} is in the wrong line")
    _expect(replicas or queued or not workload.line, f"{workload} is no borrower")
    for role in shape.roles if replicas else ():
        own = [replica for replica in replicas if replica.role is role]
        seated = sum(bool(replica.cell) for replica in own)
        counted = workload.placed[role.position], workload.seated[role.position]
        _expect((len(own), seated) == counted, "counts")
        _expect(len({replica.index for replica in own}) == len(own) <= role.most, "indexes")
        done, absent = workload.without_need(role), workload.absent(role)
        _expect({r.index for r in own}.isdisjoint(absent), f"{workload} has an absent replica")
        _expect(len(own) + done >= role.fewest, f"{workload} is below its minimum")
        if workload.has_seats:
            _expect(seated + done >= role.fewest, f"{workload} has a mixed minimum")
    nodes = [replica.node for replica in replicas]
    _expect(all(node.pool is workload.queue.pool for node in nodes), f"{workload} left its pool")
    _expect(
        all(r.cell.commons in workload.queue.chain for r in replicas if r.cell), "a closed commons"
    )
    if shape.strategy == "strict_spread":
        _expect(len(set(nodes)) == len(nodes), f"{workload} is not spread")
    for replica in (each for each in replicas if shape.segment and each.role.most > 1):
        own = list(workload.segment_of(replica))
        _expect(
            _share_a_domain(own, workload.shape.segment_within), f"a segment of {workload} is split"
        )
        _expect(len({r.cell is None for r in own}) == 1, f"a segment of {workload} is mixed")
    if nodes and shape.domain:
        _expect(_share_a_domain(replicas, shape.domain), f"{workload} spans its {shape.domain}")
    elif nodes and shape.together:
        size = nodes[0].model.level_sizes[shape.within or "node"]
        cells = {card // size for replica in replicas for card in replica.cards}
        _expect(len(set(nodes)) == 1 and len(cells) <= 1, f"{workload} spans its level")


def _share_a_domain(replicas: Iterable[Replica], level: str) -> bool:
    domains = {r.node if level == NODE else r.node.domains.get(level) for r in replicas}
    return len(domains) == 1 and None not in domains


def _check_holders(pool: Pool, workloads: list[Workload]) -> None:
    of_cells = [h for queue in {w.queue: None for w in workloads} for h in queue.holders.values()]
    holders = [*of_cells, *pool.loan_holders.values()]
    for holder in holders:
        _check_holder(holder)
    held = [(space, h) for h in holders if h.hardware for space in h.places]
    _expect(dict(held) == pool.held and len(held) == len(pool.held), "who holds what")
    needed = [(node, holder) for holder in holders for node in holder.nodes]
    _expect(dict(needed) == pool.needed and len(needed) == len(pool.needed), "who needs what")
    for workload in workloads:
        for hold in workload.holds:
            own = workload.queue.holders.get(workload)
            _expect(own and pool.held.get(hold.cell) is own, f"{workload} holds another's cell")


def _check_holder(holder: Holder) -> None:
    workload = holder.workload
    _expect(workload.line and workload.line.lane, f"{workload} is a holder and does not wait")
    for space in holder.places:
        if isinstance(space, Cell):
            _expect(holder.seats and space.commons in workload.queue.chain, "a closed commons")
        else:
            _expect(not holder.seats and space.pool is workload.queue.pool, "a node is held")


def _check_lanes(queue: Queue) -> None:
    lines = [line for lane in queue.lanes.values() for line in lane.lines]
    _expect(Counter(lines) == Counter(queue.waiting.values()), f"the lines of {queue.tenant}")
    for lane in queue.lanes.values():
        heads = [line.entries[0] for line in lane.lines]
        _expect(heads and heads == sorted(heads), "a lane is out of order")
        sizes = Counter(line.gpu for line in lane.lines)
        _expect((lane.sizes, lane.gpu) == (sizes, min(sizes)), "a lane's sizes are out of date")
        waiters = (entry.workload for line in lane.lines for entry in line.entries)
        firsts = {each for each in waiters if each.record.blocked_since is not None}
        _expect(lane.firsts.keys() == firsts, "a lane has lost track of who has led it")
        for line in lane.lines:
            _expect(line.lane is lane, "a line is in the wrong lane")
            _expect(line.entries == sorted(line.entries), "a line is out of order")
            for age, _, each in line.entries:
                _expect(each.line is line and each.age == age, f"{each} is in the wrong line")


def _check_fleet(fleet: Fleet, workloads: list[Workload]) -> None:
    _expect({w for w in workloads if not w.record.outcome} == fleet.members.keys(), f"{fleet}")
    _expect({w for w in workloads if w.record.outcome} == fleet.leaving.keys(), f"{fleet}")
    indexes = {member.index for member in (fleet.members | fleet.leaving).values()}
    _expect(len(indexes) == len(workloads), f"{fleet} uses an index twice")
    _expect(indexes == fleet.indexes, f"the indexes of {fleet}")
    standings = Counter(standing_of(*each) for each in fleet.members.items())
    _expect(standings == fleet.standings(), f"the census of {fleet}")
    for rank, (workload, member) in enumerate(fleet.members.items()):
        _expect(workload.rank == rank, f"the ranks of {fleet}")
        _expect(not member.ready or workload.replicas, f"{fleet} has a ready member with no place")
    each = fleet.census()[1]
    for revision in () if fleet.service.deployment else fleet.record.revisions:
        _expect(each[revision.number].members >= revision.wanted, f"{fleet} lacks members")


def _check_pool(pool: Pool, replicas: list[Replica]) -> None:
    on_node: dict[Node, list[Replica]] = {node: [] for node in pool.nodes}
    for replica in replicas:
        on_node[replica.node].append(replica)
    for node, here in on_node.items():
        _check_node(node, here)
    _check_occupants(pool.loans, [replica for replica in replicas if not replica.cell])
    unbound, bound = pool.indexes()
    _check_index(unbound, [node for node in pool.nodes if not node.taken])
    _check_index(bound, [node for node in pool.nodes if node.taken])
    for stock in pool.stocks.values():
        _check_stock(stock, [node for node in pool.nodes if node.stock is stock])
    timed = {r.workload for r in replicas if r.workload.record.job.time_limit is not None}
    _expect({end[2] for end in pool.ends} == timed and len(pool.ends) == len(timed), "time limits")


def _check_node(node: Node, replicas: list[Replica]) -> None:
    _expect({r for r in replicas if r.cell} == node.seats.keys(), f"seats on {node.name}")
    _expect({r for r in replicas if not r.cell} == node.loans.keys(), f"loans on {node.name}")
    uses = [(replica.demand, replica.cards) for replica in replicas]
    outside = [(Demand(0, 0, 0, 0, node.outside), ())] if node.outside else []
    _check_room(node.room, [*uses, *outside], node.name, node.condition.harvest)
    _expect(bool(node.outside) == (node in node.pool.shared), f"outsiders on {node.name}")
    _expect(node.overdrawn != foreign_usage.fit(node), f"whether {node.name} is overdrawn")
    owed = zip(harvest.offered_on(node), harvest.overdraft_of(node), strict=True)
    _expect(node.condition.harvest == tuple(map(max, owed)), f"the harvest of {node.name}")
    _expect(node.room.blocked == node.unusable(), f"damage on {node.name}")
    for replica in replicas:
        _expect(
            not node.clashes(replica.workload, node.seats | node.loans), f"rule 9 on {node.name}"
        )
    alive = [r for r in replicas if r.phase is not Phase.PLACED] + list(node.leaving)
    # What is leaving may have run on a harvest that has since been taken back.
    most = node.room.kind.capacity[:2] if node.has_harvested or node.pool.online else (0, 0)
    stretched = harvest.shifted(node.room.kind.empty, *most)
    _expect(room_with(stretched, alive), f"{node.name} runs more than it has")
    masks = [cell.kind.mask << cell.offset for cell in node.cells]
    _expect(sum(masks) == node.taken == _union(masks), f"cells overlap on {node.name}")
    damaged = node.room.blocked & node.model.whole.mask
    _expect(not damaged & ~node.taken, f"damage on {node.name} is charged to nobody")


def _check_room(
    room: Room, uses: list[tuple[Demand, Cards]], where: str, extra: harvest.Amounts = (0, 0)
) -> None:
    for position, capacity in enumerate(harvest.shifted(room.kind.empty, *extra).free):
        used = sum(demand.amounts[position] for demand, _ in uses)
        _expect(room.free[position] == capacity - used >= 0, f"resources of {where}")
    for card, (share, memory, _) in enumerate(room.cards):
        here = [demand for demand, cards in uses if card in cards]
        _expect(share == sum(demand.share for demand in here) <= WHOLE, f"GPU share of {where}")
        _expect(memory == sum(d.card_memory for d in here) <= room.kind.model.card_memory, where)


def _check_stock(stock: Stock, nodes: list[Node]) -> None:
    free = Counter(level for node in nodes for level, _ in stock.model.free_cells(node.taken))
    unbound = Counter(
        c.kind.level
        for o in stock.owners
        for c in o.cells
        if c.kind.model is stock.model and not c.node
    )
    for level, entries in enumerate(stock.ranked()):
        _expect(stock.free[level] == free[level] == len(entries), "free cells")
        _expect(stock.unbound[level] == unbound[level], "unbound cells")
    _expect(stock.is_feasible(), f"a guarantee of {stock.model.name} cannot be bound")


def _check_commons(commons: Commons, replicas: list[Replica], holds: list[Hold]) -> None:
    seats = [replica for replica in replicas if replica.cell and replica.cell.commons is commons]
    _check_occupants(commons.seats, seats)
    _check_index(commons.index, commons.cells)
    for replica in seats:
        if isinstance(replica.cell, Span):
            _check_span(replica, replica.cell)
    for cell in commons.cells:
        where = f"cell {cell.ordinal} of {commons.owner}"
        here = [replica for replica in seats if replica.cell and cell in replica.cell.members]
        uses = [cell.use_of(replica) for replica in here]
        _check_room(cell.room, uses + [(h.demand, h.cards) for h in holds if h.cell is cell], where)
        _expect(set(here) == cell.seats.keys(), where)
        _expect(cell.filed is cell.room or (cell.node and cell.node.outside), f"{where}: outsiders")
        _expect(
            bool(cell.node) == bool(here or cell.fixed or cell.room.blocked), f"{where}: binding"
        )
        _expect((cell in commons.unbound[cell.kind]) == (not cell.node), where)
        for replica in (each for each in here if each.cell is cell):
            inside = not mask_of(replica.cards) & ~(cell.kind.mask << cell.offset)
            _expect(replica.node is cell.node and inside, f"a seat lies outside {where}")
        if cell.node:
            blocked = cell.node.room.blocked
            blocked = blocked if blocked == CLOSED else blocked >> cell.offset & cell.kind.mask
            _expect(cell.room.blocked == blocked, f"{where}: damage")


def _check_span(replica: Replica, span: Span) -> None:
    where = f"the cells that {replica.workload} spans"
    cards = [part.offset + card for part in span.parts for card in part.cards]
    _expect(sorted(cards) == sorted(replica.cards), where)
    _expect(add_up_to(replica.demand, span.parts) and list(span.seats) == [replica], where)
    for cell, offset, _, _ in span.parts:
        site = cell.commons, cell.node, cell.offset
        _expect(site == (span.commons, replica.node, offset), where)


def _check_index(index: Index, spaces: Iterable[Cell | Node]) -> None:
    groups: dict[Room, list[int]] = {}
    for space in spaces:
        room = space.filed if isinstance(space, Cell) else space.room
        groups.setdefault(room, []).append(space.ordinal)
    _expect(groups == index.groups, "an index is out of date")


def _check_occupants(occupants: Occupants, replicas: list[Replica]) -> None:
    _expect({r for group in occupants.groups.values() for r in group} == set(replicas), "occupants")
    elastic = {replica for own in occupants.elastic.values() for replica in own}
    _expect(elastic == {r for r in replicas if r.role.most > r.role.fewest}, "elastic")


def _check_totals(cluster: Cluster, replicas: list[Replica]) -> None:
    charged = Counter[Account]()
    for replica in replicas:
        depth = replica.cell.commons.owner.depth if replica.cell else 0
        charged.update(
            dict.fromkeys(replica.workload.queue.accounts[depth:], replica.demand.counted)
        )
    caps = [tenant.cap for tenant in cluster.tenants.values()]
    for cap in filter(None, caps + [pool.ceiling for pool in cluster.pools.values()]):
        usage = usage_of(replica for replica in replicas if cap in replica.workload.caps)
        _expect(cap.used == {name: usage.get(name, 0) for name in cap.used}, cap.title)
    jobs = (workload for workload in cluster.workloads.values() if not workload.fleet)
    waiting = [job for job in jobs if job.record.state is State.WAITING]
    for tenant in cluster.tenants.values():
        _expect(tenant.waiting == sum(tenant in w.queue.tenant.lineage for w in waiting), "waiting")
        for queue in tenant.queues.values():
            _expect(all(account.gpu == charged[account] for account in queue.accounts), "shares")


def _union(masks: list[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
