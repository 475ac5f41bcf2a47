"""What the server and the gateway tell each other."""

from dataclasses import dataclass, field

# Latencies are counted in buckets, so that they add up. Bucket N ends at 2 ** (N / 8) seconds.
BUCKETS_IN_A_DOUBLING = 8
Latencies = dict[int, int]
Histogram = dict[tuple[float, float], float]  # The count between each two bounds, in seconds.

TOKEN_HEADER = "Tidecell-Token"  # For callers of a service that has its own use for Authorization.
CHALLENGE = 'Bearer realm="tidecell"'  # The gateway's WWW-Authenticate.


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


@dataclass(slots=True)
class Endpoint:
    """A ready replica of a service."""

    attempt: str
    replica: int
    version: str | None
    address: str  # host:port
    weight: float


@dataclass(slots=True)
class Route:
    """One service as the gateway serves it."""

    service: int
    name: str  # TENANT/NAME
    host: str
    port: int | None  # At the gateway, if it is behind it.
    concurrency: int
    queue: int
    wait: float  # The longest that a request stays in the queue.
    timeout: float
    max_body: int | None
    endpoints: list[Endpoint]
    public: bool = False
    protocol: str = "http"
    sticky: str | None = None  # The header whose value keeps calls on one replica.

    @property
    def carries_tokens(self) -> bool:
        return self.protocol in ("http", "grpc")


@dataclass(slots=True)
class Caller:
    """What one token may call."""

    tenant: str  # The top of its subtree; empty for the whole cluster.
    expires_at: float | None


@dataclass(slots=True)
class Routes:
    """The gateway's whole table, which each new version replaces."""

    version: int
    report_every: float
    routes: list[Route]
    callers: dict[str, Caller] = field(default_factory=dict)  # By the SHA-256 of each token.


@dataclass(slots=True)
class Meter:
    """Totals over some time, for a service or for one replica."""

    requests: int = 0
    errors: int = 0
    busy: float = 0.0  # Seconds in flight, summed over requests.
    latencies: Latencies = field(default_factory=dict)  # Until the head of each answer.


@dataclass(slots=True)
class ServiceTraffic:
    """One service's part of a report."""

    service: int
    total: Meter  # With requests that waited or were shed.
    replicas: dict[str, Meter]  # By attempt.
    waiting: int
    in_flight: int
    fault: str | None = None


@dataclass(slots=True)
class TrafficReport:
    """What the gateway has served since its last report."""

    version: int  # Of the routes in use.
    seconds: float  # Since the report before.
    services: list[ServiceTraffic]
    in_use: list[str]  # The attempts that have requests, or may be given some.
