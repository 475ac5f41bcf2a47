"""What holds on every back end."""

import pytest

from tests.contract import Contract, Host
from tests.contract_machines import OnMachines


class TestRay(Contract, OnMachines):
    @pytest.fixture
    def host(self, tidecell):
        return Host(tidecell, everything={"gpu": 4, "tenant": "b", "borrow": False})
