"""Adding nodes to a running engine. They go to the root's commons, so no guarantee changes."""

from itertools import islice

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle.recalling import recall_nodes
from tidecell.engine.state.cluster import Cluster
from tidecell.specs import Configuration


def is_enough(cluster: Cluster, new: Configuration) -> bool:
    """Whether `new` only adds nodes, each of a type that its pool has, and in no tenant's rack."""
    old = cluster.configuration
    if list(islice(new.nodes.items(), len(old.nodes))) != list(old.nodes.items()):
        return False
    if new.model_copy(update={"nodes": old.nodes}) != old:
        return False
    stocks = {(node.pool, node.type) for node in old.nodes.values()}
    owned_racks = {rack for racks in cluster.racks.values() for rack in racks}
    return all(
        (node.pool, node.type) in stocks
        and (node.pool, node.type, node.rack) not in owned_racks
        and cluster.pools[node.pool] in cluster.root.commons
        for node in islice(new.nodes.values(), len(old.nodes), None)
    )


def join(engine: Engine, new: Configuration) -> None:
    recall_nodes(engine, joined := engine.cluster.add_nodes(new))
    for stock in dict.fromkeys(node.stock for node in joined):
        engine.dirty.stock_grew(stock)
    engine.outbox.store_configuration()
    engine.wake_all()
