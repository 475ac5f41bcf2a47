"""The documents that describe the future: events to grow for, and windows of time."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tidecell.specs.base import Name, Spec, TenantName, as_list
from tidecell.specs.fields import Count, Seconds
from tidecell.specs.tenants import Limit
from tidecell.specs.times.schedules import Schedule


class Preparation(Spec):
    """What an event asks of one service. With no `replicas`, Tidecell suggests how many."""

    replicas: Annotated[Count, Field(ge=1)] | None = None
    version: Name | None = None


def _by_name(services: object) -> object:
    names = as_list(services) if isinstance(services, str) else services
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: {} for name in names}
    if isinstance(names, dict):
        return {name: wish or {} for name, wish in names.items()}
    return services


class Event(Schedule):
    """A time of high load, for which services grow ahead."""

    kind: Literal["Event"] = "Event"
    category: Name | None = None
    lead: Seconds = 0.0
    hold: Seconds = 0.0
    services: Annotated[dict[str, Preparation], BeforeValidator(_by_name), Field(min_length=1)]
    approved: bool = False

    @model_validator(mode="after")
    def _check_approval(self) -> Self:
        if self.approved and not all(wish.replicas for wish in self.services.values()):
            raise ValueError(
                "to be approved as it is applied, it must give each service's replicas"
            )
        return self


class Window(Schedule):
    """While it is open, tenants have these higher limits, and these pools take jobs."""

    kind: Literal["Window"] = "Window"
    limits: dict[TenantName, Limit] = {}
    pools: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        if not (self.limits or self.pools):
            raise ValueError("a window needs limits to raise, or pools to open")
        if self.is_relative:
            raise ValueError("a window starts at a date or a time of day, not after a delay")
        return self
