"""What users write: models, quantities and YAML."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidecell.specs.calendar import Event, Window
    from tidecell.specs.configuration import (
        AnyDocument,
        Configuration,
        Declaration,
        Document,
        Runnable,
    )
    from tidecell.specs.containers import FromSecret
    from tidecell.specs.errors import InputError
    from tidecell.specs.hardware import Dataset, Node, Nodes, NodeType, Pool
    from tidecell.specs.health import HealthCheck
    from tidecell.specs.identity import IdentityProvider
    from tidecell.specs.jobs import FromFile, Job, Resources, Role
    from tidecell.specs.levels import Topology
    from tidecell.specs.money import Prices
    from tidecell.specs.profiles import Profile
    from tidecell.specs.services import Function, Service
    from tidecell.specs.settings import Settings
    from tidecell.specs.tenants import Guarantee, Limit, QuotaRequest, Tenant

__all__ = [
    "AnyDocument",
    "Configuration",
    "Dataset",
    "Declaration",
    "Document",
    "Event",
    "FromFile",
    "FromSecret",
    "Function",
    "Guarantee",
    "HealthCheck",
    "IdentityProvider",
    "InputError",
    "Job",
    "Limit",
    "Node",
    "NodeType",
    "Nodes",
    "Pool",
    "Prices",
    "Profile",
    "QuotaRequest",
    "Resources",
    "Role",
    "Runnable",
    "Service",
    "Settings",
    "Tenant",
    "Topology",
    "Window",
]

_NAMES_IN = {
    "calendar": "Event Window",
    "configuration": "AnyDocument Configuration Declaration Document Runnable",
    "containers": "FromSecret",
    "errors": "InputError",
    "hardware": "Dataset Node Nodes NodeType Pool",
    "health": "HealthCheck",
    "identity": "IdentityProvider",
    "jobs": "FromFile Job Resources Role",
    "levels": "Topology",
    "money": "Prices",
    "profiles": "Profile",
    "services": "Function Service",
    "settings": "Settings",
    "tenants": "Guarantee Limit QuotaRequest Tenant",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Lazily, since building the models takes longer than most commands do.
        for module, names in _NAMES_IN.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
