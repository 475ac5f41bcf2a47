import pytest

from tests.live import eventually
from tests.ray.cluster.bookings import TENANTS
from tests.rays import OnRay, RayCluster, need_offline


@pytest.fixture(scope="package")
def _server(tmp_path_factory):
    need_offline()
    cluster = RayCluster()
    server = OnRay(tmp_path_factory.mktemp("ray"), cluster)
    try:
        cluster.start(resources={"ssd": 1})
        server.up()
        eventually(lambda: len(ready(server)) == 3)
        server.apply(TENANTS)
        yield server
    finally:
        server.close()
        cluster.close()


@pytest.fixture
def tidecell(_server):
    yield _server
    print(_server.printed())  # Pytest shows it if the test failed.
    _server.clear()
    assert "Traceback" not in _server.printed()


def ready(tidecell):
    return [each["name"] for each in tidecell.client.nodes() if each["state"] == "ready"]
