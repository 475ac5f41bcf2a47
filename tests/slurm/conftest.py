import pytest

from tests.live import Live
from tests.slurm_site import CLUSTER, Site


@pytest.fixture(scope="package")
def _site(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("slurm"))
    try:
        live.up(gpus=4).apply(CLUSTER)
        yield Site(live)
    finally:
        live.close()


@pytest.fixture
def site(_site, tmp_path):
    """One node of 16 CPUs and four A100s, with the test's own folder to submit from."""
    _site.folder = tmp_path
    yield _site
    _site.live.clear()
    assert "Traceback" not in _site.live.printed()
