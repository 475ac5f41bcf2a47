"""Keeping a guarantee that names no type or pool on the one that it had, as others join."""

from tidecell.specs import Configuration

_Stock = tuple[str, str]  # Pool and type.


def with_implied(new: Configuration, old: Configuration) -> Configuration:
    """`new` has other nodes than `old`, and the same tenants."""
    stocks, renamed = _stocks_of(old), _renamed(old, new)
    implied: dict[str, tuple[_Stock, ...]] = {}
    for name, tenant in old.granted_tenants().items():
        had, meant = old.implied.get(name, ()), set[_Stock]()
        for wish in tenant.guarantee:
            found = [stock for stock in (*had, *stocks) if wish.allows(*stock)]
            meant.update(() if wish.pool and wish.type else found[:1])
        if meant:
            in_order = dict.fromkeys(stock for stock in (*had, *stocks) if stock in meant)
            implied[name] = tuple(renamed.get(stock, stock) for stock in in_order)
    return new.model_copy(update={"implied": implied})


def _stocks_of(configuration: Configuration) -> dict[_Stock, None]:
    return dict.fromkeys((node.pool, node.type) for node in configuration.nodes.values())


def _renamed(old: Configuration, new: Configuration) -> dict[_Stock, _Stock]:
    """Where the nodes that are left of a type or pool have all been given another."""
    moves: dict[_Stock, set[_Stock]] = {}
    for name, node in old.nodes.items():
        if now := new.nodes.get(name):
            moves.setdefault((node.pool, node.type), set()).add((now.pool, now.type))
    stocks = _stocks_of(new)
    return {was: now.pop() for was, now in moves.items() if len(now) == 1 and was not in stocks}
