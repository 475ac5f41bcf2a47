"""The parent of one replica. It outlives the server, and keeps the output and the exit code.

It runs as a script, once for each replica, so it imports only what loads quickly. Its standard
input is a named pipe on which each line asks for a stop, with a grace in seconds. It closes its
standard output once the replica is under way.
"""

import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

if __package__:
    from tidecell.node import entrance, mps, process_setup, termination
else:
    sys.path.append(os.path.dirname(__file__))
    import entrance  # type: ignore[import-not-found,no-redef]
    import mps  # type: ignore[import-not-found,no-redef]
    import process_setup  # type: ignore[import-not-found,no-redef]
    import termination  # type: ignore[import-not-found,no-redef]

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from typing import Any

    from tidecell.node.containers.container import Container

ORDER, STATUS, PID, CONTROL = "order", "status", "pid", "control"
LIMIT = "limit"  # When its time limit ends on the monotonic clock, if that was changed.
KILLED = "killed"

_STATUS_BYTES = 32
_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_OPEN = 434  # The system call's number, since conda's Python lacks `os.pidfd_open`.
_HEARTBEAT = 10.0
_WARN_WITHIN = 1.0
_NEVER = float("inf")
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class RunFolder:
    """The files by which a server finds the run. Its status was last touched when it last lived."""

    def __init__(self, path: str) -> None:
        self.controls = [0]
        self.path = path
        self._files = {PID: b"%d" % os.getpid()}
        for name in set(os.listdir(path)) - {CONTROL, LIMIT, f"{LIMIT}.new"}:
            with open(f"{path}/{name}", "rb") as file:
                self._files[name] = file.read()
        self._status = self._open_status()
        self._write(PID)

    def touch(self) -> None:
        """Also put back what has been removed, or the run would be taken for lost."""
        try:
            if not os.fstat(self._status).st_nlink:
                if not os.path.isdir(self.path):
                    os.mkdir(self.path)
                for name in self._files.keys() - os.listdir(self.path):
                    self._write(name)
                if not os.path.exists(control := f"{self.path}/{CONTROL}"):
                    os.mkfifo(control)
                    self.controls.append(os.open(control, os.O_RDWR))
                removed, self._status = self._status, self._open_status()
                os.close(removed)
            os.utime(self._status)
        except OSError:
            return  # It is tried again at the next heartbeat.

    def limit_at(self, otherwise: float) -> float:
        words = _words(f"{self.path}/{LIMIT}")
        return float(words[0]) if words else otherwise

    def finish(self, status: str) -> None:
        self.touch()
        os.pwrite(self._status, status.encode().ljust(_STATUS_BYTES), 0)

    def _open_status(self) -> int:
        # It is written now and overwritten in place, so that even a full disk keeps the exit code.
        status = os.open(f"{self.path}/{STATUS}", os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(status, b"lost".ljust(_STATUS_BYTES))
        return status

    def _write(self, name: str) -> None:
        try:
            with open(f"{self.path}/{name}", "wb") as file:
                file.write(self._files[name])
        except OSError:
            return  # Without it the replica is only not measured.


class Log:
    """The file that a replica's output is appended to."""

    def __init__(self, path: bytes, label: bytes) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._label = label
        self._lost = 0

    def write(self, stream: bytes, data: bytes) -> None:
        head = b"%.3f %s " % (time.time(), self._label)
        *lines, rest = data.split(b"\n")
        entries = [b"%s%s F %s\n" % (head, stream, line) for line in lines]
        entries += [b"%s%s P %s\n" % (head, stream, rest)] if rest else []
        if self._lost:
            # The first line end closes any entry that was cut short.
            mark = b"output is missing here: the disk was too full for %d bytes" % self._lost
            entries.insert(0, b"\n%sstderr G %s\n" % (head, mark))
        text = b"".join(entries)
        try:
            is_whole = os.write(self._file, text) == len(text)
        except OSError:
            is_whole = False  # A full disk costs output, not the work.
        self._lost = 0 if is_whole else self._lost + len(data)


class Supervisor:
    """Starts the replica's command, and waits for all its processes."""

    def __init__(self, folder: RunFolder, order: "dict[str, Any]") -> None:
        self.cause = "exited"
        self.code: int | None = None
        self.killed = False  # Something was still running at the end of its grace.
        self._folder, self._order = folder, order
        self._ties = [open_process(order["tied_to"])] if order["tied_to"] else []
        self._log = Log(order["log"], order["label"])
        self._child = 0
        self._container: Container | None = None
        self._entrance = entrance.Entrance(folder.path, order, process_setup.become_replica)
        self._sharer = mps.Sharer(*order["mps"]) if order["mps"] else None
        self._termination: termination.Termination | None = None
        self._kill_at = self._late_at = self._limit_at = _NEVER
        if order["time_limit"] is not None:
            self._limit_at = time.monotonic() + order["time_limit"]
        self._warned_of = _NEVER  # The end of the time limit of which it has been warned.
        self._warn_at = time.monotonic() + _WARN_WITHIN if order["warning"] else _NEVER
        self._streams: dict[int, bytes] = {}
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)

    def start(self) -> None:
        if self._sharer:
            # First, so that the card's daemon is no part of this replica's tree.
            self._order["env"] |= self._sharer.join()
            if not self._sharer.pipes:
                self._log.write(b"stderr", b"tidecell: MPS did not start, so it has no limits\n")
        if self._order["container"] and not self._open_container():
            return
        # Daemons then become our children when their parents exit, so none escapes the tree.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._entrance.keep_open()
        out, err = os.pipe(), os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        self._child = os.fork()
        if not self._child:
            for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), out[1], err[1])):
                os.dup2(source, target)
            os._exit(process_setup.become_replica(self._order))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for (reader, writer), name in ((out, b"stdout"), (err, b"stderr")):
            os.close(writer)
            self._streams[reader] = name

    def wait(self) -> None:
        """Returns once the whole tree is gone."""
        grace, looked_at = self._order["grace"], time.monotonic()
        while self._reap():
            now = time.monotonic()
            if not self._termination and now >= min(self._limit_at, looked_at + _HEARTBEAT):
                self._limit_at, looked_at = self._folder.limit_at(self._limit_at), now
            if now >= self._warn_at and not self._termination:
                self._warn(*self._order["warning"])
            if self.code is not None or now >= self._limit_at:
                self._limit_at = _NEVER
                if not self._termination:
                    self._stop(grace, "timed_out")
            watched = [self._signals, *self._folder.controls, *self._ties, *self._streams]
            watched += self._entrance.watched()
            ready = select.select(watched, [], [], self._signal_tree())[0]
            if self._ties and self._ties[0] in ready:
                # Its node has left the cluster, so its job is about to start elsewhere.
                self._ties = []
                self._stop(0.0, "lost")
            # Someone else ends us, such as a shutdown: that is no fault of the replica's.
            if self._signals in ready and set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
                self._stop(grace, "lost")
            for control in set(self._folder.controls).intersection(ready):
                self._reap()
                self._stop(min(map(float, os.read(control, 65536).split())), "stopped")
            self._copy(ready)
            self._entrance.serve(ready, is_stopping=self._termination is not None)
            self._folder.touch()
            self._entrance.keep_open()
        while ready := select.select(list(self._streams), [], [], 0)[0]:
            self._copy(ready)
        self._log.write(b"stderr", b"")
        if self._sharer:
            self._sharer.leave()
        if self._container:
            self._container.remove()

    def _open_container(self) -> bool:
        """Before it is a reaper, so that Podman's processes are no part of the replica's tree."""
        if __package__:
            from tidecell.node.containers import container
        else:
            from containers import container  # type: ignore[import-not-found,no-redef]

        if self._sharer and self._sharer.pipes:
            self._order["container"]["mounts"].append((*[self._sharer.pipes] * 2, False))
        self._container = container.Container(self._folder.path, self._order)
        try:
            self._container.open()
        except container.ContainerError as error:
            self._log.write(b"stderr", os.fsencode(f"tidecell: {error}\n"))
            self.code = 126
            self.cause = "no_image" if isinstance(error, container.NoImageError) else self.cause
        return self.code is None

    def _reap(self) -> bool:
        """Whether any process is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            code = os.waitstatus_to_exitcode(status)
            code = code if code >= 0 else 128 - code
            if pid == self._child and self.code is None:
                self.code = code
            self._entrance.exited(pid, code)

    def _warn(self, number: int, before: float) -> None:
        """Once for each time limit, and only when a process is ready for the signal."""
        self._limit_at = self._folder.limit_at(self._limit_at)
        self._warn_at = time.monotonic() + _WARN_WITHIN
        is_due = self._limit_at != self._warned_of and time.monotonic() >= self._limit_at - before
        if is_due and termination.signal_handlers(self._child, number):
            self._warned_of = self._limit_at

    def _stop(self, grace: float, cause: str) -> None:
        """The first cause stands, unless the command had exited by then."""
        if not self._termination:
            self.cause = cause if self.code is None else self.cause
            self._termination = termination.Termination(
                self._child, os.getpid(), dict(self._entrance.inputs)
            )
            if self._sharer:
                self._termination.before_death = self._sharer.terminate
        self._kill_at = min(self._kill_at, time.monotonic() + grace)
        self._late_at = min(self._late_at, time.monotonic() + grace / 2)

    def _signal_tree(self) -> float:
        """Send the signals that are due. Returns the time until it must be called again."""
        if not self._termination:
            return max(0.0, min(_HEARTBEAT, min(self._limit_at, self._warn_at) - time.monotonic()))
        if time.monotonic() < self._kill_at:
            self._termination.advance(time.monotonic() >= self._late_at)
        else:
            self.killed = True
            self._termination.kill()
        return 0.1 if self.killed else termination.LOOK_EVERY

    def _copy(self, ready: list[int]) -> None:
        for stream in [stream for stream in ready if stream in self._streams]:
            if data := os.read(stream, 65536):
                self._log.write(self._streams[stream], data)
            else:
                del self._streams[stream]


def open_process(pid: int) -> int:
    """A file that becomes readable when the process exits."""
    arguments = map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))
    file: int = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _memory_fault(groups: list[str], has_limit: bool, booked: int) -> str | None:
    """Whose fault it is, if the kernel killed some of the tree for memory."""
    for group in groups:
        words = _words(f"{group}/memory.events") or _words(f"{group}/memory.oom_control")
        counts = dict(zip(words[::2], words[1::2], strict=True))
        if counts.get("oom_kill", "0") != "0":
            hits = counts.get("oom") or "".join(_words(f"{group}/memory.failcnt"))
            largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
            is_within = hits == "0" if has_limit else largest <= booked
            return "out_of_memory" if is_within else "over_memory"
    return None


def main(folder: str) -> None:
    with open(f"{folder}/{ORDER}", "rb") as file:
        order = marshal.load(file)
    os.unlink(f"{folder}/{ORDER}")
    files, groups = RunFolder(folder), order["confinement"][0]
    try:
        supervisor = Supervisor(files, order)
        supervisor.start()
    except OSError:
        os.unlink(f"{folder}/{STATUS}")
        raise
    os.dup2(2, 1)  # Not a mere close, or a file that it is sent could take that number.
    supervisor.wait()
    succeeded = (supervisor.cause, supervisor.code) == ("exited", 0)
    cause = (not succeeded and _memory_fault(groups, *order["memory"])) or supervisor.cause
    files.finish(f"{cause} {supervisor.code} {KILLED * supervisor.killed}")
    for group in (*groups, *map(os.path.dirname, groups)):
        try:
            os.rmdir(group)
        except OSError:
            continue  # Other replicas are still in the branch.


if __name__ == "__main__":
    main(sys.argv[1])
