"""Getting into jobs on other nodes."""

import json
import signal
from contextlib import suppress

import pytest

from tests.live import PATIENCE, eventually, is_gone, need, pid_in
from tests.notebooks import evaluated
from tests.serving import fetch
from tidecell import InputError, ServerError


def test_a_real_jupyter_server_is_reached_through_port_forward_and_as_a_notebook(tidecell):
    need("jupyter-server")
    options = {"cwd": tidecell.work, "preexec_fn": lambda: signal.signal(2, signal.SIG_DFL)}
    notebook = tidecell.spawn("notebook", "--name", "lab", "--tenant", "b", "--gpu", 1, **options)
    link = notebook.stdout.readline().strip()
    base, token = link.split("/?token=")
    code = "import os; print(os.environ['TIDECELL_JOB_NAME'], 'x' * 300_000)"
    assert evaluated(base, token, code) == f"lab {'x' * 300_000}\n"
    assert fetch(f"{base}/api/kernels")[0] == 403
    assert token not in tidecell.client.logs("lab") + json.dumps(tidecell.client.job("lab"))

    port = tidecell.client.job("lab")["replicas"][0]["address"].split(":")[1]
    forward = tidecell.spawn("port-forward", "lab", f":{port}")
    base = f"http://{forward.stdout.readline().split()[2]}"
    assert evaluated(base, token, "open('kept', 'w').write('42'); print(6 * 7)") == "42\n"
    with tidecell.client.notebook("lab") as again:
        assert again.url.endswith(token)

    notebook.send_signal(signal.SIGINT)
    assert notebook.wait(PATIENCE) == 128 + signal.SIGINT
    assert tidecell.finished("lab")["state"] == "cancelled"
    tidecell.client.cp("lab", "kept", tidecell.folder / "kept")
    assert (tidecell.folder / "kept").read_text() == "42"


def test_a_command_ends_with_its_nodes_actor_and_the_job_is_then_entered_again(tidecell, tmp_path):
    tidecell.reaches(job := tidecell.submit("entered", tenant="b"), "running")
    with tidecell.client.spawn(job, f"echo $$ > {tmp_path}/pid; exec sleep 600") as process:
        pid = pid_in(tmp_path / "pid")
        tidecell.cluster.actor(process.place["node"]).kill()
        with pytest.raises(ServerError, match="its node"):
            process.wait()
    eventually(lambda: is_gone(pid))

    def enters():
        with suppress(InputError):
            return tidecell.client.exec(job, "echo again")["stdout"] == "again\n"
        return False

    eventually(enters)
