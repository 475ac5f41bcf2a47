"""One node of a job's own Ray cluster: `private_ray.py OPTIONS_AS_JSON [COMMAND...]`.

The replica that has a command is the head, and runs it once the job's minimum has joined. This runs
in the job's own Python. It starts nodes as Ray's `cluster_utils` does, since `ray start` lets none
join a cluster that keeps to loopback.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

if __package__:
    from tidecell.node import termination
else:
    import termination  # type: ignore[import-not-found,no-redef]

RAY_VERSION = "2.61"  # The extra [ray] in pyproject.toml has the same bounds.

_JOIN_WITHIN = 300.0
_STOPPING = b"tidecell-stopping"  # A key in Ray's own store.
_HEAD_IS_TOLD_WITHIN = 2.0


def main(options: dict[str, Any], command: list[str]) -> int:
    head, host = options["head"], os.environ["TIDECELL_HOST"]
    os.environ["RAY_ADDRESS"] = head
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if host == "127.0.0.1":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Else it takes a public address.
    stated = options["node"] | {"node_ip_address": host}
    signal.signal(signal.SIGTERM, _exit)
    with ExitStack() as stack:
        folder = _make_folder(stack)
        import ray

        # The job's Ray is its owner's choice and can harm only that job, so it is tried anyway.
        if fault := version_fault(ray.__version__):
            print(f"tidecell: {fault}, so the job's Ray may fail", file=sys.stderr)
        stack.callback(_kill_children)
        if command:
            port = int(head.rpartition(":")[2])
            node = start_node(folder, gcs_server_port=port, include_dashboard=False, **stated)
            _await_nodes(options["nodes"])
            code = _run(command, node.get_gcs_client())
        else:
            _await(lambda: _listens(head), "the head of its Ray did not start")
            node = start_node(folder, gcs_address=head, **stated)
            code = _serve(node.all_processes["raylet"][0].process, node.get_gcs_client(), head)
            if not _listens(head):
                signal.pause()  # How the job has ended is for the head's exit to say.
    return code if code >= 0 else 128 - code


def version_fault(version: str) -> str | None:
    if version.startswith(f"{RAY_VERSION}."):
        return None
    return f"this is Ray {version}, but Tidecell uses private parts of Ray {RAY_VERSION}"


def _run(command: list[str], store: Any) -> int:
    """A request to stop goes to the command alone, which needs its Ray while it saves."""
    asked, process = _note_sigterm(), subprocess.Popen(command)
    while process.poll() is None and not asked:
        time.sleep(0.05)
    if process.returncode is None:
        store.internal_kv_put(_STOPPING, b"1", True, None)
        stopping = termination.Termination(process.pid)
        while stopping.advance():
            time.sleep(termination.LOOK_EVERY)
    return process.wait()


def _serve(raylet: "subprocess.Popen[bytes]", store: Any, head: str) -> int:
    """When the whole job is stopped, a worker stays for as long as the head's command saves."""
    asked = _note_sigterm()
    while raylet.poll() is None and not asked:
        time.sleep(0.2)
    leave_at = time.monotonic() + _HEAD_IS_TOLD_WITHIN
    while asked and _listens(head):
        try:
            if time.monotonic() > leave_at and not store.internal_kv_get(_STOPPING, None, 1):
                break
        except Exception:  # The head has just gone.
            break
        time.sleep(0.1)
    if asked:
        sys.exit(128 + signal.SIGTERM)
    signal.signal(signal.SIGTERM, _exit)
    return raylet.returncode


def _note_sigterm() -> list[int]:
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    return received


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


def start_node(folder: str, ends_with_caller: bool = False, **stated: Any) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):  # type: ignore[misc]
        def start_api_server(self, **_: object) -> None:
            """With the dashboard off, all that this process does is to probe clouds and report."""

    # Other Rays share the machine, so no port or socket can be the usual one.
    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    sockets = {f"{name}_socket_name": f"{folder}/{name}" for name in ("raylet", "plasma_store")}
    parameters = RayParams(temp_dir=folder, **ports, **sockets, **stated)
    is_head = "gcs_address" not in stated
    return QuietNode(parameters, is_head, shutdown_at_exit=False, spawn_reaper=ends_with_caller)


def _kill_children() -> None:
    """A raylet that is asked to stop would wait for a head that has gone."""
    import psutil  # Ray has put its own on the path.

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def _await_nodes(count: int) -> None:
    import ray

    ray.init(logging_level="ERROR", log_to_driver=False)
    _await(lambda: sum(n["Alive"] for n in ray.nodes()) >= count, "its Ray's nodes did not join")
    ray.shutdown()


def _make_folder(stack: ExitStack) -> str:
    """Its path is short, since sockets go in it."""
    folder = Path(tempfile.gettempdir(), f"ray-{token_hex(4)}")
    files = Path(os.environ["TIDECELL_RUN_DIR"], "ray")
    try:
        files.mkdir()  # There it goes with the replica's files, even if this is killed.
    except (PermissionError, FileNotFoundError):  # It runs as another account, or in an image.
        folder.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
    else:
        folder.symlink_to(files)
        stack.callback(folder.unlink)
    return str(folder)


def _await(condition: Callable[[], bool], failure: str) -> None:
    give_up_at = time.monotonic() + _JOIN_WITHIN
    while not condition():
        if time.monotonic() > give_up_at:
            sys.exit(f"tidecell: {failure}")
        time.sleep(0.1)


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), 1).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    del sys.path[0]  # Its neighbours are no modules of the job's.
    try:
        sys.exit(main(json.loads(sys.argv[1]), sys.argv[2:]))
    except (FileNotFoundError, ModuleNotFoundError) as error:
        print(f"tidecell: cannot run it in a Ray of its own: {error}", file=sys.stderr)
        sys.exit(127)
