import pytest

from tests.contract import Contract, Host
from tests.contract_machines import OnMachines


class TestLocal(Contract, OnMachines):
    @pytest.fixture
    def host(self, shared):
        return Host(shared, everything={"gpu": 2})
