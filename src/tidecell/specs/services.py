"""The documents that describe online work."""

import re
import shlex
from math import inf
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tidecell.specs import base
from tidecell.specs.colocation import Adopt, Interference
from tidecell.specs.containers import (
    CONTAINER_FIELDS,
    Image,
    PodTemplate,
    PullSecrets,
    Runtime,
    Volumes,
)
from tidecell.specs.errors import quote
from tidecell.specs.fields import Amount, Count, Fraction, Seconds, Size
from tidecell.specs.jobs import MAX_REPLICAS, Environment, Job, Replicas, Resources
from tidecell.specs.quantities import Range, format_seconds
from tidecell.specs.ray import RAY_FIELDS, Digest, RuntimeEnv
from tidecell.specs.times.schedules import Timezone

PRIORITY_OF_TIER: dict[str, base.Priority] = {"gold": "P0", "silver": "P1", "bronze": "P2"}
BUILT_IN_SIGNALS = ("requests", "in_flight", "cpu", "gpu")
RUNNER_VARIABLE = "TIDECELL_RUNNER"

_BUSY = 0.7  # How busy a replica's CPUs or GPUs are kept, unless `capacity` says.
_ADOPTED_PODS = {"gateway": False, "probe": "tcp", "drain": 0}
_ADOPTED_PROCESS = _ADOPTED_PODS | {"tier": "gold", "borrow": False}
_PATH = r"/[!-~]*"


def _probe(text: str) -> str:
    if text not in ("tcp", "grpc", "udp", "none") and not re.fullmatch(_PATH, text):
        raise ValueError(f"{quote(text)} is not tcp, grpc, udp, none or a path such as /healthz")
    return text


Protocol = Literal["http", "grpc", "tcp", "udp"]
Positive = Annotated[Count, Field(ge=1)]
Period = Annotated[Seconds, Field(gt=0)]
Metric = Annotated[
    str, AfterValidator(base.matching(r"[a-zA-Z_:][a-zA-Z0-9_:]*", "a metric's name"))
]
Header = Annotated[str, AfterValidator(base.matching(r"[A-Za-z0-9_.-]+", "a header's name"))]
Handler = Annotated[
    str,
    AfterValidator(base.matching(r"[\w./ -]+:[A-Za-z_]\w*", "a handler such as score.py:handle")),
]


class Slo(base.Spec):
    """The latency and the share of unserved requests that a service must stay within."""

    p99: Period | None = None
    unserved: Annotated[Fraction, Field(gt=0)] = 0.001


class Metrics(base.Spec):
    """Where a service's own Prometheus metrics are: a path on each replica, or one whole URL."""

    url: Annotated[
        str,
        AfterValidator(
            base.matching(rf"{_PATH}|https?://[!-~]+", "a path such as /metrics, or a URL")
        ),
    ] = "/metrics"
    requests: Metric | None = None  # A counter.
    latency: Metric | None = None  # A histogram, in seconds.


class Rollout(base.Spec):
    """The steps by which a new revision replaces the old."""

    canary: Fraction = 0.0
    canary_time: Seconds = 300.0
    step: Annotated[Fraction, Field(ge=0.01)] = 0.25
    step_time: Seconds = 30.0
    unavailable: Count = 0
    max_errors: Fraction = 0.01


class Sessions(base.Spec):
    """The matches, or other long stays, for which a matchmaker asks for a place on a replica."""

    per_replica: Annotated[Count, Field(ge=1, le=1000)] = 1
    spare: Count = 1  # Empty replicas.
    max_length: Period = 3600.0


class _Online(base.Spec):
    name: base.Name
    tenant: base.TenantName = base.DEFAULT_TENANT
    tier: Annotated[Literal["gold", "silver", "bronze"], BeforeValidator(base.as_word)] = "bronze"
    pool: base.Name | None = None
    workdir: base.Text | None = None
    env: Environment = Field(default_factory=dict)
    resources: Resources = Resources()
    selector: base.Selector = Field(default_factory=dict)
    spread_over: base.Name | None = None
    datasets: Annotated[tuple[base.Name, ...], BeforeValidator(base.as_list)] = ()
    version: base.Name | None = None
    port: Annotated[Count, Field(ge=1, le=65535)] | None = None
    public: bool = False
    queue: Count = 1000
    shrink_after: Seconds = 300.0
    image: Image | None = None
    pull_secrets: PullSecrets = ()
    volumes: Volumes = Field(default_factory=dict)
    pod: PodTemplate = Field(default_factory=dict)
    folder: base.Text | None = None  # The user's own, for a replica in an image to see.
    runtime: Runtime | None = None  # The server sets it where Tidecell pulls the image itself.
    profile: base.Name | None = None
    owner: str | None = None
    account: str | None = None
    runtime_env: RuntimeEnv = Field(default_factory=dict)
    upload: bool = True
    archive: Digest | None = None

    @property
    def has_image(self) -> bool:
        return bool(self.image)

    @property
    def key(self) -> str:
        return f"{self.tenant}/{self.name}"

    @property
    def host(self) -> str:
        """Its name as a domain, for balancers that route by one."""
        return ".".join(reversed(self.key.lower().split("/")))


class Service(_Online):
    """Replicas that answer requests until they are deleted."""

    kind: Literal["Service"] = "Service"
    command: base.Command | None = None
    protocol: Annotated[Protocol, BeforeValidator(base.as_word)] = "http"
    replicas: Replicas = Range(1, 1)
    reserve: Count = 0
    strategy: Annotated[
        Literal["pack", "spread", "strict_spread"], BeforeValidator(base.as_word)
    ] = "pack"
    borrow: bool | None = None
    loans_only: bool = False
    warmup: Seconds = 0.0
    probe: Annotated[str, AfterValidator(_probe)] = "tcp"
    start_timeout: Period = 600.0
    drain: Seconds = 10.0
    grace: Seconds = 30.0
    autoscale: bool = True
    forecast: bool = True
    timezone: Timezone | None = None  # Of its tides.
    scale_on: Metric = "requests"
    capacity: Annotated[Amount, Field(gt=0)] | None = None
    slo: Slo = Slo()
    metrics: Metrics | None = None
    rollout: Rollout = Rollout()
    sessions: Sessions | None = None
    gateway: bool = True
    sticky: Header | None = None
    concurrency: Positive = 100
    timeout: Period = 300.0
    max_body: Size | None = None
    adopt: Adopt | None = None
    harvest: bool = True
    whole_cores: bool = False
    interference: Interference = Interference()

    @property
    def scales_itself(self) -> bool:
        is_allowed = not self.adopt or self.adopt.scale
        return self.autoscale and is_allowed and self.replicas.low < self.replicas.high

    @property
    def scales_on_sessions(self) -> bool:
        """Without `sessions`, that word is the name of one of its own metrics."""
        return self.sessions is not None and self.scale_on == "sessions"

    @property
    def is_called_directly(self) -> bool:
        """Whether anybody may reach its replicas without passing the gateway."""
        return self.public and self.sessions is not None

    @property
    def deployment(self) -> str | None:
        """The Kubernetes Deployment, or Agones Fleet, whose pods are its replicas."""
        return (self.adopt.deployment or self.adopt.fleet) if self.adopt else None

    @property
    def most(self) -> int:
        """A range bounds every way of scaling. A single count is only where it begins."""
        if self.adopt and not self.deployment:
            return 1
        return self.replicas.high if self.replicas.low < self.replicas.high else MAX_REPLICAS

    def as_service(self) -> "Service":
        return self

    def replica(self, count: int = 1) -> Job:
        """What the engine places and a back end runs, for so many of its replicas."""
        shared = ("name", "tenant", "pool", "command", "workdir", "resources", "selector")
        placing = ("datasets", "strategy", "borrow")
        hosting = (*CONTAINER_FIELDS, *RAY_FIELDS, "account")
        fields = {key: getattr(self, key) for key in (*shared, *placing, *hosting)}
        if self.loans_only:
            fields["borrow"] = True
        elif self.why_no_loan():
            fields["borrow"] = False
        if self.adopt:
            fields["command"] = ("adopt", *self.adopt.target())  # A back end reads `adopt` itself.
        return Job.model_construct(
            priority=PRIORITY_OF_TIER[self.tier],
            env=self.env | ({"TIDECELL_VERSION": self.version} if self.version else {}),
            replicas=Range(count, count),
            grace=self.grace,
            **fields,
        )

    def why_no_loan(self) -> str | None:
        """Why its matches keep it off loans, if it states no `borrow`."""
        if self.borrow is not None or self.loans_only:
            return None
        if self.sessions and self.sessions.max_length > self.grace:
            # On loan it would count as a spare, and take no session.
            length, grace = format_seconds(self.sessions.max_length), format_seconds(self.grace)
            return f"its sessions' max_length of {length} is longer than its grace of {grace}"
        if self.adopt and self.adopt.fleet:
            return "an owner could wait without end for a match; borrow: true accepts that"
        return None

    def load_for_one(self) -> float | None:
        """How much of its `scale_on` signal one replica takes, if that is known."""
        if self.sessions and self.scales_on_sessions:
            return min(self.capacity or inf, self.sessions.per_replica)
        resources = self.resources
        cpu = 1.0 if resources.cpu is None and not resources.gpu else resources.cpu
        booked = {"cpu": cpu, "gpu": resources.gpu}.get(self.scale_on)
        return self.capacity or (booked * _BUSY if booked else None)

    @model_validator(mode="before")
    @classmethod
    def _default_for_adoption(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and (adopt := data.get("adopt"))):
            return data
        stated = dict(adopt) if isinstance(adopt, dict | Adopt) else {}
        has_pods = stated.get("deployment") or stated.get("fleet")
        return (_ADOPTED_PODS if has_pods else _ADOPTED_PROCESS) | data

    @model_validator(mode="before")
    @classmethod
    def _default_for_sessions(cls, data: Any) -> Any:
        has_sessions = isinstance(data, dict) and data.get("sessions") is not None
        return {"scale_on": "sessions"} | data if has_sessions else data

    @model_validator(mode="before")
    @classmethod
    def _default_for_protocol(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("adopt"):
            return data
        protocol = base.as_word(data.get("protocol"))
        defaults: dict[str, object] = {"probe": protocol} if protocol in ("grpc", "udp") else {}
        if protocol in ("tcp", "udp") and data.get("gateway", True):
            # Its load is the connections that are open, and one replica holds many.
            defaults |= {"concurrency": 1000}
            if not data.get("metrics") and data.get("sessions") is None:
                defaults |= {"scale_on": "in_flight"}
        return defaults | data

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        if self.sticky and self.protocol in ("tcp", "udp"):
            raise ValueError(
                f"sticky names a header, and {self.protocol} has none. "
                "Each caller stays on one replica without it"
            )
        if self.sticky and not self.gateway:
            raise ValueError("only the gateway keeps calls together, so sticky needs gateway: true")
        if self.max_body is not None and self.protocol != "http":
            raise ValueError(f"max_body is for http, and this service speaks {self.protocol}")
        return self

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        if self.whole_cores and not self.resources.cpu:
            raise ValueError("whole_cores needs resources.cpu, to say how many")
        if self.adopt:
            unset: dict[str, object] = {
                "command": None,
                "image": None,
                "pull_secrets": (),
                "volumes": {},
                "pod": {},
                "sessions": None,
            }
            fixed = (
                unset
                | {"whole_cores": False}
                | (_ADOPTED_PODS if self.deployment else _ADOPTED_PROCESS | {"replicas": (1, 1)})
            )
            wrong = [key for key, value in fixed.items() if getattr(self, key) != value]
            if wrong or (self.resources.gpu and not self.deployment):
                key = wrong[0] if wrong else "resources.gpu"
                raise ValueError(f"Tidecell only watches what it adopts, so leave {key} out")
        return self

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.reserve > self.most:
            raise ValueError(
                f"reserve is {self.reserve}, but it has at most {self.most:,} replicas"
            )
        if self.loans_only and (self.reserve or self.borrow is False):
            raise ValueError("with loans_only it has no seats, so no reserve and no borrow: false")
        if self.scales_on_sessions:
            return self
        if self.scale_on not in BUILT_IN_SIGNALS and not self.metrics:
            message = f"scale_on is none of {', '.join(BUILT_IN_SIGNALS)}, so it needs `metrics`"
            raise ValueError(message)
        outside = self.metrics is not None and not self.metrics.url.startswith("/")
        if self.scales_itself and not (self.gateway or outside):
            if not self.replicas.low:
                raise ValueError(
                    "nothing could wake it from 0 replicas but the gateway or a whole metrics.url"
                )
            if self.scale_on in ("requests", "in_flight") and not self.metrics:
                raise ValueError(
                    f"with gateway: false, it needs `metrics` to count its {self.scale_on}"
                )
        by_latency = self.scale_on == "requests" and self.slo.p99
        if self.scales_itself and not (self.load_for_one() or by_latency):
            signal = "requests a second" if self.scale_on == "requests" else self.scale_on
            raise ValueError(
                f"to scale by itself it needs a capacity: the {signal} for one replica. "
                "Or say autoscale: false"
            )
        return self


class Function(_Online):
    """A Python handler. It is a service whose command is Tidecell's runner."""

    kind: Literal["Function"] = "Function"
    handler: Handler
    python: base.Text = "python3"
    replicas: Replicas = Range(0, 8)
    loans_only: bool = True
    concurrency: Positive = 1
    timeout: Period = 30.0
    start_timeout: Period = 60.0
    max_body: Size = 6 * 2**20

    def as_service(self) -> Service:
        arguments = shlex.join([self.handler, str(self.timeout)])
        own: dict[str, Any] = {
            "command": f'exec {shlex.quote(self.python)} "${RUNNER_VARIABLE}" {arguments}',
            "scale_on": "in_flight",
            "capacity": self.concurrency,
            "forecast": False,
            "drain": 0.0,
            "kind": "Service",
            # The runner enforces the timeout, and needs time to say so.
            "timeout": self.timeout + 5,
            "grace": self.timeout + 10,
        }
        shared = {key: value for key, value in self if key in Service.model_fields}
        return Service.model_construct(None, **shared | own)


Online = Annotated[Service | Function, Field(discriminator="kind")]
