"""What users write: models, quantities and YAML."""

from tidecell.specs.calendar import Event, Window
from tidecell.specs.configuration import AnyDocument, Configuration, Declaration, Document, Runnable
from tidecell.specs.containers import FromSecret
from tidecell.specs.errors import InputError
from tidecell.specs.hardware import Dataset, Node, Nodes, NodeType, Pool
from tidecell.specs.jobs import FromFile, Job, Resources, Role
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
    "Window",
]
