import pytest

from tests.contract import Contract, Host
from tests.kubernetes.objects import an, nodes
from tests.live import eventually

SIZE, SHARED = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
CLAIM = {"storageClassName": "", "volumeName": "contract", "resources": {"requests": SIZE}}


class TestKubernetes(Contract):
    @pytest.fixture
    def host(self, cluster):
        volume = SHARED | {"capacity": SIZE, "hostPath": {"path": "/shared"}}
        cluster.apply(
            an("v1", "PersistentVolume", "contract", spec=volume),
            an(
                "v1",
                "PersistentVolumeClaim",
                "tidecell-checkpoints",
                "tidecell-jobs",
                spec=SHARED | CLAIM,
            ),
        )
        live = cluster.up(nodes(1))
        cluster.kubectl(
            "-n", "tidecell-jobs", "wait", "pvc", "--all", "--for=jsonpath={.status.phase}=Bound"
        )
        yield Host(live, everything={"gpu": 8}, fields={"image": "local/python"})
        live.clear()
        eventually(lambda: not cluster.pods())
        cluster.kubectl("delete", "--wait=false", "-n", "tidecell-jobs", "pvc", "--all")
        cluster.kubectl("delete", "pv", "contract")
