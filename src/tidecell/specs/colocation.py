"""The parts of documents that say how a service shares a node with jobs."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tidecell.specs.base import Spec, Text, matching
from tidecell.specs.fields import Count, Fraction, Ratio, Seconds

Unit = Annotated[
    str, AfterValidator(matching(r"[\w:.@\\][\w:.@\\-]{0,254}", "a unit such as game.service"))
]
DeploymentName = Annotated[
    str,
    AfterValidator(
        matching(r"[a-z0-9-]{1,63}/[a-z0-9.-]{1,253}", "NAMESPACE/NAME of a Deployment or a Fleet")
    ),
]


class Interference(Spec):
    """When batch work is taken to be hurting a service. `Thresholds` has the defaults."""

    enabled: bool | None = None
    samples: Annotated[Count, Field(ge=1, le=100)] | None = None
    sigmas: Annotated[float, Field(ge=0, le=100)] | None = None
    latency_rise: Ratio | None = None
    cpi_rise: Ratio | None = None
    run_queue_delay: Ratio | None = None
    gpu_busy: Fraction | None = None
    gpu_time: Seconds | None = None


@dataclass(slots=True, frozen=True)
class Thresholds:
    """How far a signal must move to count as interference."""

    enabled: bool = True
    samples: int = 3
    sigmas: float = 3.0
    latency_rise: float = 0.3
    cpi_rise: float = 0.1
    run_queue_delay: float = 0.05
    gpu_busy: float = 0.9
    gpu_time: float = 180.0

    @classmethod
    def of(cls, *stated: Interference) -> Self:
        """The defaults, under each of these in turn."""
        return cls(**{key: value for each in stated for key, value in each if value is not None})


class Adopt(Spec):
    """A process, or the pods of a Deployment or an Agones Fleet, that something else starts."""

    pid: Annotated[Count, Field(ge=2, le=2**22)] | None = None
    pid_file: Text | None = None
    unit: Unit | None = None
    deployment: DeploymentName | None = None
    fleet: DeploymentName | None = None
    scale: bool = False  # Whether Tidecell sets the replicas of that Deployment or Fleet.

    @property
    def maker(self) -> Literal["Deployment", "Fleet"] | None:
        """The kind of Kubernetes object that makes its pods."""
        return "Fleet" if self.fleet else "Deployment" if self.deployment else None

    def target(self) -> tuple[str, str]:
        return next((key, str(value)) for key, value in self if value)

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(map(bool, (self.pid, self.pid_file, self.unit, self.deployment, self.fleet))) != 1:
            raise ValueError("give one of pid, pid_file, unit, deployment and fleet")
        if self.scale and not self.maker:
            raise ValueError("only a deployment or a fleet can be scaled")
        return self
