"""The response to interference on one node: throttle, then move, then restore by degrees."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tidecell.policies.interference import Figures, Finding

_BUSY = {"cpu": 0.1, "gpu": 0.1, "disk": 1e7, "network": 1e7}
# What a culprit would be using, by the signal that shows the harm. Otherwise it is CPU.
_CONTESTED = {
    "gpu": "gpu",
    "io_pressure": "disk",
    "memory_pressure": "memory",
    "cpi": "memory_bandwidth",
    "cache_misses": "memory_bandwidth",
}
_THROTTLE, _LEAST_QUOTA = 0.25, 0.05
_CALM_TO_RESTORE = 6  # Samples, before each step.
_RESTORE_BY = 1.6
_RELAPSES = 3
# It gives up unless so many moves bring the symptom below this part of what it was.
_FUTILE_MOVES, _HELPS = 2, 0.85
_NEGLIGIBLE = 0.25  # Of what the jobs that may not be touched use.
_PATIENCE = 120  # Findings with no calm and no move, after which quotas have shown no use.
_HABIT = 0.05  # The weight of the latest calm sample in what a job usually uses.


@dataclass(slots=True)
class Curb:
    """The CPU quota that one job is held to."""

    quota: float  # In CPUs, for all its replicas on the node.
    before: Figures  # What it used when it was first throttled.
    is_fresh: bool = True  # Nothing has been given back since it was last throttled.
    relapses: int = 0


@dataclass(slots=True)
class Step:
    """One thing to do to one job."""

    kind: Literal["throttle", "move", "restore", "lift", "give_up"]
    job: int
    quota: float = 0.0


@dataclass(slots=True)
class Means:
    """What can be done on this node."""

    can_throttle: bool
    may_move: bool


def is_busy(use: Figures) -> bool:
    return any(use.get(name, 0.0) >= least for name, least in _BUSY.items())


@dataclass(slots=True)
class Restraint:
    """The curbs on one node."""

    curbs: dict[int, Curb] = field(default_factory=dict)  # By job.
    _habits: dict[int, Figures] = field(default_factory=dict)
    _calm: int = 0
    # Since all was last well:
    _findings: int = 0
    _harms: list[float] = field(default_factory=list)  # The symptom, before each move.
    _given_up: bool = False

    def follow(self, uses: dict[int, Figures]) -> None:
        """Forget the jobs that have left."""
        self.curbs = {job: curb for job, curb in self.curbs.items() if job in uses}
        self._habits = {job: habit for job, habit in self._habits.items() if job in uses}

    def respond(
        self, finding: Finding, uses: dict[int, Figures], others: Figures, means: Means
    ) -> Step | None:
        """`others` is what the jobs that may not be touched use together."""
        self._calm, self._findings = 0, self._findings + 1
        if self._given_up:
            return None
        suspects = [job for job, use in uses.items() if is_busy(use) or job in self.curbs]
        signs = (finding.symptom, *finding.witnesses)
        contested = [_CONTESTED[sign] for sign in signs if sign in _CONTESTED]
        resource = next((r for r in contested if any(uses[job].get(r) for job in suspects)), "cpu")
        if self.curbs and self._findings > _PATIENCE:
            return self._give_up(next(iter(self.curbs)))
        for job, curb in self.curbs.items():
            if not curb.is_fresh:
                curb.quota, curb.is_fresh = _throttled(curb.before["cpu"]), True
                curb.relapses += 1
                if curb.relapses < _RELAPSES or not means.may_move or finding.overloaded:
                    return Step("throttle", job, curb.quota)
            if means.may_move and not finding.overloaded:
                return self._move(job, curb.before, finding, others, resource)
        suspects = [job for job in suspects if job not in self.curbs]
        if not suspects or (self.curbs and finding.overloaded):
            return None
        culprit = max(suspects, key=lambda job: self._suspicion(job, uses[job], resource))
        use = {"cpu": 0.0} | uses[culprit]
        if means.can_throttle:
            self.curbs[culprit] = Curb(_throttled(use["cpu"]), use)
            return Step("throttle", culprit, _throttled(use["cpu"]))
        may_move = means.may_move and not finding.overloaded
        return self._move(culprit, use, finding, others, resource) if may_move else None

    def relax(self, is_calm: bool, uses: dict[int, Figures]) -> Iterator[Step]:
        self._calm = self._calm + 1 if is_calm else 0
        if self._calm >= _CALM_TO_RESTORE:
            self._findings, self._harms, self._given_up = 0, [], False
        for job, use in uses.items() if is_calm else ():
            habit = self._habits.setdefault(job, {})
            for name, value in use.items():
                habit[name] = habit.get(name, 0.0) + (value - habit.get(name, 0.0)) * _HABIT
        if self.curbs and self._calm >= _CALM_TO_RESTORE:
            # One at a time, so that a relapse points at its cause.
            self._calm = 0
            job, curb = next(reversed(self.curbs.items()))
            curb.quota, curb.is_fresh = round(curb.quota * _RESTORE_BY, 3), False
            if curb.quota >= curb.before["cpu"] * _RESTORE_BY:
                del self.curbs[job]
            yield Step("restore" if job in self.curbs else "lift", job, curb.quota)

    def _move(
        self, job: int, use: Figures, finding: Finding, others: Figures, resource: str
    ) -> Step:
        self._harms.append(finding.figures[finding.symptom])
        futile = (
            len(self._harms) > _FUTILE_MOVES
            and self._harms[-1] > _HELPS * self._harms[-1 - _FUTILE_MOVES]
        )
        if futile or use.get(resource, 0.0) < _NEGLIGIBLE * others.get(resource, 0.0):
            return self._give_up(job)
        self._findings = 0
        return Step("move", job)

    def _give_up(self, job: int) -> Step:
        self.curbs, self._given_up = {}, True
        return Step("give_up", job)

    def _suspicion(self, job: int, use: Figures, resource: str) -> float:
        """What it uses, and above all what it has begun to use since all was well."""
        now, habit = use.get(resource, 0.0), self._habits.get(job, {}).get(resource, 0.0)
        return now + 2 * max(0.0, now - habit)


def _throttled(cpu: float) -> float:
    return cpu_quota(cpu * _THROTTLE)


def cpu_quota(cpu: float) -> float:
    return round(max(_LEAST_QUOTA, cpu), 3)
