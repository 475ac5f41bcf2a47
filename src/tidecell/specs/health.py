"""The document that has nodes checked by an admin's command."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from tidecell.specs.base import Command, Labels, Spec
from tidecell.specs.containers import Image, PodTemplate
from tidecell.specs.fields import Seconds


class HealthCheck(Spec):
    """A node passes if the command exits with 0 in time, and is drained if it does not."""

    kind: Literal["HealthCheck"] = "HealthCheck"
    name: Literal["default"] = "default"
    command: Command
    every: Annotated[Seconds, Field(ge=1)] = 900.0
    timeout: Annotated[Seconds, Field(gt=0, le=86400)] = 300.0
    selector: Labels = Field(default_factory=dict)
    image: Image | None = None
    pod: PodTemplate = Field(default_factory=dict)

    def covers(self, labels: Mapping[str, str]) -> bool:
        return self.selector.items() <= labels.items()
