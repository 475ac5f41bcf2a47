"""`tidecell run -it`: a job on a terminal of its own, which is relayed to the user's."""

import hmac
import os
import secrets
import select
import signal
import socket
import sys
import termios
import tty
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from tidecell.cli.answers import exit_code
from tidecell.cli.terminal import Data, note, title
from tidecell.messages.states import FINISHED
from tidecell.node import attach
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.client import Client

_LOOK_EVERY = 0.2


def run_on_terminal(client: "Client", command: list[str], fields: Data) -> int:
    if not sys.stdin.isatty():
        raise InputError("-it needs a terminal")
    if client.status()["backend"] != "local" or fields.keys() & {"replicas", "array", "ray"}:
        raise InputError("-it is for one replica, on the local back end")
    name, secret = f"tidecell-{secrets.token_hex(8)}", secrets.token_hex(16)
    env = fields.get("env", {}) | {attach.SOCKET: name, attach.SECRET: secret}
    # A shell ignores SIGTERM, and has nothing to save.
    own: Data = {"name": f"shell-{secrets.token_hex(3)}", "grace": 2} | fields
    own |= {"env": env, "replicas": 1, "retries": 0}  # Whatever its profile says.
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as channel:
        job = client.submit([sys.executable, "-I", "-S", attach.__file__, *command], **own)["id"]
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        try:
            if (terminal := _await_job(client, job, channel, secret)) is not None:
                _relay(terminal)
            return _conclude(client, job)
        finally:
            client.cancel(job)


def _await_job(client: "Client", job: int, channel: socket.socket, secret: str) -> int | None:
    if (why := client.why(job))["state"] == "waiting":
        note(f"{title(why)} is waiting: {why['reason']['message']}")
    while client.job(job)["state"] not in FINISHED:
        if select.select([channel], [], [], _LOOK_EVERY)[0]:
            with channel.accept()[0] as caller, suppress(OSError):
                caller.settimeout(5)
                if hmac.compare_digest(caller.recv(len(secret)), secret.encode()):
                    ours, theirs = os.openpty()
                    termios.tcsetwinsize(ours, termios.tcgetwinsize(0))
                    socket.send_fds(caller, [b"t"], [theirs])
                    caller.recv(1)  # It has taken it.
                    os.close(theirs)
                    return ours
    return None


def _relay(terminal: int) -> None:
    """Until the job's last process has let go of it."""
    with ExitStack() as stack, suppress(OSError):
        stack.callback(os.close, terminal)
        stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        stack.callback(signal.signal, signal.SIGWINCH, signal.SIG_DFL)
        signal.signal(
            signal.SIGWINCH, lambda *_: termios.tcsetwinsize(terminal, termios.tcgetwinsize(0))
        )
        tty.setraw(0, termios.TCSANOW)
        os.set_blocking(terminal, False)
        typed = b""
        while True:
            # Its output is read even while it takes no input, or a long paste would deadlock.
            readable, writable, _ = select.select(
                [terminal, *[0] * (not typed)], [terminal] * bool(typed), []
            )
            if terminal in readable:
                sys.stdout.buffer.write(os.read(terminal, 2**16))
                sys.stdout.buffer.flush()
            if writable:
                typed = typed[os.write(terminal, typed) :]
            if 0 in readable and not (typed := os.read(0, 2**12)):
                return


def _conclude(client: "Client", job: int) -> int:
    """One that was stopped is not resumed, since its shell would have lost all that it knew."""
    with suppress(TimeoutError):
        client.wait(job, 1.0)
    found = client.job(job)
    if found["state"] not in FINISHED:
        client.cancel(job)
    if found["reason"] and found["reason"]["code"] != "failed":
        note(f"{title(found)} has ended: {found['reason']['message']}")
    sys.stderr.write(client.logs(job))
    return exit_code(client.wait(job))
