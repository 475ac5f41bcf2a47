"""Lending what services have booked and are not using (rule 9).

It is added to a node's room and to no cell's, so only loans can take it.
"""

from operator import sub

from tidecell.engine.state.capacity import Room
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Workload

Amounts = tuple[int, int]  # Thousandths of a CPU, and bytes.


def offered_on(node: Node) -> Amounts:
    spares = [replica.unused for replica in node.replicas() if replica.workload.online]
    return sum(cpu for cpu, _ in spares), sum(memory for _, memory in spares)


def overdraft_of(node: Node) -> Amounts:
    """What is booked on it beyond its capacity."""
    cpu, memory = node.condition.harvest
    return max(0, cpu - node.room.cpu), max(0, memory - node.room.memory)


def settle(node: Node) -> bool:
    """Make the allowance what is on offer, or else what is still in use. Whether it changed."""
    (cpu, memory), (cpu_owed, memory_owed) = offered_on(node), overdraft_of(node)
    allowance = max(cpu, cpu_owed), max(memory, memory_owed)
    changed = allowance != node.condition.harvest
    if changed:
        grant(node, allowance)
    return changed


def grant(node: Node, allowance: Amounts) -> None:
    node.set_room(shifted(node.room, *map(sub, allowance, node.condition.harvest)))
    node.condition.harvest, node.has_harvested = allowance, True


def room_for(workload: Workload, node: Node, room: Room) -> Room:
    """The node's room without the harvest, unless the workload may use that."""
    if workload.is_batch and not (workload.is_counted_by_platform or node.is_crowded_for(workload)):
        return room
    cpu, memory = node.condition.harvest
    return shifted(room, -min(cpu, room.cpu), -min(memory, room.memory))


def shifted(room: Room, cpu: int, memory: int) -> Room:
    free = (room.cpu + cpu, room.memory + memory, *room.free[2:])
    return room.kind.room(room.cards, free, room.blocked)
