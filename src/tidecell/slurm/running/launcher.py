"""Running one step from `srun`: booking it, starting its tasks, and following them to their end."""

import os
import queue
import signal
import termios
import threading
import time
import tty
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from math import inf
from pathlib import Path

from tidecell.client.slurm_traces import path_without_commands
from tidecell.slurm.accounting import Usage
from tidecell.slurm.arguments import Options
from tidecell.slurm.exporting import exported
from tidecell.slurm.plans import KILL_WAIT
from tidecell.slurm.program import say
from tidecell.slurm.running.bookings import Share
from tidecell.slurm.running.steps import Task, tasks_of, wish_of
from tidecell.slurm.running.streams import Input, Outputs
from tidecell.slurm.running.tasks import exit_code_of
from tidecell.slurm.running.variables import DEFAULTS, Node, is_of_the_node
from tidecell.slurm.running.wire import Agents, BrokenError, Chunk, Message, Wire
from tidecell.slurm.times import parse_limit
from tidecell.slurm.values import parse_count
from tidecell.specs import inheritance
from tidecell.specs.errors import InputError

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_TWICE_WITHIN = 1.0
_OF_THE_LAUNCHER = ("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST")


class Launcher:
    """`environment` has the allocation's variables."""

    def __init__(self, agents: Agents, options: Options, environment: Mapping[str, str]) -> None:
        self._agents, self._options, self._environment = agents, options, environment
        self._job = environment.get("SLURM_JOB_ID", "")
        self._time_limit = options.read("time", parse_limit) or inf
        self._patience = options.read("wait", parse_count) or inf  # After the first task's exit.
        self._events = queue.SimpleQueue[tuple[str, int, int]]()
        self._wires: dict[int, Wire] = {}
        self._has_been_ended = False
        self._statuses: list[int] = []
        self._usages: list[Usage] = []

    def run(self, command: list[str]) -> int:
        """The highest of its tasks' exit codes."""
        options, wish = self._options, wish_of(self._options, self._environment)
        folder = os.path.normpath(Path.cwd() / options.get("chdir", ""))
        with ExitStack() as stack:
            name = options.get("job-name") or Path(command[0]).name
            booking = self._agents.call(0, do="book", wish=wish._asdict(), name=name)
            answer = self._await(stack.enter_context(booking))
            stack.callback(self._give_back, booking)
            self._step: int = answer["step"]
            shares = [Share(*each) for each in answer["shares"]]
            nodes = [Node(*each) for each in answer["nodes"]]
            tasks = {each.rank: each for each in tasks_of(self._step, shares, nodes, wish, options)}
            shared = DEFAULTS | self._exported() | {"PWD": folder}
            shared |= dict.fromkeys(_OF_THE_LAUNCHER, booking.own_address)
            named = {k: v for k, v in shared.items() if k.startswith("SLURM_")}
            outputs = Outputs(options, folder, {r: named | t.variables for r, t in tasks.items()})
            source = Input(options, folder, named | tasks[0].variables)
            order: Message = {
                "step": self._step,
                "command": command,
                "cwd": folder,
                "env": shared,
                "inherited": inheritance.decoded(
                    inheritance.own_environment().get(inheritance.VARIABLE)
                ),
                "terminal": self._take_terminal(stack) if "pty" in options else None,
            }
            self._pass_signals_on()
            readers = []
            for share in shares:
                own = [
                    {
                        "rank": t.rank,
                        "env": t.variables | self._threads(share),
                        "reads": source.goes_to(t.rank),
                    }
                    for t in tasks.values()
                    if t.node == share.node
                ]
                wire = self._agents.call(share.node, do="start", tasks=own, **order)
                self._wires[share.node] = stack.enter_context(wire)
                readers += [wire] if any(each["reads"] for each in own) else []
                arguments = [wire, {each["rank"] for each in own}, outputs]
                threading.Thread(target=self._listen, args=arguments, daemon=True).start()
            threading.Thread(target=source.feed, args=[readers], daemon=True).start()
            return self._follow(tasks)

    def _await(self, booking: Wire) -> Message:
        until, has_waited = time.monotonic() + inf, False
        if "immediate" in self._options:
            until = time.monotonic() + int(self._options["immediate"] or 0)
        while "waiting" in (answer := booking.answer()):
            if time.monotonic() >= until:
                answer = {"error": "Requested nodes are busy"}
                break
            if not has_waited and "quiet" not in self._options:
                why = "Requested nodes are busy"
                say(f"Job {self._job} step creation temporarily disabled, retrying ({why})")
            has_waited = True
        if "error" in answer:
            raise InputError(f"Unable to create step for job {self._job}: {answer['error']}")
        return answer

    def _give_back(self, booking: Wire) -> None:
        """It waits for the agent, so that the script's next line finds the step over."""
        with suppress(BrokenError):
            status = max(self._statuses, key=exit_code_of, default=1)
            booking.send(status=status, usages=self._usages)
            booking.receive()

    def _exported(self) -> dict[str, str]:
        given = self._environment
        usual = given.get("SRUN_EXPORT_ENV") or given.get("SLURM_EXPORT_ENV", "")
        found = exported(self._options.get("export", usual), given)
        # Each node has the commands in a folder of its own.
        found |= {"PATH": path_without_commands(found["PATH"])} if "PATH" in found else {}
        return {name: value for name, value in found.items() if not is_of_the_node(name)}

    def _threads(self, share: Share) -> dict[str, str]:
        """Tasks are not bound to cores, so Tidecell's default keeps each to its own CPUs."""
        name, given = "OMP_NUM_THREADS", self._environment
        is_default = f"{name}={given.get(name)}" in given.get("TIDECELL_DEFAULTS", "").split()
        return (
            {name: str(max(1, share.cpus // share.tasks))}
            if is_default or name not in given
            else {}
        )

    def _take_terminal(self, stack: ExitStack) -> tuple[int, int]:
        if not os.isatty(0):
            return 24, 80
        stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        tty.setraw(0, termios.TCSANOW)
        signal.signal(signal.SIGWINCH, lambda *_: self._events.put(("resized", 0, 0)))
        return termios.tcgetwinsize(0)

    def _pass_signals_on(self) -> None:
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._events.put(("signal", number, 0)))

    def _listen(self, wire: Wire, ranks: set[int], outputs: Outputs) -> None:
        try:
            while ranks:
                message = wire.receive()
                if isinstance(message, Chunk):
                    outputs.write(message)
                else:
                    ranks.remove(message["rank"])
                    outputs.finish(message["rank"])
                    self._usages += [Usage(*message["usage"])] if "usage" in message else []
                    self._events.put(("exited", message["rank"], message["status"]))
        except (BrokenError, OSError) as error:
            if not isinstance(error, BrokenError | BrokenPipeError):
                say(f"error: cannot write the tasks' output: {error}")
            self._events.put(("broken", 0, 0))
            for rank in ranks:
                self._events.put(("exited", rank, -signal.SIGKILL))

    def _follow(self, tasks: dict[int, Task]) -> int:
        left, interrupted_at = set(tasks), -inf
        self._ends_at = time.monotonic() + self._time_limit
        while left:
            try:
                # A signal's handler runs only once this thread wakes.
                event, number, status = self._events.get(timeout=0.5)
            except queue.Empty:
                event, number, status = "", 0, 0
            now = time.monotonic()
            if event == "exited":
                left.remove(number)
                self._statuses.append(status)
                self._note_exit(tasks[number], status, are_others_left=bool(left))
            elif event == "signal":
                is_again = number == signal.SIGINT and now < interrupted_at + _TWICE_WITHIN
                interrupted_at = now if number == signal.SIGINT else interrupted_at
                self._signal(signal.SIGKILL if is_again else number)
            elif event == "broken":
                self._signal(signal.SIGKILL)
            elif event == "resized":
                with suppress(BrokenError, termios.error):
                    self._wires[tasks[0].node].send(terminal=termios.tcgetwinsize(0))
            if left and now >= self._ends_at:
                self._end()
        return max(map(exit_code_of, self._statuses))

    def _note_exit(self, task: Task, status: int, are_others_left: bool) -> None:
        if status and "pty" not in self._options:
            how = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
            say(f"error: {task.variables['SLURMD_NODENAME']}: task {task.rank}: {how}")
        usual = self._environment.get("SLURM_KILL_BAD_EXIT", "0")
        kills = status and self._options.get("kill-on-bad-exit", usual) != "0"
        if are_others_left and not self._has_been_ended:
            self._ends_at = min(self._ends_at, time.monotonic() + (-1 if kills else self._patience))

    def _end(self) -> None:
        """With SIGTERM the first time, and SIGKILL the next."""
        if not self._has_been_ended:
            say(f"Terminating StepId={self._job}.{self._step}")
        self._signal(signal.SIGKILL if self._has_been_ended else signal.SIGTERM)
        self._has_been_ended, self._ends_at = True, time.monotonic() + KILL_WAIT

    def _signal(self, number: int) -> None:
        self._agents.tell(list(self._wires), do="signal", number=number, to=self._step)
