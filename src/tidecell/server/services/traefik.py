"""The name service as a configuration for Traefik's HTTP provider."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from tidecell.messages.traffic import Route

_HEAVIEST = 1000  # Traefik takes whole numbers as weights, so the heaviest endpoint gets this.
# For TCP and UDP it sends the heaviest all until the weights are level, so these are kept small.
_HEAVIEST_FOR_CONNECTIONS = 20


def configuration_for(routes: Iterable[Route], api: str) -> dict[str, Any]:
    """`api` is the URL of /v1, as Traefik reaches it."""
    found: dict[str, dict[str, dict[str, Any]]] = {}

    def add(section: str, part: str, name: str, value: dict[str, Any]) -> None:
        # Traefik refuses a whole configuration that has an empty mapping or list in it.
        found.setdefault(section, {}).setdefault(part, {})[name] = value

    for route in routes:
        name, weights = route.host, _weights(route)
        router: dict[str, Any] = {"service": name}
        if route.carries_tokens:
            if not route.public:
                router["middlewares"] = [name]
                add("http", "middlewares", name, _token_check(route, api))
            add("http", "routers", name, router | {"rule": f"Host(`{name}`)"})
            add("http", "services", name, _balancer(route, weights))
        elif route.public and weights:
            # With no host to route by, each has an entry point of its own.
            router["entryPoints"] = [route.name.lower()]
            rule = {"rule": "HostSNI(`*`)"} if route.protocol == "tcp" else {}
            add(route.protocol, "routers", name, router | rule)
            # Here Traefik weighs services and not servers, so each replica is a service.
            shares = []
            for number, (address, weight) in enumerate(weights.items()):
                one = {"loadBalancer": {"servers": [{"address": address}]}}
                add(route.protocol, "services", f"{name}/{number}", one)
                shares.append({"name": f"{name}/{number}", "weight": weight})
            add(route.protocol, "services", name, {"weighted": {"services": shares}})
    return found


def _weights(route: Route) -> dict[str, int]:
    heaviest = _HEAVIEST if route.carries_tokens else _HEAVIEST_FOR_CONNECTIONS
    scale = heaviest / max((each.weight for each in route.endpoints), default=1)
    return {each.address: max(1, round(each.weight * scale)) for each in route.endpoints}


def _balancer(route: Route, weights: dict[str, int]) -> dict[str, Any]:
    scheme = "h2c" if route.protocol == "grpc" else "http"
    servers = [{"url": f"{scheme}://{at}", "weight": weight} for at, weight in weights.items()]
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
