"""One node of a job's own Ray cluster: `private_ray.py OPTIONS_AS_JSON [COMMAND...]`.

The replica that has a command is the head, and runs it once the job's minimum has joined.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

_JOIN_WITHIN = 300.0
_AWAIT_NODES = """
import sys, time, ray
ray.init(logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(0.1)
"""


def main(options: dict[str, Any], command: list[str]) -> int:
    # Every process of the replica gets the signal, and this one must outlast the command.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.environ["RAY_ADDRESS"], host = options["head"], os.environ["TIDECELL_HOST"]
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if host == "127.0.0.1":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Else it takes a public address.
    start = ["ray", "start", "--block", f"--node-ip-address={host}", *options["flags"]]
    # Other Rays share the machine, so no port can be the usual one.
    start += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if not command:
        if not _listens(options["head"], None):
            return _fail("the head of its Ray did not start")
        return _spawn([*start, f"--address={options['head']}"]).wait()
    # Short, since sockets go in it.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        port = options["head"].rpartition(":")[2]
        own = ["--head", f"--port={port}", f"--temp-dir={folder}", "--include-dashboard=false"]
        head = _spawn([*start, *own, f"--ray-client-server-port={_free_port(host)}"])
        try:
            if not _listens(options["head"], head):
                return _fail("its Ray did not start")
            await_nodes = ["python3", "-c", _AWAIT_NODES, str(options["nodes"])]
            code = subprocess.call(await_nodes, timeout=_JOIN_WITHIN) or subprocess.call(command)
        except subprocess.TimeoutExpired:
            return _fail("not all the nodes of its Ray have joined")
    # What is left of the tree is ended by its supervisor.
    return code if code >= 0 else 128 - code


def _spawn(start: list[str]) -> "subprocess.Popen[bytes]":
    outside = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return subprocess.Popen(start, stdout=subprocess.DEVNULL, env=outside)


def _listens(address: str, process: "subprocess.Popen[bytes] | None") -> bool:
    host, _, port = address.rpartition(":")
    give_up_at = time.monotonic() + _JOIN_WITHIN
    while time.monotonic() < give_up_at and not (process and process.poll() is not None):
        try:
            socket.create_connection((host, int(port)), 1).close()
        except OSError:
            time.sleep(0.1)
        else:
            return True
    return False


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as taken:
        return int(taken.getsockname()[1])


def _fail(why: str) -> int:
    print(f"tidecell: {why}", file=sys.stderr)
    return 126


if __name__ == "__main__":
    try:
        sys.exit(main(json.loads(sys.argv[1]), sys.argv[2:]))
    except FileNotFoundError as error:
        print(f"tidecell: cannot run {error.filename}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
