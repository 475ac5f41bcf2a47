"""What a configuration allows, but its author may not have meant."""

from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.requests import WHOLE
from tidecell.messages.reasons import Facts, Reason
from tidecell.specs.errors import suggest
from tidecell.specs.quantities import format_resource


def cautions_of(cluster: Cluster) -> list[Reason]:
    found = []
    filled = [name for name, pool in cluster.pools.items() if pool.nodes]
    for name, pool in cluster.pools.items():
        if filled and not pool.nodes:
            message = f"no node is in pool {name!r}{suggest(name, filled)}"
            found.append(Reason("empty_pool", message, {"pool": name}))
        promised = sum(tenant.owned.get(pool, (0,))[0] for tenant in cluster.root.children)
        most = pool.ceiling.amounts_in(pool.ceiling.windows).get("gpu", 0) if pool.ceiling else None
        if most is not None and most < promised:
            message = (
                f"jobs may use {format_resource('gpu', most)} of pool {name}, and tenants own "
                f"{format_resource('gpu', promised)}, so a job may wait beside its own free cells"
            )
            facts: Facts = {"pool": name, "short": (promised - most) / WHOLE}
            found.append(Reason("ceiling_below_guarantees", message, facts))
    return found
