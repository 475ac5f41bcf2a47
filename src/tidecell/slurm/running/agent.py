"""The command of each replica of a Slurm job: it starts that node's tasks, and passes signals on.

The first node's agent also runs the script, and the job ends with that. Tidecell stops a replica by
sending SIGTERM to its agent alone, which then does as Slurm would: on an eviction it sends the
job's --signal and leaves it its grace, and otherwise it sends SIGTERM, and SIGKILL 30 s later.
"""

import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import IO, NoReturn

from tidecell.client.errors import ServerError
from tidecell.slurm import credentials
from tidecell.slurm.accounting import BATCH
from tidecell.slurm.api import Api, Data
from tidecell.slurm.installing import install_commands
from tidecell.slurm.plans import KILL_WAIT, Plan, take_plan
from tidecell.slurm.running import variables
from tidecell.slurm.running.batch import Batch
from tidecell.slurm.running.bookings import Share
from tidecell.slurm.running.desk import Desk
from tidecell.slurm.running.tasks import exit_code_of
from tidecell.slurm.running.variables import Node
from tidecell.slurm.running.wire import ADDRESSES, Agents, BrokenError
from tidecell.slurm.times import format_moment
from tidecell.specs.errors import InputError

_TIME_TO_GATHER = 600.0
_TIME_TO_BE_HELD = 120.0
_TIME_TO_ASK = 3.0
_LAST_MOMENTS = 5.0  # Of its grace, which are left for SIGTERM.
# Whoever handles this signal is told of a stop before its descendants, and in place of them.
_MARK = signal.SIGRTMAX - 1
_CAUSES = {"cancelled": "", "timed_out": " DUE TO TIME LIMIT", "requeued": " DUE TO JOB REQUEUE"}


class Agent:
    """Signal handlers and threads only queue events, which `run` takes one at a time."""

    def __init__(self, plan: Plan, agents: Agents, folder: Path) -> None:
        self._plan, self._agents, self._folder = plan, agents, folder
        self._is_first = os.environ["TIDECELL_REPLICA"] == "0"
        self._events = queue.SimpleQueue[tuple[str, int]]()
        self._timers: dict[str, float] = {}
        self._began = time.monotonic()
        self._code: int | None = None
        self._is_stopping = self._is_terminating = False
        for number, event in ((signal.SIGTERM, "stop"), (signal.SIGUSR1, "warn"), (_MARK, "")):
            signal.signal(number, lambda *_, event=event: self._tell(event))
        self._node = variables.this_node(os.environ, is_alone=not agents.addresses[1:])
        self._desk = Desk(self._node, os.environ, str(folder / "bin"), self._tell)

    def run(self) -> int:
        address = os.environ["TIDECELL_HOST"], int(os.environ["TIDECELL_PORT"])
        listener = socket.create_server(address, backlog=socket.SOMAXCONN)
        install_commands(self._folder / "bin")
        arguments = [listener, self._agents.key]
        threading.Thread(target=self._desk.serve, args=arguments, daemon=True).start()
        if self._is_first:
            threading.Thread(target=self._lead, daemon=True).start()
        while not self._is_done():
            self._take(*self._next_event())
        if self._is_first and (self._is_stopping or not self._code):
            # After a failure it is Tidecell that stops the others.
            self._agents.tell(self._others, do="terminate" if self._is_stopping else "finish")
        return 128 + signal.SIGTERM if self._code is None else self._code

    @property
    def _others(self) -> range:
        return range(1, len(self._agents.addresses))

    def _tell(self, event: str, code: int = 0) -> None:
        self._events.put((event, code))

    def _next_event(self) -> tuple[str, int]:
        for event, at in self._timers.items():
            if at <= time.monotonic():
                del self._timers[event]
                return event, 0
        try:
            return self._events.get(timeout=0.05 if self._is_stopping else 1.0)
        except queue.Empty:
            return "", 0

    def _take(self, event: str, code: int) -> None:
        match event:
            case "exited" | "finish":
                self._code = code
            case "gathered" if not self._is_stopping:
                self._begin()
            case "held":
                self._timers["abandoned"] = inf
            case "abandoned":
                raise InputError("the `salloc` or `srun` that asked for these nodes has gone")
            case "warn" if time.monotonic() < self._began + self._plan.earliest_warning:
                self._timers["warn"] = self._began + self._plan.earliest_warning
            case "warn" if not self._is_stopping:
                self._send_own_signal()
            case "stop" if not self._is_stopping:
                self._stop()
            case "terminate" if not self._is_terminating:
                self._terminate()
            case "kill":
                self._signal_everything(signal.SIGKILL)
                self._code = self._code or 128 + signal.SIGKILL
                self._is_stopping = False

    def _is_done(self) -> bool:
        if not self._is_stopping:
            return self._code is not None
        batch = self._desk.batch
        if self._desk.steps() or (batch and (self._code is None or batch.signal_all())):
            return False
        # Until it is told, another node stays, since the script's trap may start a step there.
        return self._is_first or self._is_terminating

    def _lead(self) -> None:
        """As with --wait-all-nodes, the script starts only once every node has answered."""

        def describe(node: int) -> Node:
            with self._agents.call(node, _TIME_TO_GATHER, do="describe") as wire:
                return Node(*wire.answer()["node"])

        try:
            with ThreadPoolExecutor(32) as pool:
                self._nodes = variables.told_apart([self._node, *pool.map(describe, self._others)])
        except BrokenError as error:
            _complain(str(error))
            self._tell("exited", 1)
        else:
            self._summary = _own_summary()
            self._tell("gathered")

    def _begin(self) -> None:
        plan, desk = self._plan, self._desk
        told = plan.variables | variables.of_job(plan, self._nodes, os.environ)
        if job := self._summary:
            told |= {"SLURM_JOB_ACCOUNT": job["tenant"], "SLURM_JOB_PARTITION": job["pool"]}
            began, limit = int(job["started_at"] or time.time()), job["time_limit"]
            told["SLURM_JOB_START_TIME"] = str(began)
            told |= {"SLURM_JOB_END_TIME": str(began + int(limit))} if limit else {}
        desk.open_bookings(self._nodes, plan.cpus, told | {ADDRESSES: os.environ[ADDRESSES]})
        if plan.script is None:
            self._timers.setdefault("abandoned", time.monotonic() + _TIME_TO_BE_HELD)
            return
        environment = variables.DEFAULTS | variables.without_ranks(os.environ) | told
        environment |= variables.of_batch_script(self._nodes[0])
        batch = desk.batch = Batch(plan, environment, self._folder, self._folder / "bin")
        record = desk.log.begin(BATCH, BATCH, [Share(0, 1, plan.cpus, None)], self._nodes)

        def follow() -> None:
            desk.log.end(record, status := batch.shell.wait(), [batch.shell.usage])
            self._tell("exited", exit_code_of(status))

        threading.Thread(target=follow, daemon=True).start()

    def _stop(self) -> None:
        self._is_stopping = True
        plan, batch, began = self._plan, self._desk.batch, time.monotonic()
        job = _own_summary() if batch or plan.signal else None
        # If the server cannot say why, it may be an eviction, and a signal too many does no harm.
        cause = job and (job["outcome"] or job["reason"])
        if batch and cause not in ("failed", "succeeded"):
            why = " DUE TO NODE FAILURE" if cause == "lost" else " DUE TO PREEMPTION" * bool(job)
            what = f"JOB {os.environ['TIDECELL_JOB_ID']} ON {self._nodes[0].host} CANCELLED"
            batch.note(
                f"*** {what} AT {format_moment(time.time(), '')}{_CAUSES.get(cause or '', why)} ***"
            )
        is_eviction = cause not in (*_CAUSES, "failed", "succeeded")
        # The first node cannot tell whether others have tasks.
        has_hearers = plan.signals_shell or self._desk.steps() or self._others
        if plan.signal and is_eviction and has_hearers and not self._is_terminating:
            self._send_own_signal()
            self._timers["terminate"] = began + plan.grace - _LAST_MOMENTS
        else:
            self._tell("terminate")

    def _send_own_signal(self) -> None:
        number, batch = self._plan.signal, self._desk.batch
        if number and self._plan.signals_shell and batch:
            batch.shell.send_signal(number)
        for step in self._desk.steps() if number and not self._plan.signals_shell else ():
            step.signal(number or 0)

    def _terminate(self) -> None:
        self._is_stopping = self._is_terminating = self._desk.is_closed = True
        self._timers["kill"] = time.monotonic() + KILL_WAIT
        for step in self._desk.steps():
            step.end()
        if batch := self._desk.batch:
            batch.signal_all(signal.SIGCONT)
            batch.signal_all(signal.SIGTERM)

    def _signal_everything(self, number: int) -> None:
        for step in self._desk.steps():
            step.signal(number)
        if batch := self._desk.batch:
            batch.signal_all(number)


def _own_summary() -> Data | None:
    """None if the server does not answer at once. The job does not depend on it."""
    with suppress(InputError, ServerError):
        id_ = int(os.environ["TIDECELL_JOB_ID"])
        found = Api(patience=0, timeout=_TIME_TO_ASK).get("/job-summaries", id=id_, limit=1)
        return dict(found["items"][0])
    return None


def _complain(text: str) -> None:
    print(f"slurmstepd: error: {text}", file=sys.stderr, flush=True)


def _main(arguments: list[str], private: IO[bytes]) -> int:
    if not (plan := take_plan(os.environ)):
        raise InputError("its script is no longer kept; submit it again with sbatch")
    job, restarts = (int(os.environ[f"TIDECELL_{name}"]) for name in ("JOB_ID", "RESTARTS"))
    token = os.environ.pop("TIDECELL_JOB_TOKEN", "")
    credentials.Credentials(plan.key_for(job, restarts).hex(), token).write_to(private)
    os.environ[credentials.VARIABLE] = f"/proc/{os.getpid()}/fd/{private.fileno()}"
    os.environ.update(plan.server)
    if not (agents := Agents.named_in(os.environ)):
        raise InputError("it has too many nodes for their addresses to fit in a variable")
    if arguments:  # `scancel` runs this inside the first replica, where the key is.
        number, to = arguments
        return len(
            agents.tell(do="signal", number=int(number), to=int(to) if to.isdecimal() else to)
        )
    folder = Path(
        os.environ["TIDECELL_CHECKPOINT_DIR"], f"slurm-{restarts}-{os.environ['TIDECELL_REPLICA']}"
    )
    try:
        return Agent(plan, agents, folder).run()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> NoReturn:
    try:
        # It has no name on any disk, so it goes with this process however that ends.
        with tempfile.TemporaryFile() as private:
            code = _main(sys.argv[1:], private)
    except (InputError, OSError) as error:
        _complain(str(error))
        code = 1
    os._exit(code)  # Tidecell ends whatever the script has left behind.


if __name__ == "__main__":
    main()
