"""The parent of one replica. It outlives the server, and keeps the output and the exit code.

It runs as a script, once for each replica, so it imports only what loads quickly. Its standard
input is a named pipe on which each line asks for a stop, with a grace in seconds. It closes its
standard output once the replica is under way.
"""

import ctypes
import marshal
import os
import select
import signal
import sys
import time

ORDER, STATUS, PID = "order", "status", "pid"
STATUS_BYTES = 32

_PR_SET_CHILD_SUBREAPER = 36
_CONTROL = 0
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Supervisor:
    def __init__(self, log: bytes, label: bytes, grace: float, tied_to: int) -> None:
        self._ties = [os.pidfd_open(tied_to)] if tied_to else []
        self.cause = "exited"
        self.code: int | None = None
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._label = label
        self._grace = grace
        self._child = 0
        self._kill_at: float | None = None
        self._streams: dict[int, bytes] = {}
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)

    def start(
        self,
        argv: list[bytes],
        workdir: bytes,
        env: dict[bytes, bytes],
        files: dict[bytes, bytes],
        confinement: tuple[list[str], int, int, list[int]],
        account: str | None,
    ) -> None:
        # Daemons then become our children when their parents exit, so none escapes the tree.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        out, err = os.pipe(), os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        self._child = os.fork()
        if not self._child:
            for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), out[1], err[1])):
                os.dup2(source, target)
            os.setsid()
            _confine(*confinement)
            os._exit(_switch_to(account, env) or _become(argv, workdir, env, files))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for (reader, writer), name in ((out, b"stdout"), (err, b"stderr")):
            os.close(writer)
            self._streams[reader] = name

    def wait(self) -> None:
        """Returns once the whole tree is gone."""
        while self._reap():
            if self.code is not None and self._kill_at is None:
                self._stop(self._grace, self.cause)
            timeout = None if self._kill_at is None else self._kill_at - time.monotonic()
            if timeout is not None and timeout <= 0:
                self._signal_tree(signal.SIGKILL)
                timeout = 0.1
            watched = [self._signals, _CONTROL, *self._ties, *self._streams]
            ready = select.select(watched, [], [], timeout)[0]
            if self._ties and self._ties[0] in ready:
                # Its node has left the cluster, so its job is about to start elsewhere.
                self._ties = []
                self._stop(0.0, "lost")
            # Someone else ends us, such as a shutdown: that is no fault of the replica's.
            if self._signals in ready and set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
                self._stop(self._grace, "lost")
            if _CONTROL in ready:
                self._reap()
                self._stop(min(map(float, os.read(_CONTROL, 65536).split())), "stopped")
            self._copy(ready)
        while ready := select.select(list(self._streams), [], [], 0)[0]:
            self._copy(ready)

    def _reap(self) -> bool:
        """Whether any process is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._child and self.code is None:
                code = os.waitstatus_to_exitcode(status)
                self.code = code if code >= 0 else 128 - code

    def _stop(self, grace: float, cause: str) -> None:
        kill_at = time.monotonic() + grace
        if self._kill_at is None:
            if self.code is None:
                self.cause = cause
            self._signal_tree(signal.SIGTERM)
            self._signal_tree(signal.SIGCONT)
        self._kill_at = min(kill_at, self._kill_at or kill_at)

    def _signal_tree(self, number: int) -> None:
        # A group is signalled at once, so a child that is forked meanwhile is not missed.
        groups = _groups_of_descendants()
        own = os.getpgrp()
        for target in {pid if group == own else -group for pid, group in groups.items()}:
            try:
                os.kill(target, number)
            except (ProcessLookupError, PermissionError):
                continue

    def _copy(self, ready: list[int]) -> None:
        for stream in [stream for stream in ready if stream in self._streams]:
            data = os.read(stream, 65536)
            if not data:
                del self._streams[stream]
                continue
            head = b"%.3f %s %s " % (time.time(), self._label, self._streams[stream])
            *lines, rest = data.split(b"\n")
            entries = [b"%sF %s\n" % (head, line) for line in lines]
            entries += [b"%sP %s\n" % (head, rest)] if rest else []
            try:
                os.write(self._log, b"".join(entries))
            except OSError:
                continue  # A full disk costs output, not the work.


def _confine(groups: list[str], oom_score: int, nice: int, cpus: list[int]) -> None:
    for group in groups:
        if not _put(f"{group}/cgroup.procs", 0):
            os.write(2, f"tidecell: cannot join {group}, so it runs unconfined\n".encode())
    if oom_score:
        _put("/proc/self/oom_score_adj", oom_score)
    if nice:
        os.nice(nice)
        # Nice counts only within a session, unless the session is made nice too. The kernel takes
        # that from ordinary users only ten times a second.
        for _ in range(50 * os.path.exists("/proc/self/autogroup")):
            if _put("/proc/self/autogroup", nice):
                break
            time.sleep(0.02)
    try:
        os.sched_setaffinity(0, cpus or os.sched_getaffinity(0))
    except OSError:
        os.write(2, b"tidecell: its CPUs have gone offline, so it runs on any\n")


def _put(path: str, value: int) -> bool:
    try:
        with open(path, "w") as file:
            file.write(str(value))
    except OSError:
        return False
    return True


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _memory_fault(groups: list[str], has_limit: bool) -> str | None:
    """Whose fault it is, if the kernel killed some of the tree for memory."""
    for group in groups:
        words = _words(f"{group}/memory.events") or _words(f"{group}/memory.oom_control")
        counts = dict(zip(words[::2], words[1::2], strict=True))
        if counts.get("oom_kill", "0") != "0":
            hits = counts.get("oom") or "".join(_words(f"{group}/memory.failcnt"))
            return "out_of_memory" if has_limit and hits == "0" else "over_memory"
    return None


def _switch_to(account: str | None, env: dict[bytes, bytes]) -> int:
    """Returns 0, or else a shell's code for a command that cannot be run."""
    if account is None:
        return 0
    import pwd

    try:
        os.get_exec_path()  # It imports a module, which the account may be unable to read.
        entry = pwd.getpwnam(account)
        for stream in (1, 2):
            os.fchown(stream, entry.pw_uid, entry.pw_gid)  # Or it could not open /dev/stdout.
        os.initgroups(account, entry.pw_gid)
        os.setgid(entry.pw_gid)
        os.setuid(entry.pw_uid)
    except (KeyError, OSError) as error:
        os.write(2, f"tidecell: cannot run as {account}: {error}\n".encode())
        return 126
    for name, value in ((b"HOME", entry.pw_dir), (b"USER", account), (b"LOGNAME", account)):
        env.setdefault(name, os.fsencode(value))
    return 0


def _become(
    argv: list[bytes], workdir: bytes, env: dict[bytes, bytes], files: dict[bytes, bytes]
) -> int:
    """Turn into the replica. Returns, with a shell's code for it, only if that fails."""
    signal.set_wakeup_fd(-1)
    for number in (*_ENDING_SIGNALS, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    step = b"enter the folder " + workdir
    try:
        os.chdir(workdir)
        for name, path in files.items():
            step = b"read %s from %s" % (name, path)
            with open(path, "rb") as file:
                env[name] = file.read(2**20).removesuffix(b"\n")
        step = b"run " + argv[0]
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        os.write(2, b"tidecell: cannot %s: %s\n" % (step, str(cause).encode()))
        return 126 if isinstance(error, PermissionError) else 127


def _groups_of_descendants() -> dict[int, int]:
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                _, parent, group, *_ = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            continue
        children.setdefault(int(parent), []).append((int(name), int(group)))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def main(folder: str) -> None:
    with open(f"{folder}/{ORDER}", "rb") as file:
        order = marshal.load(file)
    os.unlink(f"{folder}/{ORDER}")
    supervisor = Supervisor(order["log"], order["label"], order["grace"], order["tied_to"])
    # Written now and overwritten in place, so that even a full disk keeps the exit code.
    status = os.open(f"{folder}/{STATUS}", os.O_WRONLY | os.O_CREAT, 0o600)
    os.write(status, b"lost".ljust(STATUS_BYTES))
    groups = order["confinement"][0]
    try:
        _put(f"{folder}/{PID}", os.getpid())
        supervisor.start(
            *(order[key] for key in ("argv", "workdir", "env", "files", "confinement", "account"))
        )
    except OSError:
        os.unlink(f"{folder}/{STATUS}")
        raise
    os.close(1)
    supervisor.wait()
    succeeded = (supervisor.cause, supervisor.code) == ("exited", 0)
    cause = (not succeeded and _memory_fault(groups, order["limited"])) or supervisor.cause
    os.pwrite(status, f"{cause} {supervisor.code}".encode().ljust(STATUS_BYTES), 0)
    for group in (*groups, *map(os.path.dirname, groups)):
        try:
            os.rmdir(group)
        except OSError:
            continue  # Other replicas are still in the branch.


if __name__ == "__main__":
    main(sys.argv[1])
