import pytest

from tests.backends.kubernetes.listed import decoded
from tests.kubernetes.objects import container
from tidecell.backends.kubernetes.client.amounts import cpu_limit_of, offered, requests_of


@pytest.mark.parametrize(
    ("key", "text", "amounts"),
    [
        ("cpu", "1.5", {"cpu": 1500}),
        ("cpu", "100u", {"cpu": 0}),
        ("memory", "129e6", {"memory": 129_000_000}),
        ("memory", "1E", {"memory": 10**18}),
        ("memory", "1.5Ki", {"memory": 1536}),
        ("memory", "100e198", {"memory": 2**62}),
        ("memory", "1e-99999999999", {"memory": 0}),
        ("hugepages-2Mi", "1Gi", {"hugepages-2Mi": 1024}),
        ("example.com/hugepages-like", "4", {"example.com.hugepages-like": 4}),
        ("nvidia.com/mig-1g.10gb", "7", {"mig-1g.10gb": 7}),
    ],
)
def test_any_quantity_that_the_api_server_takes_is_read(key, text, amounts):
    assert dict(offered({key: text})) == amounts


def test_an_init_container_runs_beside_only_the_sidecars_before_it():
    sidecar, init = container("sidecar", cpu=2, restartPolicy="Always"), container("init", cpu=5)
    assert requests_of(decoded(initContainers=[sidecar, init]).spec)["cpu"] == 7000
    assert requests_of(decoded(initContainers=[init, sidecar]).spec)["cpu"] == 5000


def test_a_pod_has_a_cpu_limit_only_if_each_container_has():
    limited = {"resources": {"limits": {"cpu": 2}}}
    assert cpu_limit_of(decoded(main=limited).spec) == 2
    assert cpu_limit_of(decoded(main=limited, initContainers=[container("init")]).spec) is None
