import os

import pytest

from tests.kubernetes.cluster import Cluster
from tests.kubernetes.control_plane import PROGRAMS, find
from tests.kubernetes.dra import Devices


@pytest.fixture(scope="package")
def _control_plane(tmp_path_factory):
    if missing := ", ".join(program for program in PROGRAMS if not find(program)):
        assert "CI" not in os.environ, f"CI must install {missing}"
        pytest.skip(f"{missing}: not found; `make test` installs them if there is micromamba")
    cluster = Cluster(tmp_path_factory.mktemp("control-plane"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(_control_plane, tmp_path):
    """With no nodes or pods. Whatever the test does, the audit must find nothing."""
    cluster = _control_plane
    cluster.begin(tmp_path)
    yield cluster
    printed = cluster.tidecell.printed() if cluster.tidecell.server else ""
    print(printed)  # Pytest shows it if the test failed.
    requests = cluster.requests()
    cluster.clear()
    assert cluster.audit.faults == []
    assert "Traceback" not in printed
    forbidden = [
        f"{each['verb']} {each['requestURI']}"
        for each in requests
        if each["annotations"].get("authorization.k8s.io/decision") == "forbid"
        and not (cluster.may_be_forbidden and cluster.may_be_forbidden in each["requestURI"])
    ]
    assert forbidden == []


@pytest.fixture
def devices(cluster):
    """With NVIDIA's device classes. Whatever the test does, no device may have two claims."""
    devices = Devices(cluster)
    yield devices
    devices.close()
    assert devices.twice == []
