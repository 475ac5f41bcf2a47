"""What may be named in a pod's events, which anyone who can read its namespace reads (rule 13)."""

from tidecell.backends.kubernetes.tenancy import Tenancy
from tidecell.messages.mentions import Mention, told
from tidecell.specs.tenants import is_within


def told_in(namespace: str, text: str, tenancy: Tenancy) -> str:
    """The sentence with only the names that every tenant of that namespace may see."""
    tenants = tenancy.tenants_in(namespace)

    def sees(each: Mention) -> bool:
        if each.kind == "tenant":
            return any(is_within(each.tenant, t) or is_within(t, each.tenant) for t in tenants)
        if not all(is_within(each.tenant, tenant) for tenant in tenants):
            return False
        # Namespaces that no tenant lists share the default tenant, but not their readers.
        home = each.namespace or tenancy.namespace_of(each.tenant)
        return home == namespace or tenancy.is_listed(namespace)

    return told(text, sees)
