import pytest

from tests.live import kill_replicas
from tests.node.machine import Machine


@pytest.fixture
async def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    machine.runs.close()
    kill_replicas(tmp_path)
