"""The levels that Slurm's switches or blocks make, and each node's domain at each."""

from graphlib import CycleError, TopologicalSorter

from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.levels import MAX_LEVELS, RACK
from tidecell.specs.reading.slurm_topology import Group, Network

Tier = dict[str, str]  # The domain of each node.

_NAMES = (RACK, "block", "spine", "core", *(f"tier{n}" for n in range(5, MAX_LEVELS + 1)))


def levels_of(network: Network) -> dict[str, Tier]:
    """Largest first. It adds to the network's notes."""
    leaves, *above = _of_switches(network) if network.switches else _of_blocks(network)
    tiers = [leaves]
    for tier in above:
        # A level says nothing if it is the whole cluster, or the same as the one below.
        if 1 < len(set(tier.values())) < len(set(tiers[-1].values())):
            tiers.append(tier)
    if len(tiers) > MAX_LEVELS:
        network.notes.append(f"only the smallest {MAX_LEVELS} of its levels were kept")
    return dict(reversed(list(zip(_NAMES, tiers, strict=False))))


def _of_blocks(network: Network) -> list[Tier]:
    """Slurm pairs the blocks in the order in which they are written."""
    leaves: Tier = {}
    for block in network.blocks.values():
        for node in block.nodes:
            if (other := leaves.setdefault(node, block.name)) != block.name:
                raise InputError(f"{block.where}: node {node} is also in block {quote(other)}")
    tiers, blocks = [leaves], list(network.blocks)
    for span in network.spans:
        runs = (blocks[start : start + span] for start in range(0, len(blocks), span))
        names = {block: "-".join(dict.fromkeys((r[0], r[-1]))) for r in runs for block in r}
        tiers.append({node: names[block] for node, block in leaves.items()})
    return tiers


def _of_switches(network: Network) -> list[Tier]:
    """A tier's domains are what the switches up to its height join.

    So the spines of a fat tree, which have the same leaves, make one domain. A leaf that hangs
    from a higher switch than the others is a domain of its own in the tiers between.
    """
    leaders: dict[str, str] = {}  # A disjoint-set forest of nodes.
    names: dict[str, str] = {}  # By leader.
    a_node_under: dict[str, str] = {}

    def leader_of(node: str) -> str:
        while (above := leaders.setdefault(node, node)) != node:
            leaders[node] = leaders[above]
            node = leaders[node]
        return node

    tiers: list[Tier] = []
    for switches in _by_height(network.switches):
        for switch in switches:
            first, *rest = [*switch.nodes, *(a_node_under[each] for each in switch.children)]
            a_node_under[switch.name] = first
            for node in (first, *rest):
                leaders[leader_of(node)] = leader_of(first)
        joined: dict[str, list[str]] = {}
        for switch in switches:
            joined.setdefault(leader_of(a_node_under[switch.name]), []).append(switch.name)
        names |= {leader: own[0] for leader, own in joined.items()}
        if shared := [own for own in joined.values() if len(own) > 1]:
            one, other, *_ = map(quote, shared[0])
            note = f"switches that share nodes make one domain, as {one} and {other} do"
            network.notes.append(note)
        tiers.append({node: names[leader_of(node)] for node in list(leaders)})
    return tiers


def _by_height(switches: dict[str, Group]) -> list[list[Group]]:
    """The leaves come first."""
    for switch in switches.values():
        for name in switch.children:
            if name not in switches:
                hint = suggest(name, switches)
                raise InputError(f"{switch.where}: there is no switch {quote(name)}{hint}")
    sorter = TopologicalSorter({name: each.children for name, each in switches.items()})
    try:
        sorter.prepare()
    except CycleError as error:
        first = switches[error.args[1][0]]
        raise InputError(f"{first.where}: switch {quote(first.name)} is beneath itself") from None
    order, found = {name: place for place, name in enumerate(switches)}, list[list[Group]]()
    while ready := sorter.get_ready():
        found.append([switches[name] for name in sorted(ready, key=order.__getitem__)])
        if len(found) > 2 * MAX_LEVELS:
            raise InputError(f"{found[-1][0].where}: the tree is over {2 * MAX_LEVELS} levels high")
        sorter.done(*ready)
    return found
