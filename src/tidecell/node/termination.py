"""Asking a tree of processes to stop, so that a program that saves can still do so.

A *program* is a process that handles SIGTERM and is no mere launcher. Programs are told first,
each once. Everything else may be something that they need: loader workers, `tee`, a display
server. So the rest is told only when they have exited, which is at once if there are none. A shell
that waits for a program is suspended meanwhile, or its script would go on to the next command.

The supervisor loads this without the package, so it imports only the standard library.
"""

import os
import signal
import time

TYPE_CHECKING = False  # Importing more would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable

# `tidecell.stop_requested` handles this signal too, by which its callers can be told from helpers.
MARK = signal.SIGRTMAX - 1
LOOK_EVERY = 0.02

_SCAN_EVERY = 1.0
_PIPES_DRAIN_WITHIN = 5.0
_SHELLS = {"sh", "bash", "dash", "ash", "busybox", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
# These launchers would tell their programs a second time, or signal their helpers, or kill them.
_LAUNCHERS = {"timeout", "tini", "dumb-init", "make", "gmake", "su", "runuser", "script"}
# So would torchrun, Open MPI, MPICH and DeepSpeed, which give these variables to their workers.
_TORCHRUN = b"TORCHELASTIC_RUN_ID"
_WORKER_VARIABLES = (_TORCHRUN, b"OMPI_COMM_WORLD_RANK", b"PMI_RANK", b"CROSS_RANK")
_LOADER_WORKER = b"pt_data_worker"  # It handles SIGTERM only to die quietly.

_Identity = tuple[int, bytes]  # A process id and its start time, since ids are reused.


class Process:
    """One process, as /proc shows it."""

    def __init__(self, pid: int, stat: bytes) -> None:
        name, _, rest = stat.partition(b"(")[2].rpartition(b")")
        words = rest.split()
        self.pid, self.name, self.parent, self.threads = pid, name, int(words[1]), int(words[17])
        self.identity: _Identity = pid, words[19]
        self.has_exited = words[0] in b"ZX" and self.threads == 1
        self.is_failing = words[49] != b"0"  # Its exit code shows before its parent can have it.
        self.children: list[Process] = []
        self._masks: dict[bytes, bytes] = {}

    def send(self, *numbers: int) -> None:
        for number in numbers:
            try:
                os.kill(self.pid, number)
            except (ProcessLookupError, PermissionError):
                return

    def family(self) -> list["Process"]:
        """It and its descendants, parents first."""
        found = [self]
        for each in found:
            found += each.children
        return found

    def has(self, mask: bytes, number: int) -> bool:
        if not self._masks:
            lines = self._read("status").splitlines()
            self._masks = {line[:6]: line[7:] for line in lines if line.startswith(b"Sig")}
        return bool(int(self._masks.get(mask, b"0"), 16) >> (number - 1) & 1)

    def handles_sigterm(self) -> bool:
        if self.has(b"SigCgt", signal.SIGTERM) or self.has(b"SigBlk", signal.SIGTERM):
            return self.name != _LOADER_WORKER
        return b"sigtimedwait" in self._read("wchan")  # The signals that it waits for look open.

    def is_shell(self) -> bool:
        return os.path.basename(self._link("exe")) in _SHELLS

    def is_launcher(self) -> bool:
        if self.is_shell() or os.fsdecode(self.name) in _LAUNCHERS:
            return True
        return bool(self.variables_given())

    def variables_given(self) -> set[bytes]:
        """Those by which it marks its children as workers."""
        given = {name for child in self.children for name in child._worker_variables()}
        return given and given - self._worker_variables()

    def awaited_children(self) -> list["Process"]:
        """Those whose exit its main thread is blocked on."""
        if self._read("wchan") != b"do_wait":
            return []
        arguments = [int(word, 16) for word in self._read("syscall").split()[1:3]]
        return [child for child in self.children if child.pid in arguments] or self.children

    def script(self) -> list[bytes]:
        return [word for word in self._read("cmdline").split(b"\0") if word[:1] != b"-"][:2]

    def input(self) -> str:
        return self._link("fd/0")

    def is_interactive_shell(self) -> bool:
        """It has job control, ignores SIGTERM, and ends only when it is hung up on."""
        has_job_control = any(self.has(mask, signal.SIGTSTP) for mask in (b"SigIgn", b"SigCgt"))
        return has_job_control and self.input().startswith("/dev/pts/") and self.is_shell()

    def listens(self) -> bool:
        try:
            own = {self._link(f"fd/{name}") for name in os.listdir(f"/proc/{self.pid}/fd")}
        except OSError:
            return False
        tcp, unix = self._read("net/tcp") + self._read("net/tcp6"), self._read("net/unix")
        inodes = [row[9] for row in map(bytes.split, tcp.splitlines()) if row[3] == b"0A"]
        inodes += [r[6] for r in map(bytes.split, unix.splitlines()) if r[3:4] == [b"00010000"]]
        return any(f"socket:[{inode.decode()}]" in own for inode in inodes)

    def _worker_variables(self) -> set[bytes]:
        environment = b"\0" + self._read("environ")
        return {name for name in _WORKER_VARIABLES if b"\0%s=" % name in environment}

    def _read(self, name: str) -> bytes:
        return _read(f"/proc/{self.pid}/{name}")

    def _link(self, name: str) -> str:
        try:
            return os.readlink(f"/proc/{self.pid}/{name}")
        except OSError:
            return ""


class Termination:
    """Call `advance` every `LOOK_EVERY` seconds, until it returns False.

    The tree is the process `command` with its descendants, and all those of `reaper` if given.
    `entered` has the commands that `exec` has started there, each with its standard input.
    """

    def __init__(
        self, command: int, reaper: int | None = None, entered: dict[int, str] | None = None
    ) -> None:
        # It is given the processes that the next signal will end at once.
        self.before_death: Callable[[list[int]], None] = lambda _: None
        self._command, self._reaper, self._entered = command, reaper, entered or {}
        self._known = {each.identity for each in [_process(command)] if each}
        tree = [each for root in self._scan() for each in root.family()]
        self._original = {each.identity for each in tree}
        self._torchruns = {each.pid: each for each in tree if _TORCHRUN in each.variables_given()}
        self._told: set[_Identity] = set()
        self._at_work: set[_Identity] = set()  # They were told, and handle that.
        self._suspended: set[_Identity] = set()
        self._is_late = False
        self._scanned_at = self._drained_at = -_SCAN_EVERY
        self._news_at = time.monotonic()

    def advance(self, is_late: bool = False) -> bool:
        """Tell those whose turn has come. Returns whether any process is left.

        It is late once half of the grace has gone.
        """
        self._is_late = is_late
        self._restrain_torchrun()
        waits = self._at_work and all(map(_is_alive, self._at_work))
        now = time.monotonic()
        if waits and now < self._scanned_at + _SCAN_EVERY:
            return True
        # Reading /proc is costly, so a tree that lingers is looked at less and less often.
        pause = min(_SCAN_EVERY, (now - self._news_at) / 4)
        if not self._at_work and now < self._scanned_at + pause:
            return True
        self._scanned_at = now
        roots = self._scan()
        self._at_work &= self._known
        # One that began after the request must not put off the end of the loop that starts them.
        counted = self._original | self._at_work
        found = [p for root in roots for p in self._programs_in(root) if p.identity in counted]
        if programs := self._first_of(found):
            self._drained_at = float("inf")
            for each in (each for root in roots for each in root.family()):
                if self._only_waits_for(each, programs):
                    self._suspended.add(each.identity)
                    each.send(signal.SIGSTOP)
            self._tell(programs + self._holding_up(programs))
        else:
            self._drained_at = min(self._drained_at, time.monotonic() + _PIPES_DRAIN_WITHIN)
            self._tell([each for root in roots for each in self._rest_in(root)])
        return bool(roots)

    def kill(self) -> None:
        tree = [each for root in self._scan() for each in root.family()]
        self.before_death([each.pid for each in tree])
        for each in tree:
            each.send(signal.SIGKILL)

    def _restrain_torchrun(self) -> None:
        """When a worker fails it signals the others' helpers. Until then they need its store."""
        for worker in map(_process, [pid for pid, _ in self._at_work if self._torchruns]):
            torchrun = worker and worker.is_failing and self._torchruns.get(worker.parent)
            if torchrun and torchrun.identity not in self._told:
                self._suspended.add(torchrun.identity)
                torchrun.send(signal.SIGSTOP)

    def _scan(self) -> list[Process]:
        """The living processes of the tree whose parent is not in it, each with its children."""
        living = _living()
        seeds = [
            p for p in living.values() if p.parent == self._reaper or p.identity in self._known
        ]
        tree = {each.pid: each for seed in seeds for each in seed.family()}
        self._known = {each.identity for each in tree.values()}
        return [each for each in tree.values() if each.parent not in tree]

    def _programs_in(self, process: Process) -> list[Process]:
        children, is_at_work = process.children, process.identity in self._at_work
        if is_at_work:
            # What it has started since it was told is how it saves.
            children = [child for child in children if child.identity in self._original]
        if not (is_at_work or process.handles_sigterm()) or (
            not process.has(b"SigCgt", MARK) and process.is_launcher()
        ):
            return [each for child in children for each in self._programs_in(child)]
        # Its descendants are its helpers, unless they ask to be told or it waits for their exit.
        marked = [p for child in children for p in child.family() if p.has(b"SigCgt", MARK)]
        awaited = [child for child in process.awaited_children() if child in children]
        return [process, *marked, *(each for child in awaited for each in self._programs_in(child))]

    def _first_of(self, programs: list[Process]) -> list[Process]:
        """Background servers and the later stages of a pipeline wait for the other programs."""
        scripts = [each.script() for each in programs if not self._may_serve_another(each)]
        if first := [each for each in programs if each.script() in scripts]:
            return first
        return [each for each in programs if not self._is_draining(each)]

    def _may_serve_another(self, process: Process) -> bool:
        if process.has(b"SigCgt", MARK) or process.identity in self._at_work:
            return False
        return self._reads_a_pipe(process) or (self._is_background(process) and process.listens())

    def _is_draining(self, process: Process) -> bool:
        """It will end by itself, once it has passed on all that a program wrote."""
        if process.identity in self._suspended:
            return False
        return self._reads_a_pipe(process) and time.monotonic() < self._drained_at

    def _reads_a_pipe(self, process: Process) -> bool:
        """One that another process of the tree writes to, and not a user."""
        source = process.input()
        return source.startswith("pipe:") and source not in self._entered.values()

    def _is_background(self, process: Process) -> bool:
        is_command = process.pid == self._command or process.pid in self._entered
        is_daemon = process.parent == self._reaper and not is_command
        return is_daemon or process.has(b"SigIgn", signal.SIGQUIT)  # As a shell's `&` leaves it.

    def _only_waits_for(self, process: Process, programs: list[Process]) -> bool:
        if process in programs or process.identity in self._told:
            return False
        is_idle = process.is_shell() or (process.threads == 1 and process.awaited_children())
        return bool(is_idle) and any(each in programs for each in process.family())

    def _holding_up(self, programs: list[Process]) -> list[Process]:
        """Suspended processes whose own programs have exited, and which a program may wait for."""
        return [
            each
            for program in programs
            for each in program.family()
            if each.identity in self._suspended and set(each.family()).isdisjoint(programs)
        ]

    def _rest_in(self, process: Process) -> list[Process]:
        """Whom to tell once no program is left."""
        if self._is_draining(process):
            return []
        children, is_at_work = process.children, process.identity in self._at_work
        if process.is_shell() and (is_at_work or process.handles_sigterm()):
            # Its trap runs once its command has ended, and may need its background jobs, or tell
            # them in its own way. They are told if it is late, and it only waits for them.
            commands = [child for child in children if not self._is_background(child)]
            children = children if is_at_work and self._is_late and not commands else commands
        if is_at_work:
            children = [child for child in children if child.identity in self._original]
        return [process, *(each for child in children for each in self._rest_in(child))]

    def _tell(self, processes: list[Process]) -> None:
        new = {each.identity: each for each in processes if each.identity not in self._told}
        self._told.update(new)
        self._news_at = time.monotonic() if new else self._news_at
        self._at_work.update(identity for identity, each in new.items() if each.handles_sigterm())
        # One that handles the signal keeps its GPU, since it may have to save from there.
        self.before_death([p.pid for identity, p in new.items() if identity not in self._at_work])
        for each in new.values():
            hangs_up = each.input() in self._entered.values() and each.is_interactive_shell()
            each.send(signal.SIGHUP if hangs_up else signal.SIGTERM, signal.SIGCONT)


def signal_handlers(command: int, number: int) -> bool:
    """Signal the outermost processes of a command that handle it. Returns whether any does."""
    left, has_sent = [each for each in [_living().get(command)] if each], False
    for each in left:
        if each.has(b"SigCgt", number):
            each.send(number)
            has_sent = True
        else:
            left += each.children
    return has_sent


def _living() -> dict[int, Process]:
    """By id, each with its children."""
    every = [_process(int(name)) for name in os.listdir("/proc") if name.isdigit()]
    living = {each.pid: each for each in every if each and not each.has_exited}
    for each in living.values():
        if each.parent in living:
            living[each.parent].children.append(each)
    return living


def _process(pid: int) -> Process | None:
    stat = _read(f"/proc/{pid}/stat")
    return Process(pid, stat) if stat else None


def _is_alive(identity: _Identity) -> bool:
    process = _process(identity[0])
    return bool(process and process.identity == identity and not process.has_exited)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
