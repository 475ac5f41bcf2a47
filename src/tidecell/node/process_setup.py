"""What a replica's first process does between the supervisor's fork and its own command.

The supervisor loads this without the package, so it imports only the standard library.
"""

import os
import resource
import signal
import time

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def become_replica(order: "dict[str, Any]") -> int:
    """Returns, with a shell's code for it, only if the command cannot be run."""
    os.setsid()
    if os.isatty(0):
        os.login_tty(os.dup(0))
    _confine(*order["confinement"])
    env, inherited, enter = order["env"], order["inherited"], order.get("enter")
    if code := _switch_to(order["account"], inherited.pop("group", None), env, enter):
        return code
    _inherit(inherited)
    return _become(order["argv"], order["workdir"], env, order["files"])


def _inherit(settings: dict[str, int]) -> None:
    """Take the submitter's umask, niceness and soft limits, as far as our own allow."""
    for name, value in settings.items():
        try:
            if name == "umask":
                os.umask(value)
            elif name == "nice":
                os.nice(max(0, value - os.nice(0)))
            else:
                limit = getattr(resource, f"RLIMIT_{name.upper()}")
                hard = resource.getrlimit(limit)[1]
                finite = [each for each in (value, hard) if each != resource.RLIM_INFINITY]
                resource.setrlimit(limit, (min(finite, default=resource.RLIM_INFINITY), hard))
        except (AttributeError, OSError, OverflowError, ValueError):
            os.write(2, f"tidecell: cannot give it the submitter's {name} of {value}\n".encode())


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


def _entered(enter: "Callable[[], None] | None") -> bool:
    try:
        if enter:
            enter()
    except OSError as error:
        os.write(2, f"tidecell: cannot enter its container: {error}\n".encode())
        return False
    return True


def _switch_to(
    account: str | None,
    group: int | None,
    env: dict[bytes, bytes],
    enter: "Callable[[], None] | None",
) -> int:
    """Returns 0, or else a shell's code for a command that cannot be run.

    `enter` takes it into its container, after which nothing may be imported or looked up.
    """
    os.get_exec_path()  # It imports a module, which the account may be unable to read.
    if account is None:
        return 0 if _entered(enter) else 126
    import pwd

    try:
        entry = pwd.getpwnam(account)
        has_input = not os.path.samestat(os.fstat(0), os.stat(os.devnull))
        for stream in (0, 1, 2) if has_input else (1, 2):
            os.fchown(stream, entry.pw_uid, entry.pw_gid)  # Or it could not open /dev/stdout.
        os.initgroups(account, entry.pw_gid)
        os.setgid(group if group is not None and group in os.getgroups() else entry.pw_gid)
        if not _entered(enter):
            return 126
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
    # Whatever the server ignores, as it does under `nohup`, the command must not.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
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
