"""Counting a replica in and out of its node, cell, limits and shares, always together."""

from collections.abc import Iterable, Sequence

from tidecell.engine.state.capacity import Room
from tidecell.engine.state.cells import Cell, Hold
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.states import Phase


def occupy(replica: Replica, now: float) -> None:
    workload, node = replica.workload, replica.node
    node.set_room(node.room.take(replica.demand, replica.cards))
    workload.replicas[replica] = None
    workload.placed[replica.role.position] += 1
    _enter(replica, now)
    for cap in workload.caps:
        cap.count(replica, 1)


def vacate(replica: Replica, now: float) -> None:
    """The replica keeps its `cell`, so that `occupy` undoes this."""
    workload, node = replica.workload, replica.node
    node.set_room(node.room.give(replica.demand, replica.cards))
    del workload.replicas[replica]
    workload.placed[replica.role.position] -= 1
    _leave(replica, now)
    for cap in workload.caps:
        cap.count(replica, -1)


def reseat(replica: Replica, cell: Cell | None, now: float) -> None:
    """Turn a loan into a seat or a seat into a loan, on the same hardware."""
    _leave(replica, now)
    replica.cell = cell
    _enter(replica, now)


def reprice_loans(workload: Workload) -> None:
    """The cost of calling one back depends on the size of the whole gang, which has changed."""
    for replica in workload.replicas if workload.placed != workload.seated else ():
        if not replica.cell:
            replica.node.stock.stale[replica.node] = None


def fit(replicas: Sequence[Replica], node: Node, launched_only: bool = False) -> bool:
    """Whether those of one workload's replicas that belong on the node could be put there."""
    room, others = node.room.blocking(0), node.seats | node.loans
    if launched_only:
        for other in [r for r in others if r.phase is Phase.PLACED]:
            room = room.give(other.demand, other.cards)
            del others[other]
    if room_with(room, (replica for replica in replicas if replica.node is node)) is None:
        return False
    return not node.clashes(replicas[0].workload, others)


def room_with(room: Room, replicas: Iterable[Replica]) -> Room | None:
    """What is left once they are on their own cards, or None if they do not fit."""
    for replica in replicas:
        if not room.can_take(replica.demand, replica.cards):
            return None
        room = room.take(replica.demand, replica.cards)
    return room


def is_releasable(cell: Cell) -> bool:
    """Whether a bound cell should give its hardware back. A damaged one stays bound."""
    return not (cell.seats or cell.fixed or cell.room.blocked)


def add_hold(hold: Hold) -> None:
    hold.cell.set_room(hold.cell.room.take(hold.demand, hold.cards))
    hold.workload.holds[hold] = None


def drop_hold(hold: Hold) -> None:
    hold.cell.set_room(hold.cell.room.give(hold.demand, hold.cards))
    del hold.workload.holds[hold]


def drop_holds(workload: Workload) -> None:
    for hold in workload.holds:
        hold.cell.set_room(hold.cell.room.give(hold.demand, hold.cards))
    workload.holds = {}


def _enter(replica: Replica, now: float) -> None:
    workload, node, cell, demand = replica.workload, replica.node, replica.cell, replica.demand
    accounts = workload.queue.accounts
    if cell:
        cell.add(replica)
        node.seats[replica] = None
        cell.commons.seats.add(replica)
        workload.seated[replica.role.position] += 1
        accounts = accounts[cell.commons.owner.depth :]
    else:
        node.loans[replica] = node.stock.stale[node] = None
        node.pool.loans.add(replica)
    for account in accounts:
        account.charge(now, demand.counted, demand.cpu, demand.memory)
    if workload.fleet:
        workload.fleet.recount(workload)


def _leave(replica: Replica, now: float) -> None:
    workload, node, cell, demand = replica.workload, replica.node, replica.cell, replica.demand
    accounts = workload.queue.accounts
    if cell:
        cell.remove(replica)
        del node.seats[replica]
        cell.commons.seats.remove(replica)
        workload.seated[replica.role.position] -= 1
        accounts = accounts[cell.commons.owner.depth :]
    else:
        del node.loans[replica]
        node.stock.stale[node] = None
        node.pool.loans.remove(replica)
    for account in accounts:
        account.charge(now, -demand.counted, -demand.cpu, -demand.memory)
    if workload.fleet:
        workload.fleet.recount(workload)
