"""One step's tasks on one node, as children of its agent."""

import fcntl
import os
import resource
import select
import shutil
import signal
import subprocess
import termios
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from tidecell.slurm.running.children import Child
from tidecell.slurm.running.wire import CHUNK, STDERR, STDOUT, BrokenError, Chunk, Message, Wire

_LOOK_EVERY = 0.25  # For a task that has exited, and left a child with its pipes.
_LAST_READS = 16  # A pipe holds at most 1 MiB.
# As in Slurm, any other signal is for the task alone, since its helpers would die of it.
_FOR_ITS_GROUP = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGSTOP, signal.SIGCONT)


def exit_code_of(status: int) -> int:
    return status if status >= 0 else 128 - status


def signal_group(leader: int, number: int) -> bool:
    """Returns whether the group has a process left."""
    try:
        os.killpg(leader, number)
    except (PermissionError, ProcessLookupError):
        return False
    return True


class Step:
    """Its tasks are killed if the connection to `srun` closes, as they are in Slurm."""

    def __init__(
        self, wire: Wire, order: Message, of_node: Mapping[str, str], commands: str
    ) -> None:
        self.number: int = order["step"]
        self.is_ending = False  # Its tasks have had SIGTERM.
        self._wire, self._order = wire, order
        self._environment = order["env"] | of_node
        self._environment["PATH"] = f"{commands}{os.pathsep}{order['env'].get('PATH', os.defpath)}"
        self._processes: list[Child] = []
        self._inputs: dict[int, int] = {}  # By rank.
        self._pumps: list[threading.Thread] = []

    def start(self) -> None:
        for task in self._order["tasks"]:
            try:
                self._start(task)
            except (OSError, ValueError) as error:
                name, why = getattr(error, "filename", None), getattr(error, "strerror", error)
                said = os.fsencode(f"slurmstepd: error: execve(): {name}: {why}\n")
                self._pumps.append(threading.Thread(target=self._fail, args=[task, said, error]))

    def serve(self) -> None:
        """Until `srun` hangs up, which it does once it has heard of every exit."""
        for pump in self._pumps:
            pump.start()
        try:
            while True:
                message = self._wire.receive()
                if isinstance(message, Chunk):
                    self._feed(message)
                else:
                    for terminal in self._inputs.values():
                        termios.tcsetwinsize(terminal, message["terminal"])
        except BrokenError:
            pass
        finally:
            # While the job is being stopped, what a task has left behind may still be saving.
            for process in self._processes:
                if not self.is_ending or process.poll() is None:
                    signal_group(process.pid, signal.SIGKILL)
            for pump in self._pumps:
                pump.join()
            for file in self._inputs.values():
                os.close(file)

    def signal(self, number: int) -> None:
        for process in self._processes:
            if number in _FOR_ITS_GROUP:
                signal_group(process.pid, number)
            else:
                process.send_signal(number)

    def end(self) -> None:
        if not self.is_ending:
            self.is_ending = True
            self.signal(signal.SIGCONT)
            self.signal(signal.SIGTERM)

    def _start(self, task: Message) -> None:
        order, env, rank = self._order, self._environment | task["env"], task["rank"]
        size = order["terminal"] if rank == 0 else None
        if size:
            own, its = os.openpty()
            termios.tcsetwinsize(its, size)
            theirs, own_input, outputs = [its, os.dup(its), os.dup(its)], os.dup(own), {own: STDOUT}
        else:
            (reader, own_input), out, err = os.pipe(), os.pipe(), os.pipe()
            theirs, outputs = [reader, out[1], err[1]], {out[0]: STDOUT, err[0]: STDERR}
        program = order["command"][0]
        # Slurm looks in the task's folder too, after its PATH.
        found = shutil.which(program, path=f"{env['PATH']}{os.pathsep}{order['cwd']}")
        try:
            process = subprocess.Popen(
                order["command"],
                executable=program if "/" in program else found or program,
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                cwd=order["cwd"],
                env=env,
                start_new_session=True,
                umask=order["inherited"].get("umask", -1),
                preexec_fn=partial(_prepare, order["inherited"], bool(size)),
            )
        except (OSError, ValueError):
            theirs += [own_input, *outputs]
            raise
        finally:
            for file in theirs:
                os.close(file)
        self._processes.append(child := Child(process))
        self._pumps.append(threading.Thread(target=self._pump, args=[rank, child, outputs]))
        if task["reads"]:
            self._inputs[rank] = own_input
        else:
            os.close(own_input)

    def _fail(self, task: Message, said: bytes, error: Exception) -> None:
        with suppress(BrokenError):
            self._wire.send_chunk(Chunk(STDERR, task["rank"], said))
            self._wire.send(rank=task["rank"], status=getattr(error, "errno", 0) or 1)

    def _pump(self, rank: int, process: Child, outputs: dict[int, int]) -> None:
        poller, left, reads_left = select.poll(), set(outputs), _LAST_READS
        for file in outputs:
            poller.register(file, select.POLLIN)
        try:
            while left and reads_left:
                has_exited = process.poll() is not None
                ready = poller.poll(0 if has_exited else _LOOK_EVERY * 1000)
                reads_left = (reads_left - 1) * bool(ready) if has_exited else reads_left
                for file, _ in ready:
                    if data := _read(file):
                        self._wire.send_chunk(Chunk(outputs[file], rank, data))
                    else:
                        left.remove(file)
                        poller.unregister(file)
            self._wire.send(rank=rank, status=process.wait(), usage=process.usage)
        except BrokenError:
            signal_group(process.pid, signal.SIGKILL)
            process.wait()
        finally:
            for file in outputs:
                os.close(file)

    def _feed(self, chunk: Chunk) -> None:
        for rank, file in list(self._inputs.items()):
            data = chunk.data
            with suppress(OSError):  # The task has exited, or has closed its input.
                while data:
                    data = data[os.write(file, data) :]
            if data or not chunk.data:
                os.close(self._inputs.pop(rank))


def _prepare(inherited: Mapping[str, int], has_terminal: bool) -> None:
    """In the child. Scripts raise a limit with `ulimit`, and expect their tasks to have it."""
    if has_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for name, soft in inherited.items():
        with suppress(AttributeError, OSError, ValueError):  # No limit, or one above this node's.
            limit = getattr(resource, f"RLIMIT_{name.upper()}")
            resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))


def _read(file: int) -> bytes:
    try:
        return os.read(file, CHUNK)
    except OSError:  # That is how a terminal ends.
        return b""
