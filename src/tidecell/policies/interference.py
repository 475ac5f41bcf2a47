"""Whether batch work is hurting a service on a node, judged against the service's own past."""

from collections import deque
from dataclasses import dataclass, field
from math import exp, inf, log, sqrt

from tidecell.messages.signals import Baseline, Usual
from tidecell.specs.colocation import Thresholds

Figures = dict[str, float]  # By signal. One that is missing is absent.

# Below its floor, a signal's changes are noise. It is added before the logarithm is taken.
_FLOORS = {
    "p99": 1e-4,
    "p95": 1e-4,
    "cpi": 0.0,
    "run_queue_delay": 0.01,
    "cache_misses": 0.1,
    "cpu_pressure": 0.05,
    "memory_pressure": 0.02,
    "io_pressure": 0.02,
    "load": 1e-3,
    "work": 0.01,
    "own_gpu": 0.05,
}
_LATENCIES = ("p99", "p95")
_OWN = ("load", "work", "own_gpu")  # What the service is asked to do, and does.
_SAMPLES_TO_TRUST = 20
_MEMORY = 400  # Samples.
_LEAST_RISE = 0.5  # For the signals that have no threshold of their own.
_OWN_RISE, _OWN_SIGMAS = 0.1, 2.0
_CROWDED = 0.5  # A run-queue delay that is bad whatever the service is used to.
_NEAR_CAPACITY = 0.9


@dataclass(slots=True)
class Situation:
    """What is known of one service on one node at one sample."""

    figures: Figures
    batch_is_busy: bool
    batch_gpu: float | None = None  # How busy the busiest GPU of batch work is.
    target_p99: float | None = None
    fullness: float = 0.0  # Its load or CPU, over what it is meant to carry.


@dataclass(slots=True)
class Finding:
    """The evidence that a service is being hurt."""

    symptom: str
    witnesses: list[str]  # The other signals that confirm it.
    figures: Figures
    usual: Figures
    overloaded: bool  # Its own load may be the cause, so nobody is to be moved for it.


@dataclass(slots=True)
class Detector:
    """For one service on one node."""

    is_calm: bool = True  # The latest sample was seen to have no symptom.
    is_alarmed: bool = False  # It had a symptom, and a second sign of harm.
    # For each bad sample in a row: its outliers, and whether the service's own load was high.
    _streak: deque[tuple[set[str], bool]] = field(default_factory=deque)
    _gpu_busy_since: float = inf

    def observe(
        self, now: float, seen: Situation, baseline: Baseline, limits: Thresholds
    ) -> Finding | None:
        figures, usuals = _with_work(seen.figures, baseline), baseline.signals
        hot = seen.batch_gpu is not None and seen.batch_gpu > limits.gpu_busy
        self._gpu_busy_since = min(self._gpu_busy_since, now) if hot else inf
        outliers = {n for n in figures if n not in _OWN and _is_outlier(n, seen, baseline, limits)}
        if now >= self._gpu_busy_since + limits.gpu_time:
            outliers.add("gpu")
            outliers |= {
                n for n in _LATENCIES if _rises(figures, usuals, n, limits.latency_rise, 0)
            }
        # Latency is what matters. Without it, the signs that come nearest to it stand in.
        symptoms = [name for name in _LATENCIES if name in figures] or ["cpi", "run_queue_delay"]
        symptom = next((name for name in symptoms if name in outliers), None)
        self.is_calm = symptom is None and any(name in figures for name in symptoms)
        self.is_alarmed = bool(symptom and outliers - {symptom, *_LATENCIES})
        if not symptom or not seen.batch_is_busy:
            self._streak.clear()
            _learn(
                baseline,
                {n: v for n, v in figures.items() if not seen.batch_is_busy or n not in outliers},
            )
            return None
        risen = any(_rises(figures, usuals, name, _OWN_RISE, _OWN_SIGMAS) for name in _OWN)
        self._streak.append((outliers, risen or seen.fullness >= _NEAR_CAPACITY))
        while len(self._streak) > limits.samples:
            self._streak.popleft()
        others = outliers - {symptom, *_LATENCIES}
        witnesses = [n for n in others if 2 * sum(n in s for s, _ in self._streak) > limits.samples]
        if len(self._streak) < limits.samples or not witnesses:
            return None
        usual = {n: exp(each.mean) - _FLOORS[n] for n, each in usuals.items() if n in figures}
        shown = figures | ({"gpu": seen.batch_gpu} if seen.batch_gpu is not None else {})
        return Finding(symptom, sorted(witnesses), shown, usual, any(o for _, o in self._streak))

    def start_afresh(self) -> None:
        """After a step was taken, only later samples say whether it helped."""
        self._streak.clear()


def _is_outlier(name: str, seen: Situation, baseline: Baseline, limits: Thresholds) -> bool:
    value = seen.figures[name]
    # These catch a service that has never run undisturbed.
    if name == "p99" and seen.target_p99 and value > seen.target_p99:
        return True
    if name == "run_queue_delay" and value < limits.run_queue_delay:
        return False
    if name == "run_queue_delay" and value > _CROWDED:
        return value > limits.run_queue_delay
    rise = limits.cpi_rise if name == "cpi" else _LEAST_RISE
    rise = limits.latency_rise if name in _LATENCIES else rise
    return _rises(seen.figures, baseline.signals, name, rise, limits.sigmas)


def _rises(
    figures: Figures, usuals: dict[str, Usual], name: str, rise: float, sigmas: float
) -> bool:
    usual = usuals.get(name)
    if name not in figures or not usual or usual.count < _SAMPLES_TO_TRUST:
        return False
    lead = _logarithm(name, figures[name]) - usual.mean
    return lead > max(log(1 + rise), sigmas * sqrt(usual.variance))


def _with_work(figures: Figures, baseline: Baseline) -> Figures:
    """Its CPU, less what slower instructions explain, is how much it has had to do."""
    kept = {name: value for name, value in figures.items() if name != "cpu"}
    usual = baseline.signals.get("cpi")
    if "cpu" in figures:
        slowdown = figures["cpi"] / exp(usual.mean) if usual and figures.get("cpi") else 1.0
        kept["work"] = figures["cpu"] / slowdown
    return kept


def _learn(baseline: Baseline, figures: Figures) -> None:
    for name, value in figures.items():
        usual = baseline.signals.setdefault(name, Usual())
        usual.count = min(usual.count + 1, _MEMORY)
        lead, weight = _logarithm(name, value) - usual.mean, 1 / usual.count
        usual.mean += weight * lead
        usual.variance = (1 - weight) * (usual.variance + weight * lead * lead)


def _logarithm(name: str, value: float) -> float:
    return log(max(value + _FLOORS[name], 1e-9))
