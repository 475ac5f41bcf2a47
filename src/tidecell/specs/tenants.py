"""The document that gives a team its guarantee, limit and weight."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tidecell.specs.base import HostList, Name, Namespace, Priority, Spec, TenantName, as_list
from tidecell.specs.hardware import Custom
from tidecell.specs.quantities import Amount, Count, Rate, Size, thousandths


class Guarantee(Spec):
    """Some cells of one level. `type` and `pool` may be left out where there is only one."""

    type: Name | None = None
    pool: Name | None = None
    cell: Name
    count: Count = 1


class Limit(Spec):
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


class Tenant(Spec):
    kind: Literal["Tenant"] = "Tenant"
    name: TenantName
    guarantee: Annotated[tuple[Guarantee, ...], BeforeValidator(as_list)] = ()
    pinned: HostList | None = None
    limit: Limit = Limit()
    weight: Annotated[float, Field(ge=0, le=1e12)] = 1.0
    max_priority: Priority = "P0"
    max_queued: Count | None = None
    # On Kubernetes: their pods may use this tenant and those under it.
    namespaces: Annotated[tuple[Namespace, ...], BeforeValidator(as_list)] = ()
