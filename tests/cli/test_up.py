import signal
import socket
import stat

import psutil

from tests.live import TWO_TENANTS, eventually, is_gone, pid_in


def test_it_listens_on_loopback_and_keeps_its_state_private(live):
    live.state.mkdir(mode=0o755)
    live.up()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (live.state, live.state / "token")]
    assert modes == [0o700, 0o600]
    assert {each.laddr.ip for each in psutil.Process(live.server.pid).net_connections()} == {
        "127.0.0.1"
    }
    eventually(lambda: "2 pretended GPUs" in live.printed())
    assert (live.state / "token").read_text().strip() not in live.printed()


def test_a_second_server_on_the_folder_is_refused(live):
    live.up()
    assert "already running" in live.cli("up", code=2).stderr
    assert live.client.status()["paused"] is False


def test_ctrl_c_leaves_jobs_running_and_says_so(live):
    file = live.write("{kind: Job, name: j, command: 'echo $$ > pid; exec sleep 600'}")
    live.up(file)
    pid = pid_in(live.folder / "pid")
    assert live.down(signal.SIGINT) == 0
    assert "1 unfinished job. What runs goes on" in live.printed()
    assert not is_gone(pid)
    live.up(file)
    assert live.client.cancel("j") == [1]
    assert live.finished("j")["starts"] == 1
    assert is_gone(pid)


def test_until_done_fails_if_a_job_of_this_run_did(live):
    bad, good = (
        live.write(f"{{kind: Job, name: j, command: exit {n}}}", f"{n}.yaml") for n in (1, 0)
    )
    assert "j (1) failed" in live.cli("up", bad, "--until-done", code=1).stdout
    assert "j (2) succeeded" in live.cli("up", good, "--until-done").stdout


def test_bad_input_exits_2(live):
    result = live.cli("up", live.write("kind: Tenant\nnme: a"), code=2)
    assert "file.yaml:2: unknown key 'nme'" in result.stderr
    assert not live.state.exists()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in live.cli("up", "--port", taken.getsockname()[1], code=2).stderr
    result = live.cli("up", live.write(TWO_TENANTS), "--fake-gpus", 0, code=2)
    assert "file.yaml:1: " in result.stderr
    assert "--fake-gpus N" in result.stderr


def test_a_damaged_database_is_reported(live):
    live.state.mkdir()
    (live.state / "tidecell.db").write_text("not a database" * 100)
    assert "not a database" in live.cli("up", code=2).stderr
