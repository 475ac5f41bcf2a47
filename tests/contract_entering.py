"""The part of the contract that is about getting into jobs."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from tests.live import PATIENCE, eventually, is_gone, need, pid_in
from tests.serving import fetch
from tests.terminals import Terminal
from tidecell import InputError, ServerError

ECHO = """
import socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read(int(self.rfile.readline())))
server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
print(server.server_address[1], flush=True)
server.serve_forever()
"""
SAVER = """
import signal, sys, time
def save(*_):
    time.sleep(0.5)
    print("saved", flush=True)
    sys.exit(5)
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(600)
"""
LAUNCHER = """
import os, tidecell
client = tidecell.Client()
for index in range(2):
    said = client.exec(os.environ["TIDECELL_JOB_ID"], "echo $TIDECELL_REPLICA", replica=index)
    print("from", said["stdout"], end="")
"""


def running(host, name, *command, **fields):
    job = host.submit(name, *command, **fields)
    host.live.reaches(job, "running")
    return job


def echoed(port, data):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(b"%d\n%b" % (len(data), data))
        with connection.makefile("rb") as answer:
            return answer.read()


def options_of(host):
    own = ["--image", host.fields["image"]] if host.fields else ["--no-upload"]
    return [*own, "--cpu", 0.01]


class Entering:
    def test_exec_runs_in_the_chosen_replicas_environment_and_is_audited(self, host):
        job = running(host, "entered", replicas=2, env={"GREETING": "hi"})
        script = "echo $GREETING $TIDECELL_REPLICA; echo oops >&2; cat; exit 7"
        done = host.live.cli("exec", "entered", "--replica", 1, "--", "sh", "-c", script, code=7)
        assert (done.stdout, done.stderr) == ("hi 1\n", "oops\n")
        deed = host.live.client.audit()[-1]
        assert deed["action"] == "exec_command"
        assert deed["detail"].startswith(f"main 1 of entered ({job}) on ")
        assert deed["detail"].endswith(f": sh -c '{script}'")
        assert host.live.client.exec(job, "echo $TIDECELL_REPLICA")["stdout"] == "0\n"
        assert (host.live.state_of(job), host.live.client.logs(job)) == ("running", "")

    def test_exec_takes_variables_and_a_folder(self, host, tmp_path):
        job, client = running(host, "varied", env={"A": "old", "B": "kept"}), host.live.client
        (folder := tmp_path / "it's $here").mkdir()
        env = {"A": "two\nlines $(x) 'q' \\ é\n", "BASH_FUNC_f%%": "() { :; }", "C": "x" * 50_000}
        show = "import json, os; print(json.dumps([os.getcwd(), dict(os.environ)]))"
        done = client.exec(job, ["python3", "-c", show], env=env, workdir=folder)
        where, found = json.loads(done["stdout"])
        assert (where, found["B"], {name: found[name] for name in env}) == (
            str(folder),
            "kept",
            env,
        )
        for command, options in ((["true"], {"workdir": "/nowhere"}), (["nowhere"], {})):
            failed = client.exec(job, command, **options)
            assert (failed["exit_code"], "nowhere" in failed["stderr"]) == (127, True)

    def test_exec_streams_any_bytes_in_both_directions(self, host):
        job, data, back = running(host, "piped"), os.urandom(5_000_000), []
        with host.live.client.spawn(job, ["cat"], stdin=True) as cat:
            assert cat.write(b"first")
            assert next(iter(cat)) == ("stdout", b"first")
            threading.Thread(target=lambda: (cat.write(data), cat.close_input())).start()
            back += (piece for _, piece in cat)
        assert (sha256(b"".join(back)).digest(), cat.exit_code) == (sha256(data).digest(), 0)

    def test_a_signal_passes_input_that_the_command_does_not_read(self, host):
        job = running(host, "signalled")
        script = "trap 'echo caught; exit 3' USR1; echo ready; while :; do sleep 0.1; done"
        with host.live.client.spawn(job, script, stdin=True) as process:
            assert next(iter(process)) == ("stdout", b"ready\n")
            process.write(bytes(2**20))  # More than a pipe holds.
            threading.Thread(target=process.write, args=[bytes(2**25)]).start()
            process.send_signal(signal.SIGUSR1)
            assert ("stdout", b"caught\n") in list(process)
        assert process.exit_code == 3
        command = host.live.spawn("exec", job, "--", "sh", "-c", "echo ready; exec sleep 600")
        assert command.stdout.readline() == "ready\n"
        command.terminate()
        assert command.wait(PATIENCE) == 128 + signal.SIGTERM

    def test_a_command_is_hung_up_on_when_its_caller_dies(self, host, tmp_path):
        job = running(host, "left")
        script = f"echo $$ > {tmp_path}/pid; exec sleep 600"
        command = host.live.spawn("exec", job, "--", "sh", "-c", script)
        pid = pid_in(tmp_path / "pid")
        command.kill()
        eventually(lambda: is_gone(pid))
        assert host.live.state_of(job) == "running"

    def test_a_stop_lets_an_entered_program_save_and_waits_for_no_idle_shell(self, host):
        job, client = running(host, "stopped", grace=600, borrow=True), host.live.client
        with (
            client.spawn(job, ["python3", "-c", SAVER], stdin=True) as saver,
            Terminal(host.live, "exec", "-it", job, "--", "bash", "--norc") as shell,
            Terminal(host.live, "exec", "-it", job, "--", "sh") as trapping,
        ):
            shell.types("echo $((6 * 7))\n", "42")
            trapping.types("trap : TERM; echo $((6 * 7))\n", "42")
            assert next(iter(saver))[1].startswith(b"ready")
            client.cancel(job)
            assert b"saved" in b"".join(piece for _, piece in saver)
            assert saver.exit_code == 5
            assert host.live.finished(job)["state"] == "cancelled"
            shell.types("", "its replica has stopped")
            assert shell.exit_code() > 128

    def test_exec_gives_a_terminal_that_follows_the_users(self, host):
        job = running(host, "typed")
        with Terminal(host.live, "exec", "-it", job) as shell:
            shell.types(
                "until [ \"$(stty size)\" = '31 97' ]; do sleep 0.1; done; tty\n", "/dev/pts"
            )
            shell.resize(40, 120)
            shell.types("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; expr 6 + 36\n")
            shell.types("", "42\r\n")
            shell.types("sh -c 'echo nap$((1 + 1)); exec sleep 600'\n", "nap2")
            shell.types("\x03", "^C")
            shell.types("exit 7\n")
            assert shell.exit_code() == 7

    def test_run_gives_a_terminal_and_the_job_ends_as_its_command_does(self, host):
        with Terminal(host.live, "run", "-it", "--name", "typing", *options_of(host)) as shell:
            shell.types("echo in $TIDECELL_JOB_NAME\n", "in typing")
            shell.types("exit 7\n")
            assert shell.exit_code() == 7
        assert [host.live.client.job("typing")[k] for k in ("state", "exit_code")] == ["failed", 7]

    def test_an_interactive_job_ends_when_its_client_is_killed(self, host):
        with Terminal(host.live, "run", "-it", "--name", "orphan", *options_of(host)) as shell:
            shell.types("echo $((6 * 7))\n", "42")
            shell.process.kill()
            assert host.live.finished("orphan")["exit_code"] == 128 + signal.SIGHUP

    def test_a_job_starts_commands_in_its_own_replicas(self, host):
        url, token = ((host.live.state / name).read_text().strip() for name in ("url", "token"))
        script = '[ $TIDECELL_REPLICA = 0 ] || exec sleep 600; python3 -c "$LAUNCHER"; sleep 600'
        env = {"LAUNCHER": LAUNCHER, "TIDECELL_URL": url, "TIDECELL_TOKEN": token}
        job = host.submit("launches", script, replicas=2, env=env)
        host.live.writes(job, "from 0\nfrom 1\n")

    def test_port_forward_carries_connections_side_by_side(self, host):
        job, client = running(host, "echo", ["python3", "-c", ECHO]), host.live.client
        port = int(eventually(lambda: client.logs(job)))
        command = host.live.spawn("port-forward", "echo", f":{port}", ":1")
        local, unheard = (int(command.stdout.readline().split()[2].split(":")[1]) for _ in "12")
        assert echoed(local, b"first") == b"first"
        messages = [os.urandom(size) for size in (1, 70_000, 3_000_000, 10, 10, 10)]
        with ThreadPoolExecutor(len(messages)) as pool:
            assert list(pool.map(echoed, [local] * len(messages), messages)) == messages
        deeds = [each for each in client.audit() if f"echo ({job})" in each["detail"]]
        assert [(each["action"], each["detail"].split(": ")[1]) for each in deeds] == [
            ("forward_port", f"port {port}")
        ]
        with socket.create_connection(("127.0.0.1", unheard), PATIENCE):
            assert "it does not listen on port 1" in command.stderr.readline()
        client.cancel(job)
        assert "has finished" in command.stderr.read()
        assert command.wait(PATIENCE) == 0

    def test_a_notebook_answers_at_its_link_with_its_token(self, host):
        need("jupyter-server")
        fields = {"cpu": 0.01, "upload": False, "env": {"HOME": str(host.live.folder)}}
        with host.live.client.notebook(**fields | host.fields) as notebook:
            base, token = notebook.url.split("/?token=")
            assert fetch(f"{base}/api/status?token={token}")[0] == 200
            assert fetch(f"{base}/api/status")[0] == 403

    def test_only_the_owner_and_admins_get_in_and_only_while_they_may(self, host):
        client = host.live.client
        [settings] = client.documents("settings") or [{"kind": "Settings"}]
        host.live.apply(json.dumps(settings | {"share_account": True}))
        ann, bob = (host.live.user(name, tenant="default") for name in ("ann", "bob"))
        lead = host.live.user("lead", role="tenant-admin", tenant="default")
        fields = {"cpu": 0.01, "upload": False} | host.fields
        job = ann.submit(["sleep", "600"], name="anns", **fields)["id"]
        host.live.reaches(job, "running")
        assert [each.exec(job, "exit 3")["exit_code"] for each in (ann, client)] == [3, 3]
        assert [each["user"] for each in client.audit()[-2:]] == ["ann", "(owner)"]
        for other in (bob, lead):
            with pytest.raises(InputError, match="is ann's; only its owner and admins"):
                other.exec(job, "true")
            with pytest.raises(InputError, match="is ann's; only its owner and admins"):
                other.port_forward(job, 8000)
        with ann.spawn(job, ["sleep", "600"]) as process:
            client.revoke_token(ann.whoami()["token"])
            with pytest.raises(InputError, match="has ended"):
                process.wait()
        with pytest.raises(ServerError, match="revoked"):
            ann.exec(job, "true")
        host.live.apply(json.dumps(settings))
