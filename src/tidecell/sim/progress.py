"""How far a simulated job has got. Only the simulator knows this; the core never does."""

from dataclasses import dataclass, field

from tidecell.sim.traces import Arrival

_ROUNDING = 1e-6  # A checkpoint that is due in the very instant of a stop is written.


@dataclass(slots=True, eq=False)
class Progress:
    """The work that one job has done. Work is in seconds at its most replicas."""

    arrival: Arrival
    most: int  # Replicas.
    checkpoint_every: float  # Seconds of running. 0 if it has always just saved.
    attempts: dict[str, float] = field(default_factory=dict)  # Each one's time to load its data.
    finish: float | None = None
    done: float = 0.0
    lost: float = 0.0  # It was done, and then had to be done again.
    useful: float = 0.0  # The seconds in which it did the work that is `done`.
    undone: float = 0.0  # The seconds that it last lost.
    futile_runs: int = 0  # Those in a row that were cut short before they had saved anything.
    news: int = 0  # What the simulation had counted when those runs began.
    _counted: frozenset[str] = frozenset()  # The attempts as of the last change.
    _saved: float = 0.0
    _useful_saved: float = 0.0
    _saved_before_run: float = 0.0
    _since_saving: float = 0.0  # Seconds of running.
    _works_from: float = 0.0
    _has_run: bool = False

    def settle(self, now: float, restart_cost: float) -> bool:
        """Take in the changes of one whole instant. Returns whether there were any."""
        attempts = frozenset(self.attempts)
        if attempts == self._counted:
            return False
        if self._counted:
            self._work(max(0.0, now - self._works_from), len(self._counted) / self.most)
            # A resize leaves the other replicas running, unless torchrun restarts them all.
            restarts = attempts.isdisjoint(self._counted) or self.arrival.job.needs_rendezvous
            if restarts and self.finish != now:
                self._go_back()
        loading = max((self.attempts[new] for new in attempts - self._counted), default=0.0)
        self._works_from = now + loading + (restart_cost if self._has_run else 0.0)
        self._counted, self._has_run, self.finish = attempts, True, None
        if attempts:
            left = max(0.0, self.arrival.duration - self.done)
            self.finish = self._works_from + left * self.most / len(attempts)
        return True

    def _work(self, seconds: float, speed: float) -> None:
        self.done += seconds * speed
        self.useful += seconds
        self._since_saving += seconds
        every = self.checkpoint_every
        if self.arrival.job.resumable and self._since_saving + _ROUNDING >= every:
            over = (self._since_saving + _ROUNDING) % every - _ROUNDING if every else 0.0
            self._since_saving = max(0.0, over)
            self._saved = self.done - self._since_saving * speed
            self._useful_saved = self.useful - self._since_saving

    def _go_back(self) -> None:
        """To its last checkpoint, or to the beginning."""
        self.futile_runs = 0 if self._saved > self._saved_before_run else self.futile_runs + 1
        self.lost += self.done - self._saved
        self.useful, self.undone = self._useful_saved, self.useful - self._useful_saved
        self.done, self._saved_before_run, self._since_saving = self._saved, self._saved, 0.0
