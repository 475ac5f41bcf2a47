import pytest

from tests.contract import Contract, Host
from tests.kubernetes.objects import nodes
from tests.live import eventually


class TestKubernetes(Contract):
    @pytest.fixture
    def host(self, cluster):
        live = cluster.up(nodes(1))
        yield Host(live, everything={"gpu": 8}, fields={"image": "local/python"})
        live.clear()
        eventually(lambda: not cluster.pods())

    def test_a_job_counts_as_resumable_once_it_has_written_a_checkpoint(self, host, cluster):
        cluster.start_agents("n1")
        super().test_a_job_counts_as_resumable_once_it_has_written_a_checkpoint(host)
