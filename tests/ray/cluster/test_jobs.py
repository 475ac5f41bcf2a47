"""Where jobs run, and what they are sent."""

import json
import math
import time
from zipfile import ZipFile

import pytest

from tests.live import eventually
from tests.ray.cluster.bookings import booked
from tidecell import InputError


def test_an_owner_calls_back_a_loan_which_later_resumes_from_its_checkpoint(tidecell):
    script = """
        cd $TIDECELL_CHECKPOINT_DIR; trap 'echo saved > model; exit 1' TERM
        echo start $TIDECELL_RESTARTS $(cat model 2>/dev/null); sleep 600 & wait
    """
    tidecell.submit("seated", tenant="a", gpu=4, replicas=2)
    tidecell.submit("borrower", script, tenant="a", gpu=4)
    tidecell.writes("borrower", "start 0")
    [lent] = tidecell.client.job("borrower")["replicas"]
    assert lent["on_loan"]

    tidecell.submit("owner", tenant="b", gpu=4)
    tidecell.reaches("owner", "running")
    assert tidecell.nodes_of("owner") == [lent["node"]]
    assert tidecell.client.job("borrower")["reason"]["code"] == "call_back"

    tidecell.client.cancel("seated")
    tidecell.writes("borrower", "start 1")
    assert tidecell.client.logs("borrower") == "start 0\nstart 1 saved\n"


@pytest.mark.parametrize(
    ("strategy", "count", "on_each_node"),
    [
        ("PACK", 6, [2, 4]),
        ("SPREAD", 6, [2, 2, 2]),
        ("STRICT_PACK", 4, [4]),
        ("STRICT_SPREAD", 3, [1, 1, 1]),
    ],
)
def test_each_strategy_places_a_job_as_ray_would(tidecell, strategy, count, on_each_node):
    command = "echo $CUDA_VISIBLE_DEVICES; exec sleep 600"
    tidecell.submit("job", command, strategy=strategy, replicas=count, gpu=1)
    eventually(lambda: tidecell.client.logs("job").count("\n") == count)
    nodes = tidecell.nodes_of("job")
    assert sorted(map(nodes.count, set(nodes))) == on_each_node
    gpus = sorted(gpu for _, gpu in booked(tidecell, "job"))
    assert sorted(map(int, tidecell.client.logs("job").split())) == gpus
    if strategy.startswith("STRICT"):
        with pytest.raises(InputError, match="never"):
            tidecell.submit("more", strategy=strategy, replicas=count + 1, gpu=1)


def test_a_custom_resource_of_rays_is_counted(tidecell):
    tidecell.submit("three", replicas=3, custom={"ssd": 1})
    tidecell.reaches("three", "running")
    assert tidecell.nodes_of("three") == ["n1", "n2", "n3"]
    tidecell.submit("fourth", custom={"ssd": 1})
    assert "ssd" in tidecell.client.why("fourth")["reason"]["message"]
    tidecell.client.cancel("three")
    tidecell.reaches("fourth", "running")


def test_the_folder_is_uploaded_but_for_what_is_ignored(tidecell, tmp_path):
    files = {"run": "#!/bin/sh\nfind . ! -type d | sort; cat data/*", ".gitignore": "*.log\n"}
    files |= {"big.log": "", "venv/pyvenv.cfg": "", "pkg/code.py": "", "../shared/row": "linked\n"}
    for name, text in files.items():
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / name).write_text(text)
    (tmp_path / "job/run").chmod(0o755)
    (tmp_path / "job/data").symlink_to(tmp_path / "shared")
    ran = tidecell.cli("run", "--", "./run", cwd=tmp_path / "job")
    assert ran.stdout.split() == ["./.gitignore", "./data", "./pkg/code.py", "./run", "linked"]
    in_place = tidecell.cli("run", "--no-upload", "--", "pwd", cwd=tmp_path / "job")
    assert in_place.stdout.strip() == str(tmp_path / "job")

    # Each node is sent it once, and keeps it for the next job.
    def copies():
        nodes = tidecell.cluster.node_folders()
        return sorted(f.stat().st_ino for each in nodes for f in each.glob(f"archives/{digest}"))

    fields = {"workdir": tmp_path / "job", "replicas": 6, "strategy": "spread"}
    tidecell.finished(tidecell.submit("many", "./run", **fields))
    [digest] = {
        each.name
        for each in (tidecell.state / "archives").iterdir()
        if "pkg/code.py" in ZipFile(each).namelist()
    }
    assert len(sent := copies()) == 3
    assert tidecell.finished(tidecell.submit("again", "./run", **fields))["state"] == "succeeded"
    assert copies() == sent
    tidecell.client.cancel(tidecell.submit("at-once", **fields))
    eventually(lambda: not [f for n in tidecell.cluster.node_folders() for f in n.glob("work/*")])


def test_a_runtime_env_is_built_by_ray(tidecell, tmp_path):
    with ZipFile(tmp_path / "extra.zip", "w") as archive:
        archive.writestr("extra/greeting.py", "WORD = 'hello'")
    stated = {"py_modules": [f"file://{tmp_path}/extra.zip"], "env_vars": {"WHOM": "Ray"}}
    script = "import os, greeting; print(greeting.WORD, os.environ['WHOM'])"
    tidecell.submit("job", ["python3", "-c", script], runtime_env=stated)
    broken = {"runtime_env": {"py_modules": [f"file://{tmp_path}/missing.zip"]}}
    tidecell.submit("broken", replicas="1..2", **broken)
    service = {"kind": "Service", "name": "web", "command": "true", "upload": False}
    began = time.monotonic()
    tidecell.apply(json.dumps(service | {"resources": {"cpu": 0.01}} | broken))
    tidecell.finished("job")
    assert tidecell.client.logs("job") == "hello Ray\n"
    assert tidecell.finished("broken")["exit_code"] == 126
    assert "missing.zip" in tidecell.client.logs("broken")
    tidecell.writes("web", "missing.zip")
    # It backs off: the second try comes at once, and later ones after 1, 2, 4 s and so on.
    tries = tidecell.client.logs("web").count("cannot prepare")
    assert tries <= 2 + math.log2(1 + time.monotonic() - began)
    tidecell.client.delete("service", "web")
    with pytest.raises(InputError, match="not a file"):
        tidecell.submit("other", runtime_env={"pip": "requirements.txt"})
