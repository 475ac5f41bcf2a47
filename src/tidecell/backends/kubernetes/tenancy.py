"""Which tenants a namespace may use, and which namespace a tenant's own pods go to."""

from collections import Counter

from tidecell.backends.kubernetes.vocabulary import JOBS_NAMESPACE
from tidecell.messages.mentions import mention_tenant, suggest_tenant
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs import Tenant
from tidecell.specs.base import DEFAULT_TENANT, Priority
from tidecell.specs.errors import quote
from tidecell.specs.tenants import is_within, lineage_of

_MOST_IF_UNLISTED: Priority = "P2"


class Tenancy:
    """The mapping between namespaces and tenants in one configuration."""

    def __init__(self, tenants: tuple[Tenant, ...]) -> None:
        self.tenants = tenants
        self._declared = {tenant.name: tenant for tenant in tenants}
        self._known = {DEFAULT_TENANT, *(name for t in tenants for name in lineage_of(t.name))}
        self._queues: dict[str, dict[str, str]] = {}  # By namespace.
        self._listing: dict[str, list[str]] = {}
        for name, tenant in sorted(self._declared.items()):
            for namespace in tenant.namespaces:
                self._listing.setdefault(namespace, []).append(name)

    def is_listed(self, namespace: str) -> bool:
        return namespace in self._listing

    def tenants_in(self, namespace: str) -> list[str]:
        return self._listing.get(namespace, [DEFAULT_TENANT])

    def tenant_for(self, namespace: str, asked: str) -> str:
        allowed = self.tenants_in(namespace)
        if not asked:
            return allowed[0]
        if set(allowed).isdisjoint(lineage_of(asked)):
            message = (
                f"the namespace {namespace} may not use the tenant {quote(asked)}, "
                f"only {', '.join(map(mention_tenant, allowed))}"
            )
            raise RefusedError(Reason("tenant_not_allowed", message))
        if asked not in self._known:
            message = f"there is no tenant {quote(asked)}{suggest_tenant(asked, self._known)}"
            raise RefusedError(Reason("unknown_tenant", message))
        return asked

    def by_queue_name(self, namespace: str) -> dict[str, str]:
        """The tenants that it may use, by each name that fits in a label and means only one."""
        if namespace not in self._queues:
            allowed = set(self.tenants_in(namespace))
            usable = [name for name in self._known if not allowed.isdisjoint(lineage_of(name))]
            found: dict[str, str] = {}
            # A whole name comes last, to overrule the last part of another.
            for spell in (_last_part, lambda n: n.replace("/", "-"), lambda n: n.replace("/", ".")):
                counts = Counter(map(spell, usable))
                found |= {spell(name): name for name in usable if counts[spell(name)] == 1}
            self._queues[namespace] = found if len(usable) > 1 else {}
        return self._queues[namespace]

    def ceiling_of(self, namespace: str, tenant: str) -> tuple[Priority, str]:
        """The highest priority that such a pod may have, and why."""
        caps = [(t.max_priority, f"that is the most for {t.name}") for t in self._above(tenant)]
        if namespace not in self._listing:
            # Else whoever can make a pod anywhere could evict others, and never be evicted.
            caps.append((_MOST_IF_UNLISTED, f"no tenant lists the namespace {namespace}"))
        return max(caps, default=("P0", ""))

    def has_to_itself(self, tenant: str, namespace: str) -> bool:
        """Whether only it and the tenants beneath it use the namespace."""
        users = self._listing.get(namespace, ())
        return namespace != JOBS_NAMESPACE and all(is_within(each, tenant) for each in users)

    def namespace_of(self, tenant: str) -> str:
        return next((t.namespaces[0] for t in self._above(tenant) if t.namespaces), JOBS_NAMESPACE)

    def _above(self, tenant: str) -> list[Tenant]:
        return [self._declared[name] for name in lineage_of(tenant) if name in self._declared]


def _last_part(tenant: str) -> str:
    return tenant.rpartition("/")[2]
