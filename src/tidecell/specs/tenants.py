"""The documents that give a team its guarantee, limit and weight, for good or for a while."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tidecell.specs import base
from tidecell.specs.fields import Amount, Count, Rate, Seconds, Size
from tidecell.specs.hardware import Custom
from tidecell.specs.money import Budget
from tidecell.specs.quantities import thousandths
from tidecell.specs.times.dates import Moment

Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]


class Guarantee(base.Spec):
    """Some cells of one level. `type` and `pool` may be left out where there is only one."""

    type: base.Name | None = None
    pool: base.Name | None = None
    cell: base.Name
    count: Count = 1
    within: base.Name | None = None  # They all lie in one domain of this level.

    def allows(self, pool: str, node_type: str) -> bool:
        return self.pool in (None, pool) and self.type in (None, node_type)


class Limit(base.Spec):
    """A cap on all that a tenant and its descendants use, loans included."""

    gpu: Amount | None = None
    gpu_memory: Size | None = None
    cpu: Amount | None = None
    memory: Size | None = None
    disk: Size | None = None
    bandwidth: Rate | None = None
    custom: Custom = {}

    def amounts(self) -> dict[str, int]:
        """The stated caps, in the core's units."""
        stated = {name: value for name, value in self if name != "custom" and value is not None}
        for name in stated.keys() & {"gpu", "cpu"}:
            stated[name] = thousandths(stated[name])
        return stated | self.custom


class Report(base.Spec):
    """Where and when a tenant's weekly report is sent. The hour is in UTC."""

    webhook: Annotated[str, AfterValidator(base.matching(r"https?://[!-~]+", "an HTTP URL"))]
    day: Annotated[Weekday, BeforeValidator(base.as_word)] = "monday"
    hour: Annotated[Count, Field(le=23)] = 8


class Tenant(base.Spec):
    """A team or project: its guarantee, its limit and its weight."""

    kind: Literal["Tenant"] = "Tenant"
    name: base.TenantName
    guarantee: Annotated[tuple[Guarantee, ...], BeforeValidator(base.as_list)] = ()
    pinned: base.HostList | None = None
    limit: Limit = Limit()
    weight: Annotated[float, Field(ge=0, le=1e12)] = 1.0
    max_priority: base.Priority = "P0"
    max_queued: Count | None = None
    # On Kubernetes: their pods may use this tenant and those under it.
    namespaces: Annotated[tuple[base.Namespace, ...], BeforeValidator(base.as_list)] = ()
    budget: Budget | None = None
    report: Report | None = None


class QuotaRequest(base.Spec):
    """More cells, or a higher limit, for a while. With no `start` it begins once it is approved."""

    kind: Literal["QuotaRequest"] = "QuotaRequest"
    name: base.Name
    tenant: base.TenantName = base.DEFAULT_TENANT
    guarantee: Annotated[tuple[Guarantee, ...], BeforeValidator(base.as_list)] = ()
    limit: Limit = Limit()  # On top of the tenant's own.
    start: Moment | None = None
    duration: Annotated[Seconds, Field(gt=0)]
    reason: Annotated[str, Field(max_length=2000)] = ""

    @property
    def key(self) -> str:
        return f"{self.tenant}/{self.name}"

    def granted_to(self, tenant: Tenant) -> Tenant:
        own, more = tenant.limit, self.limit
        sums = {
            k: v + getattr(more, k)
            for k, v in own
            if k != "custom" and None not in (v, getattr(more, k))
        }
        custom = {name: most + more.custom.get(name, 0) for name, most in own.custom.items()}
        limit = own.model_copy(update=sums | {"custom": custom})
        return tenant.model_copy(
            update={"guarantee": tenant.guarantee + self.guarantee, "limit": limit}
        )

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        if not (self.guarantee or self.limit.amounts()):
            raise ValueError("a request needs a guarantee or a limit to ask for")
        return self


def lineage_of(tenant: str) -> list[str]:
    """Itself first, and then its ancestors."""
    return [tenant.rsplit("/", up)[0] for up in range(tenant.count("/") + 1)]


def is_within(tenant: str, top: str) -> bool:
    """Whether it is that tenant or beneath it. The root's name is empty."""
    return not top or tenant == top or tenant.startswith(f"{top}/")
