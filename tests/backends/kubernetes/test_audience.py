import pytest

from tidecell.backends.kubernetes.audience import told_in
from tidecell.backends.kubernetes.tenancy import Tenancy
from tidecell.messages.mentions import mention
from tidecell.specs import Tenant

LISTED = {"lab": ["lab", "lab-2", "joint"], "shop": ["joint"]}
TENANCY = Tenancy(tuple(Tenant(name=name, namespaces=each) for name, each in LISTED.items()))


@pytest.mark.parametrize(
    ("read_in", "tenant", "runs_in", "is_named"),
    [
        ("lab", "lab/app", "lab-2", True),
        ("lab", "lab", "", True),
        ("lab", "shop", "joint", False),
        ("joint", "lab", "joint", False),
        ("team", "default", "team", True),
        ("team", "default", "other-team", False),
        ("team", "default", "", False),
        ("tidecell-jobs", "default", "", True),
        ("tidecell-jobs", "unlisted", "", False),
    ],
)
def test_work_is_named_if_every_tenant_there_may_see_it(read_in, tenant, runs_in, is_named):
    told = told_in(read_in, mention("train", tenant, namespace=runs_in), TENANCY)
    assert told == ("train" if is_named else "another tenant's work")
