"""Everything that an admin has declared, as one immutable value."""

from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter
from typing import Annotated

from pydantic import Field

from tidecell.specs.base import DEFAULT_TENANT, Spec
from tidecell.specs.calendar import Event, Window
from tidecell.specs.errors import InputError, suggest
from tidecell.specs.hardware import Dataset, Node, Nodes, NodeType, Pool
from tidecell.specs.health import HealthCheck
from tidecell.specs.hostlists import MAX_HOSTS, expand_hosts
from tidecell.specs.identity import IdentityProvider
from tidecell.specs.jobs import Job
from tidecell.specs.levels import IN_EVERY_NODE, Levels, Topology, levels_for
from tidecell.specs.money import Prices
from tidecell.specs.notices.channels import Channel
from tidecell.specs.profiles import Profile
from tidecell.specs.services import Function, Service
from tidecell.specs.settings import Settings
from tidecell.specs.tenants import QuotaRequest, Tenant, lineage_of

Declaration = (
    NodeType
    | Nodes
    | Topology
    | Pool
    | Dataset
    | Tenant
    | Window
    | Prices
    | Profile
    | Settings
    | IdentityProvider
    | HealthCheck
    | Channel
)
Runnable = Job | Service | Function
AnyDocument = Declaration | Runnable | Event | QuotaRequest
Document = Annotated[AnyDocument, Field(discriminator="kind")]

_FIELDS = {
    "NodeType": "node_types",
    "Nodes": "nodes",
    "Pool": "pools",
    "Dataset": "datasets",
    "Window": "windows",
    "Prices": "prices",
    "Profile": "profiles",
    "Channel": "channels",
}


class Configuration(Spec):
    """The hardware, tenants and settings. Applying documents gives another one."""

    node_types: dict[str, NodeType] = {}
    nodes: dict[str, Node] = {}
    topology: Topology | None = None
    pools: dict[str, Pool] = {}
    datasets: dict[str, Dataset] = {}
    windows: dict[str, Window] = {}
    # Oldest guarantee first, because broken hardware is charged to the newest.
    tenants: tuple[Tenant, ...] = ()
    settings: Settings = Settings()
    prices: dict[str, Prices] = {}
    profiles: dict[str, Profile] = {}
    identity_provider: IdentityProvider | None = None
    health_check: HealthCheck | None = None
    channels: dict[str, Channel] = {}
    grants: tuple[QuotaRequest, ...] = ()  # Those that are in force.
    # The pools and types that each tenant's guarantees had where they name none, oldest first.
    implied: dict[str, tuple[tuple[str, str], ...]] = {}

    def tenant_names(self) -> set[str]:
        """Those that work may belong to, once any is declared."""
        return {DEFAULT_TENANT, *(name for each in self.tenants for name in lineage_of(each.name))}

    def inner_levels(self) -> frozenset[str]:
        """The node, and the levels inside any type of node."""
        own = (level for each in self.node_types.values() for level in each.levels)
        return IN_EVERY_NODE.union(own).difference(self.topology.levels if self.topology else ())

    def levels(self) -> Levels:
        """Those above the node."""
        inner, levels = self.inner_levels(), levels_for(self.topology, self.nodes.values())
        return {level: labels for level, labels in levels.items() if level not in inner}

    def allows_tenant(self, name: str) -> bool:
        """Whether work may belong to it. Most work names a declared one, which is quick to see."""
        if not self.tenants or name in map(attrgetter("name"), self.tenants):
            return True
        return name in self.tenant_names()

    def granted_tenants(self) -> dict[str, Tenant]:
        """With their grants, which count as the newest guarantees."""
        tenants = {tenant.name: tenant for tenant in self.tenants}
        for grant in self.grants:
            own = tenants.pop(grant.tenant, None) or Tenant(name=grant.tenant)
            tenants[grant.tenant] = grant.granted_to(own)
        return tenants

    def applying(self, declarations: Iterable[Declaration]) -> "Configuration":
        """A copy in which each document replaces the one of its kind and name."""
        given = _distinct(declarations)
        types = self.node_types | {d.name: d for d in given if isinstance(d, NodeType)}
        tenants = {tenant.name: tenant for tenant in self.tenants}
        for new in given:
            if isinstance(new, Tenant):
                old = tenants.get(new.name)
                if old and (old.guarantee, old.pinned) != (new.guarantee, new.pinned):
                    del tenants[new.name]
                tenants[new.name] = new
        return Configuration.model_construct(
            node_types=types,
            nodes=self.nodes | _each_node([d for d in given if isinstance(d, Nodes)], types),
            topology=_checked(next((d for d in given if isinstance(d, Topology)), None), types)
            or self.topology,
            pools=self.pools | {d.name: d for d in given if isinstance(d, Pool)},
            datasets=self.datasets | {d.name: d for d in given if isinstance(d, Dataset)},
            windows=self.windows | {d.name: d for d in given if isinstance(d, Window)},
            prices=_agreeing(self.prices | {d.name: d for d in given if isinstance(d, Prices)}),
            profiles=self.profiles | {d.name: d for d in given if isinstance(d, Profile)},
            identity_provider=next(
                (d for d in given if isinstance(d, IdentityProvider)), self.identity_provider
            ),
            health_check=next((d for d in given if isinstance(d, HealthCheck)), self.health_check),
            channels=self.channels | {d.name: d for d in given if isinstance(d, Channel)},
            grants=self.grants,
            implied=self.implied,
            tenants=tuple(tenants.values()),
            settings=next((d for d in given if isinstance(d, Settings)), self.settings),
        )

    def without(self, kind: str, name: str) -> "Configuration":
        """A copy less one document. For `Nodes`, the name is a host list."""
        if kind == "Settings":
            return self.model_copy(update={"settings": Settings()})
        if kind == "Topology":
            if not (self.topology and name == self.topology.name):
                raise InputError(f"there is no Topology {name!r}")
            return self.model_copy(update={"topology": None})
        if kind == "IdentityProvider":
            if not (self.identity_provider and name == self.identity_provider.name):
                raise InputError(f"there is no IdentityProvider {name!r}")
            return self.model_copy(update={"identity_provider": None})
        if kind == "HealthCheck":
            if not (self.health_check and name == self.health_check.name):
                raise InputError(f"there is no HealthCheck {name!r}")
            return self.model_copy(update={"health_check": None})
        if kind == "Tenant":
            known = [tenant.name for tenant in self.tenants]
            if name not in known:
                raise InputError(f"there is no Tenant {name!r}{suggest(name, known)}")
            rest = tuple(tenant for tenant in self.tenants if tenant.name != name)
            implied = {tenant: own for tenant, own in self.implied.items() if tenant != name}
            return self.model_copy(update={"tenants": rest, "implied": implied})
        kept = dict(getattr(self, _FIELDS[kind]))
        try:
            names = expand_hosts(name) if kind == "Nodes" else [name]
        except ValueError as error:
            raise InputError(str(error)) from None
        for each in dict.fromkeys(names):
            if kept.pop(each, None) is None:
                raise InputError(f"there is no {kind} {each!r}{suggest(each, kept)}")
        if kind == "NodeType" and (users := [n for n, v in self.nodes.items() if v.type == name]):
            raise InputError(f"NodeType {name!r} is still the type of node {users[0]}")
        return self.model_copy(update={_FIELDS[kind]: kept})


def _distinct(declarations: Iterable[Declaration]) -> list[Declaration]:
    seen: dict[tuple[str, str], Declaration] = {}
    for document in declarations:
        subject = (document.kind, document.name)
        if subject in seen:
            raise InputError(f"{document.kind} {document.name!r} is declared twice", subject)
        seen[subject] = document
    return list(seen.values())


def _checked(topology: Topology | None, types: dict[str, NodeType]) -> Topology | None:
    for each in types.values():
        if topology and (both := each.levels.keys() & topology.levels):
            message = (
                f"{min(both)!r} is a level inside nodes of type {each.name}; choose another name"
            )
            raise InputError(message, (topology.kind, topology.name))
    return topology


def _agreeing(prices: dict[str, Prices]) -> dict[str, Prices]:
    for one, other in pairwise(sorted(prices.values(), key=lambda each: each.since)):
        both = f"Prices {one.name!r} and {other.name!r}"
        if one.currency != other.currency:
            raise InputError(f"{both} differ in currency", (other.kind, other.name))
        if one.since == other.since:
            raise InputError(
                f"{both} begin together; give one a later since", (other.kind, other.name)
            )
    return prices


def _each_node(groups: list[Nodes], types: dict[str, NodeType]) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for group in groups:
        subject = (group.kind, group.name)
        if group.type is None and len(types) != 1:
            raise InputError(f"these nodes need a type{suggest('', types)}", subject)
        type_name = group.type or next(iter(types))
        if type_name not in types:
            hint = suggest(type_name, types)
            raise InputError(f"there is no NodeType {type_name!r}{hint}", subject)
        node = Node(type=type_name, pool=group.pool, rack=group.rack, labels=group.labels)
        for name in expand_hosts(group.names):
            if name in nodes:
                raise InputError(f"node {name} is declared twice", subject)
            nodes[name] = node
        if len(nodes) > MAX_HOSTS:
            raise InputError(f"a cluster has at most {MAX_HOSTS:,} nodes", subject)
    return nodes
