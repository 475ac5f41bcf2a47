"""The socket at which a supervisor starts further commands in its replica.

They are its children as the replica's own command is, so they are confined, measured and stopped
alike. A caller sends four files: the three streams, and one that holds the request. Each later
message is the number of a signal, and hanging up is SIGHUP. The answers are `STARTED` or a cause
for refusing, and then the exit code.

The supervisor loads this without the package, so it imports only the standard library.
"""

import _socket  # `socket` would slow every start.
import marshal
import os
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ENTRANCE = "entrance"
STARTED = b"started"

_FILES, _INT_BYTES = 4, 4
_MOST_CALLERS = 512  # `select` takes no file above 1023.


def address_in(folder: int) -> str:
    """By way of the open folder, since a socket's path can have only 107 bytes."""
    return f"/proc/self/fd/{folder}/{ENTRANCE}"


class Entrance:
    """Nothing that goes wrong here may harm the replica, so errors cost only the caller."""

    def __init__(
        self, folder: str, order: "dict[str, Any]", become: "Callable[[dict[str, Any]], int]"
    ) -> None:
        self.inputs: dict[int, str] = {}  # For each command that runs, what its input is linked to.
        self._folder, self._order, self._become = folder, order, become
        self._listener: _socket.socket | None = None
        self._callers: dict[int, _socket.socket] = {}
        self._commands: dict[int, int] = {}  # The process of each caller that has one.

    def keep_open(self) -> None:
        """Also after its folder was removed and put back."""
        if self._listener and os.path.exists(f"{self._folder}/{ENTRANCE}"):
            return
        try:
            listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            folder = os.open(self._folder, os.O_PATH)
            try:
                listener.bind(address_in(folder))
            finally:
                os.close(folder)
            os.chmod(f"{self._folder}/{ENTRANCE}", 0o600)
            listener.listen(_MOST_CALLERS)
        except OSError:
            return
        listener.setblocking(False)
        self._listener = listener

    def watched(self) -> list[int]:
        has_room = self._listener and len(self._callers) < _MOST_CALLERS
        return [*self._callers, *([self._listener.fileno()] if self._listener and has_room else [])]

    def serve(self, ready: list[int], is_stopping: bool) -> None:
        for file in [each for each in ready if each in self._callers]:
            try:
                self._hear(file, is_stopping)
            except OSError:
                self._drop(file)
        if self._listener and self._listener.fileno() in ready:
            try:
                file = self._listener._accept()[0]  # type: ignore[attr-defined]
            except OSError:
                return
            self._callers[file] = _socket.socket(fileno=file)
            self._callers[file].setblocking(False)

    def exited(self, pid: int, code: int) -> None:
        if self.inputs.pop(pid, None) is None:
            return
        for file in [file for file, own in self._commands.items() if own == pid]:
            del self._commands[file]
            try:
                # It stays open, since closing it with a signal unread would lose this answer.
                self._callers[file].send(b"%d" % code)
            except OSError:
                self._drop(file)

    def _hear(self, file: int, is_stopping: bool) -> None:
        caller, room = self._callers[file], _socket.CMSG_SPACE(_FILES * _INT_BYTES)
        data, extras, _, _ = caller.recvmsg(16, room, _socket.MSG_CMSG_CLOEXEC)
        files = [each for *_, packed in extras for each in memoryview(packed).cast("i")]
        try:
            if not data:
                self._drop(file)
            elif len(files) == _FILES:
                caller.send(b"it is stopping" if is_stopping else self._start(file, files))
            elif file in self._commands:
                _signal(self._commands[file], data[0])
            elif files:
                caller.send(b"its supervisor has too many open files")
        finally:
            for each in files:
                os.close(each)

    def _start(self, caller: int, files: list[int]) -> bytes:
        source = os.readlink(f"/proc/self/fd/{files[0]}")
        # Or a signal that came early would run the supervisor's handler in the child.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if not (pid := os.fork()):
                code = 126
                try:
                    code = self._become(self._order_in_child(files))
                finally:
                    os._exit(code)
        except OSError as error:
            return f"no process can be started there: {error.strerror}".encode()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._commands[caller], self.inputs[pid] = pid, source
        return STARTED

    def _order_in_child(self, files: list[int]) -> "dict[str, Any]":
        for target, source in enumerate(files[:3]):
            os.dup2(source, target)
        with open(files[3], "rb") as file:
            asked = marshal.load(file)
        order, env = self._order, asked["env"]
        workdir = os.path.join(order["workdir"], asked["workdir"] or b"")
        return order | {
            "argv": asked["argv"],
            "workdir": workdir,
            "env": order["env"] | {b"PWD": os.path.normpath(workdir)} | env,
            "files": {
                name: os.path.join(order["workdir"], path)
                for name, path in order["files"].items()
                if name not in env
            },
            "confinement": asked["confinement"],
        }

    def _drop(self, file: int) -> None:
        self._callers.pop(file).close()
        if pid := self._commands.pop(file, None):
            _signal(pid, signal.SIGHUP)
            _signal(pid, signal.SIGCONT)


def _signal(pid: int, number: int) -> None:
    """For a moment after the fork, it has no group of its own."""
    for target in (-pid, pid):
        try:
            os.kill(target, number)
        except OSError:
            continue
        return
