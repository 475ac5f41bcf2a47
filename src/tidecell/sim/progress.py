"""How far a simulated job has got. Only the simulator knows this; the core never does."""

from dataclasses import dataclass, field

from tidecell.sim.traces import Arrival


@dataclass(slots=True, eq=False)
class Progress:
    """The work that one job has done."""

    arrival: Arrival
    most: int  # Replicas.
    attempts: dict[str, float] = field(default_factory=dict)  # Each one's time to load its data.
    finish: float | None = None
    _counted: frozenset[str] = frozenset()  # The attempts as of the last change.
    _done: float = 0.0
    _works_from: float = 0.0
    _has_run: bool = False

    def settle(self, now: float, restart_cost: float) -> bool:
        """Take in the changes of one whole instant. Returns whether there were any."""
        attempts = frozenset(self.attempts)
        if attempts == self._counted:
            return False
        self._done += max(0.0, now - self._works_from) * len(self._counted) / self.most
        loading = max((self.attempts[new] for new in attempts - self._counted), default=0.0)
        self._works_from = now + loading + (restart_cost if self._has_run else 0.0)
        self._counted, self._has_run, self.finish = attempts, True, None
        if attempts:
            left = max(0.0, self.arrival.duration - self._done)
            self.finish = self._works_from + left * self.most / len(attempts)
        return True
