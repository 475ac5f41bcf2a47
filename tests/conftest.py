import gc
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.dealing import Dealer
from tests.live import Live, pretending
from tests.postgresql import PostgreSQL
from tests.warm import Warm
from tests.workers import group_of_its_own, worker_count
from tidecell.cli import collect_garbage_seldom
from tidecell.store import postgresql_at, sqlite_at

LAST_RELEASE = "4b2e99b"
AS_RELEASED = """#!{python}
import sys
sys.path.insert(0, "{source}")
from tidecell.cli import main
main()
"""

collect_ignore = ["vm", "gpu"]  # `make test-vm` and `make test-gpu` run those.
collect_garbage_seldom()
Live.slackens = 0.1  # Of a wait so far, which `eventually` adds to its next pause.
pytest.register_assert_rewrite("tests.contract", "tests.contract_entering")
# Jobs get this environment, and must find its python3 and torchrun.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Else numpy's threads spin as each server starts.
# A suite that is started with `&` ignores this, so its processes would pass for background jobs.
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
# No test may reach the server of whoever runs the suite.
for variable in [name for name in os.environ if re.match("TIDECELL_(?!TEST_)", name)]:
    del os.environ[variable]


def pytest_xdist_auto_num_workers():
    return worker_count()


def pytest_xdist_make_scheduler(config, log):
    return Dealer(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that the tests have imported.


def pytest_collection_modifyitems(items):
    """The longest first, so that workers end together."""
    first = ["cluster", "ray", "e2e", "kubernetes", "tests"]
    items.sort(key=lambda item: [*first, item.path.parent.name].index(item.path.parent.name))


@pytest.fixture(scope="session", autouse=True)
def _worker():
    with group_of_its_own(), closing(Warm()) as Live.warm:
        yield


@pytest.fixture
def live(tmp_path):
    """A state folder of the test's own, with no server yet."""
    live = Live(tmp_path)
    yield live
    live.close()


@pytest.fixture
def pretended(tmp_path):
    """As `live`, but its server takes any nodes that are declared, and starts no process."""
    live = pretending(tmp_path)
    yield live
    live.close()


@pytest.fixture
def released(tmp_path, pytestconfig):
    """The last release's own program, from the repository's history."""
    command = ["git", "-C", pytestconfig.rootpath, "archive", LAST_RELEASE, "src"]
    if not shutil.which("git") or (got := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("this copy of the repository does not have the last release")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=got.stdout, check=True)
    program = tmp_path / "released"
    program.write_text(AS_RELEASED.format(python=sys.executable, source=tmp_path / "src"))
    program.chmod(0o700)
    return program


@pytest.fixture(scope="module")
def _module_server(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("shared"))
    try:
        yield live.up()
    finally:
        live.close()


@pytest.fixture
def shared(_module_server):
    """An idle server with two pretended GPUs, for tests that leave its documents alone."""
    yield _module_server
    _module_server.clear()


@pytest.fixture(scope="session")
def postgresql():
    server = PostgreSQL()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """The URL of a new one, or None for SQLite."""
    is_sqlite = request.param == "sqlite"
    return None if is_sqlite else request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def engine(database, tmp_path):
    engine = postgresql_at(database) if database else sqlite_at(tmp_path / "odd ?name%.db")
    yield engine
    engine.dispose()


@pytest.fixture
def anyio_backend():
    return "asyncio"
