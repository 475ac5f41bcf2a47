"""What an agent answers to `srun`, `salloc`, `scancel` and the job's other agents."""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from tidecell.slurm.accounting import Usage
from tidecell.slurm.running.batch import Batch
from tidecell.slurm.running.bookings import Bookings, Wish
from tidecell.slurm.running.step_log import StepLog
from tidecell.slurm.running.tasks import Step
from tidecell.slurm.running.variables import Node, is_of_the_node
from tidecell.slurm.running.wire import BrokenError, Message, Wire
from tidecell.specs.errors import InputError


class Desk:
    """Each caller has a thread. What concerns the whole agent goes to it by `tell`."""

    def __init__(
        self, node: Node, environment: Mapping[str, str], commands: str, tell: Callable[..., None]
    ) -> None:
        self.batch: Batch | None = None
        self.log = StepLog()
        self.is_closed = False  # The job is ending, so no task starts.
        self._node, self._commands, self._tell = node, commands, tell
        self._of_node = {name: text for name, text in environment.items() if is_of_the_node(name)}
        self._steps: list[Step] = []
        self._lock = threading.Lock()
        self._is_ready = threading.Event()

    def open_bookings(self, nodes: list[Node], cpus: int, variables: dict[str, str]) -> None:
        """On the first node, once all the others have answered."""
        self._nodes, self._bookings, self._variables = nodes, Bookings(nodes, cpus), variables
        self._is_ready.set()

    def steps(self) -> list[Step]:
        with self._lock:
            return list(self._steps)

    def serve(self, listener: socket.socket, key: bytes) -> None:
        while True:
            with suppress(ConnectionError):
                peer = listener.accept()[0]
                threading.Thread(target=self._attend, args=[peer, key], daemon=True).start()

    def _attend(self, peer: socket.socket, key: bytes) -> None:
        with suppress(BrokenError), Wire(peer, key, is_caller=False) as wire:
            match request := wire.answer():
                case {"do": "describe"}:
                    wire.send(node=self._node)
                case {"do": "book"}:
                    self._book(wire, Wish(**request["wish"]), request["name"])
                case {"do": "account"}:
                    wire.send(steps=self.log.latest())
                case {"do": "start"}:
                    self._start(wire, request)
                case {"do": "hold"}:
                    self._hold(wire)
                case {"do": "signal"}:
                    self._signal(request["number"], request["to"])
                    wire.send()
                case {"do": "terminate" | "finish" as event}:
                    wire.send()
                    self._tell(event)

    def _book(self, wire: Wire, wish: Wish, name: str) -> None:
        """The step has its shares until `srun` tells how it ended, or hangs up."""

        def waiting() -> None:
            if wire.is_readable():
                raise BrokenError
            wire.send(waiting=True)

        self._is_ready.wait()
        try:
            number, shares = self._bookings.book(wish, waiting)
        except InputError as error:
            wire.send(error=str(error))
            return
        record = self.log.begin(str(number), name, shares, self._nodes)
        ending: Message = {"status": None, "usages": []}
        try:
            wire.send(step=number, shares=shares, nodes=[self._nodes[each.node] for each in shares])
            ending = wire.answer()
        finally:
            self.log.end(record, ending["status"], [Usage(*each) for each in ending["usages"]])
            self._bookings.release(number)

    def _start(self, wire: Wire, order: Message) -> None:
        step = Step(wire, order, self._of_node, self._commands)
        with self._lock:
            if self.is_closed:
                return
            step.start()
            self._steps.append(step)
        try:
            step.serve()
        finally:
            with self._lock:
                self._steps.remove(step)

    def _hold(self, wire: Wire) -> None:
        """The allocation ends with its holder's exit code, or with its connection."""
        self._tell("held")
        self._is_ready.wait()
        code = 1
        try:
            wire.send(variables=self._variables)
            code = wire.answer()["code"]
        finally:
            self._tell("exited", code)

    def _signal(self, number: int, to: str | int) -> None:
        """`to` is a step's number, `steps`, `shell` or `all`."""
        if self.batch and to == "shell":
            self.batch.shell.send_signal(number)
        elif self.batch and to == "all":
            self.batch.signal_all(number)
        for step in self.steps():
            # `srun` passes on the job's own SIGTERM, which the tasks have had already.
            if to in ("steps", "all") or (to == step.number and not step.is_ending):
                step.signal(number)
