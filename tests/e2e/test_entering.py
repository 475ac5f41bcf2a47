"""Getting into jobs on this machine. `tests/contract_entering.py` has what holds everywhere."""

import asyncio
import json
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from functools import partial

import aiohttp
import pytest

from tests.contract_entering import ECHO, echoed
from tests.live import FOREVER, PATIENCE, eventually, free_port, is_gone, pid_in
from tests.terminals import Terminal
from tidecell import Client, InputError, ServerError


def running(live, name, *command, **fields):
    live.reaches(job := live.submit(name, *command, **fields), "running")
    return job


def last_message(live, path, *messages):
    """What the server says last to a client that is not ours."""
    url, token = ((live.state / name).read_text().strip() for name in ("url", "token"))

    async def talk():
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session,
            session.ws_connect(f"{url}/v1{path}") as tunnel,
        ):
            for each in messages:
                await (tunnel.send_bytes if isinstance(each, bytes) else tunnel.send_str)(each)
            async for answer in tunnel:
                said = answer.json() if isinstance(answer.data, str) else {}
                if said.keys() & {"refused", "error", "exit_code"}:
                    return said
        return None

    return asyncio.run(asyncio.wait_for(talk(), PATIENCE))


def test_a_command_has_the_replicas_gpus_groups_limits_and_secrets(shared):
    (shared.folder / "key").write_text("hunter2\n")
    show = "cat /proc/self/cgroup /proc/self/limits; nice; umask; pwd; env | sort"
    fields = {"gpu": 1, "memory": "200Mi", "env": {"KEY": {"file": "key"}}}
    job = running(shared, "confined", f"{show}; echo end; sleep 600", **fields)
    shared.writes(job, "end\n")
    said = shared.client.exec(job, f"{show}; echo end")["stdout"]
    assert said == shared.client.logs(job)
    assert "KEY=hunter2\n" in said
    assert shared.client.exec(job, "echo $KEY", workdir="..")["stdout"] == "hunter2\n"


def test_bad_input_changes_nothing_and_names_the_cause(shared):
    job = running(shared, "gang", replicas=2, gpu=1)
    shared.submit("waits", gpu=2)
    shared.submit("sweep", array=2)
    shared.finished(shared.submit("over", "true"))
    before = shared.client.audit(), shared.client.jobs(states=["waiting"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = taken.getsockname()[1]
        for words, cause in {
            "exec gan -- true": "did you mean 'gang'",
            "exec gang": "give a command",
            "exec -it gang": "needs a terminal",
            "exec waits -- true": "is waiting",
            "exec over -- true": "has finished",
            "exec sweep -- true": "name one job of it, such as sweep-0",
            "exec gang --replica 2 -- true": "no replica main 2 just now; those that run are",
            "exec gang --role actor -- true": "has no role 'actor'; expected one of main",
            "exec gang -e A -- true": "is not NAME=VALUE",
            "exec gang -e =1 -- true": "cannot name an environment variable",
            "port-forward gang http": "is not PORT, LOCAL:PORT or :PORT",
            "port-forward gang 70000": "from 1 to 65535",
            "port-forward gang 80:0": "from 1 to 65535",
            f"port-forward gang {busy}": f"already in use; `:{busy}` takes any free port",
            "port-forward gang 8000 --address 127.0.0.1.1": "no address of this machine\n",
            "port-forward over 8000": "has finished",
            "notebook gang": "is not a notebook",
            "notebook gang --gpu 1": "has its settings already",
            f"notebook --port {busy}": "already in use",
            "notebook --gpu lots": "gpu",
        }.items():
            assert cause in shared.cli(*words.split(), code=2).stderr, words
    for command, options, cause in (
        ([], {}, "the command is empty"),
        (["a\0b"], {}, "NUL"),
        (["a\udcff"], {}, "UTF-8"),
        (["true"], {"env": {"A": "x" * 200_000}}, "A has over 130,000 bytes"),
        (["true"], {"env": {"A": "x" * 5_000_000}}, "over 4Mi"),
        (["true"], {"terminal": (-1, 80)}, "terminal"),
    ):
        with pytest.raises(InputError, match=cause):
            shared.client.exec(job, command, **options)
    for first, cause in (
        (b"\0", "JSON object"),
        ("[]", "JSON object"),
        ('{"comand": 1}', "comman"),
    ):
        assert cause in last_message(shared, f"/jobs/{job}/exec", first)["refused"]
    assert (shared.client.audit(), shared.client.jobs(states=["waiting"])) == before

    cat = json.dumps({"command": "cat; sleep 600", "stdin": True})
    for later, cause in (
        ([b"\1x"], "byte 0"),
        (['{"signal": 99}'], "64"),
        ([b"\0"] * 2, "its end"),
    ):
        assert cause in last_message(shared, f"/jobs/{job}/exec", cat, *later)["refused"]
    assert shared.state_of(job) == "running"
    assert "Traceback" not in shared.printed()


def test_ctrl_c_twice_leaves_a_command_that_ignores_it(shared):
    job = running(shared, "deaf")
    script = "trap 'echo heard' INT; echo ready; while :; do sleep 0.05; done"
    as_in_a_shell = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = shared.spawn("exec", job, "--", "sh", "-c", script, preexec_fn=as_in_a_shell)
    assert command.stdout.readline() == "ready\n"
    command.send_signal(signal.SIGINT)
    assert command.stdout.readline() == "heard\n"
    eventually(lambda: command.send_signal(signal.SIGINT) or command.poll() is not None)
    assert command.returncode in (128 + signal.SIGINT, -signal.SIGINT)


def test_the_leader_is_entered_by_default(shared):
    role = {"resources": {"cpu": 0.01}}
    job = running(shared, "roles", roles={"actor": role, "learner": role | {"leader": True}})
    assert shared.client.exec(job, "echo $TIDECELL_ROLE")["stdout"] == "learner\n"
    assert shared.client.exec(job, "echo $TIDECELL_ROLE", role="actor")["stdout"] == "actor\n"


def test_a_tunnel_leads_only_to_the_replicas_own_ports(shared):
    mine, other = (running(shared, name, ["python3", "-c", ECHO]) for name in ("mine", "other"))
    own, others = (int(eventually(lambda j=job: shared.client.logs(j))) for job in (mine, other))
    refusal = last_message(shared, f"/jobs/{mine}/ports/{others}")["refused"]
    assert refusal.endswith(f"it does not listen on port {others}, but on {own}")


def test_a_replica_takes_only_so_many_commands_at_once(shared):
    job = running(shared, "crowded")
    with ExitStack() as stack:
        inside = [stack.enter_context(shared.client.spawn(job, FOREVER)) for _ in range(256)]
        with pytest.raises(InputError, match="already has 256 commands and connections"):
            shared.client.exec(job, "true")
        inside[0].send_signal(signal.SIGKILL)
        assert inside[0].wait() == 128 + signal.SIGKILL
        assert shared.client.exec(job, "echo room")["stdout"] == "room\n"


def test_the_end_of_a_connections_input_is_passed_on(shared):
    job = running(shared, "halves", ["python3", "-c", ECHO])
    with (
        shared.client.port_forward(job, int(eventually(lambda: shared.client.logs(job)))) as there,
        socket.create_connection(("127.0.0.1", there.port), PATIENCE) as connection,
    ):
        connection.sendall(b"-1\nall of it")
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b"all of it"


def test_the_consoles_cookie_opens_no_tunnel(shared):
    job, code = running(shared, "browsed"), shared.client.console_link().split("#")[1]
    signed_in = shared.http(
        "POST", "/sign-in", json={"secret": code}, headers={"Tidecell-Key": "none"}
    )
    headers = {"Cookie": signed_in.headers["set-cookie"].split(";")[0]}
    assert shared.http("GET", f"/v1/jobs/{job}", headers=headers).status_code == 200
    for end in ("exec", "ports/8000"):
        answer = shared.http("GET", f"/v1/jobs/{job}/{end}", headers=headers)
        assert (answer.status_code, "with a token" in answer.text) == (403, True)


def test_what_a_command_leaves_behind_holds_nobody_up_and_ends_with_the_job(shared, tmp_path):
    job = running(shared, "daemons")
    done = shared.client.exec(job, f"sleep 600 & echo $! > {tmp_path}/pid; echo left")
    assert (done["exit_code"], done["stdout"]) == (0, "left\n")
    assert shared.client.exec(job, "yes &")["exit_code"] == 0
    assert not is_gone(pid_in(tmp_path / "pid"))
    shared.client.cancel(job)
    shared.finished(job)
    assert is_gone(pid_in(tmp_path / "pid"))


def test_a_reader_that_pauses_stalls_the_command_and_loses_nothing(shared, tmp_path):
    job, size = running(shared, "floods"), 200_000_000
    with shared.client.spawn(job, f"head -c {size} /dev/zero; touch {tmp_path}/done") as flood:
        assert shared.client.exec(job, "sleep 2")["exit_code"] == 0
        assert not (tmp_path / "done").exists()
        assert sum(len(piece) for _, piece in flood) == size
    head = shared.spawn("exec", job, "--", "yes")
    assert head.stdout.readline() == "y\n"
    head.stdout.close()
    assert (head.wait(PATIENCE), head.stderr.read()) == (128 + signal.SIGPIPE, "")


def test_a_replica_whose_run_folder_was_removed_can_be_entered_again(shared):
    job = running(shared, "tidied", "while :; do echo; sleep 0.1; done")
    [entrance] = (shared.state / "running/attempts").glob(f"{job}.*/entrance")
    shutil.rmtree(entrance.parent, ignore_errors=True)
    eventually(entrance.exists)
    assert eventually(lambda: shared.client.exec(job, "echo in"))["stdout"] == "in\n"


def test_a_restart_ends_commands_and_forwarding_goes_on(live, tmp_path):
    job = running(live.up(), "stays", ["python3", "-c", ECHO])
    port = int(eventually(lambda: live.client.logs(job)))
    with (
        live.client.port_forward(job, port) as forwarding,
        live.client.spawn(job, f"echo $$ > {tmp_path}/pid; exec sleep 600") as process,
        Terminal(live, "run", "-it", "--name", "shell", "--cpu", 0.01, "--", "sh") as shell,
    ):
        pid = pid_in(tmp_path / "pid")
        assert live.down() == 0
        assert "Traceback" not in live.printed()
        with pytest.raises(ServerError, match="broke"):
            process.wait()
        eventually(lambda: is_gone(pid))
        live.up()
        assert (shell.exit_code(), shell.shows("connection to the server broke")) == (1, True)
        assert live.finished("shell")
        assert echoed(forwarding.port, b"again") == b"again"
    assert live.client.exec(job, "echo adopted")["stdout"] == "adopted\n"


def test_a_tunnel_goes_through_tls(live):
    key, certificate = live.folder / "key.pem", live.folder / "certificate.pem"
    issue = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=tidecell -addext"
    command = [*issue.split(), "subjectAltName=IP:127.0.0.2", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    port = free_port()
    live.up("--host", "127.0.0.2", "--port", port, "--tls-cert", certificate, "--tls-key", key)
    job, token = running(live, "far"), (live.state / "token").read_text()
    with Client(f"https://127.0.0.2:{port}", token, ca=str(certificate)) as client:
        assert client.exec(job, ["cat"], input="x" * 3_000_000)["stdout"] == "x" * 3_000_000
    with Client(f"https://127.0.0.2:{port}", token) as client, pytest.raises(ServerError) as error:
        client.exec(job, "true")
    assert "CERTIFICATE_VERIFY_FAILED" in str(error.value)


def test_a_notebook_without_jupyter_says_so(shared):
    assert not shutil.which("jupyter-server", path="/usr/bin:/bin")
    said = shared.cli("notebook", "--cpu", 0.01, "-e", "PATH=/usr/bin:/bin", code=2).stderr
    assert "Jupyter is not on its PATH" in said
