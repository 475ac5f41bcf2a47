"""Adding nodes to a running engine. They go to the root's commons, so no guarantee changes."""

from itertools import islice

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle.recalling import recall_nodes
from tidecell.engine.state.cluster import Cluster
from tidecell.specs import Configuration, Node
from tidecell.specs.levels import path_of


def is_enough(cluster: Cluster, new: Configuration) -> bool:
    """Whether `new` only adds nodes, each of a type that its pool has, in no tenant's domain."""
    old = cluster.configuration
    if list(islice(new.nodes.items(), len(old.nodes))) != list(old.nodes.items()):
        return False
    if new.model_copy(update={"nodes": old.nodes}) != old or new.levels() != cluster.levels:
        return False
    stocks = {(node.pool, node.type) for node in old.nodes.values()}
    return all(
        (node.pool, node.type) in stocks
        and not _is_owned(cluster, node)
        and cluster.pools[node.pool] in cluster.root.commons
        for node in islice(new.nodes.values(), len(old.nodes), None)
    )


def _is_owned(cluster: Cluster, node: Node) -> bool:
    path = path_of(node, cluster.levels)
    domains = ((node.pool, node.type, path[: depth + 1]) for depth in range(len(path)))
    return not cluster.allotment.whole.isdisjoint(domains)


def join(engine: Engine, new: Configuration) -> None:
    recall_nodes(engine, joined := engine.cluster.add_nodes(new))
    for stock in dict.fromkeys(node.stock for node in joined):
        engine.dirty.stock_grew(stock)
    engine.outbox.store_configuration()
    engine.wake_all()
