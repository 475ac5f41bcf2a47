import pytest

from tests.contract import Contract, Host


class TestLocal(Contract):
    @pytest.fixture
    def host(self, shared):
        return Host(shared, everything={"gpu": 2})
