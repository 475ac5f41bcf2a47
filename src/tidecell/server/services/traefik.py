"""The name service as a configuration for Traefik's HTTP provider."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from tidecell.messages.traffic import Route

_HEAVIEST = 1000  # Traefik takes whole numbers as weights, so the heaviest endpoint gets this.


def configuration_for(routes: Iterable[Route], api: str) -> dict[str, Any]:
    """`api` is the URL of /v1, as Traefik reaches it."""
    parts: dict[str, dict[str, Any]] = {"routers": {}, "services": {}, "middlewares": {}}
    for route in routes:
        router: dict[str, Any] = {"rule": f"Host(`{route.host}`)", "service": route.host}
        if not route.public:
            router["middlewares"] = [route.host]
            parts["middlewares"][route.host] = _token_check(route, api)
        parts["routers"][route.host] = router
        parts["services"][route.host] = _balancer(route)
    # Traefik refuses a whole configuration that has an empty mapping or list in it.
    filled = {name: part for name, part in parts.items() if part}
    return {"http": filled} if filled else {}


def _balancer(route: Route) -> dict[str, Any]:
    scale = _HEAVIEST / max((each.weight for each in route.endpoints), default=1)
    servers = [
        {"url": f"http://{each.address}", "weight": max(1, round(each.weight * scale))}
        for each in route.endpoints
    ]
    return {"loadBalancer": {"passHostHeader": True} | ({"servers": servers} if servers else {})}


def _token_check(route: Route, api: str) -> dict[str, Any]:
    """Traefik passes a request on only if its token may read the service's endpoints."""
    tenant, _, name = route.name.rpartition("/")
    check = {
        "address": f"{api}/services/{name}/endpoints?limit=1&tenant={quote(tenant, safe='')}",
        "authRequestHeaders": ["Authorization"],
        # The server's answer has no such header, so Traefik removes the caller's token.
        "authResponseHeaders": ["Authorization"],
    }
    return {"forwardAuth": check}
