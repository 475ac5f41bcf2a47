"""The package works when it is installed, away from the checkout."""

import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.live import Live

CLUSTER = "{kind: NodeType, name: t, cpu: 8, memory: 8Gi, gpu: 2}\n---\n{kind: Nodes, names: n1}"


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path, pytestconfig):
    """A repository that holds the working tree, less what git ignores."""
    root, copy = pytestconfig.rootpath, tmp_path / "source"
    shutil.copytree(root / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "all"]):
        call(*git, *command)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_up_run_and_simulate(tmp_path, source, way):
    target = f"git+file://{source}"
    if way == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        target = next(tmp_path.glob("*.whl"))
    # The dependencies are this environment's, so that the test needs no network.
    venv.create(tmp_path / "venv")
    [packages] = (tmp_path / "venv/lib").glob("python*/site-packages")
    python = tmp_path / "venv/bin/python"
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    call(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--force-reinstall",
        "--no-deps",
        target,
    )
    assert call(python, "-c", "import tidecell; print(tidecell.__file__)").startswith(str(packages))

    (tmp_path / "elsewhere").mkdir()
    live = Live(tmp_path / "elsewhere", program=tmp_path / "venv/bin/tidecell")
    try:
        assert live.up().cli("run", "--gpu", 1, "--", "echo", "hello").stdout == "hello\n"
        for path in ("/", "/static/map.js", "/static/console.css"):
            assert live.http("GET", path).status_code == 200
        trace = live.write("job,submit,duration,gpu\na,0,10,1\n", "trace.csv")
        live.cli("simulate", live.write(CLUSTER), "--trace", trace, "--out", "out")
        assert "<html" in (live.folder / "out/report.html").read_text()
    finally:
        live.close()
