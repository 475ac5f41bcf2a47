"""The virtual clock, and a back end in which replicas start and exit at once."""

from collections import Counter, deque
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf

from tidecell.control import Core
from tidecell.ledger.meter import Meter
from tidecell.messages import inputs
from tidecell.messages.actions import Action, Fetch, Launch, Pull, RemoveImage, Stop
from tidecell.messages.dependencies import Awaited, ruled_out
from tidecell.messages.events import Decision, Event, StayEnded
from tidecell.messages.reasons import QueueFullError, RefusedError
from tidecell.messages.records import Snapshot
from tidecell.messages.states import Outcome
from tidecell.sim.failures import Failure
from tidecell.sim.inputs import Inputs
from tidecell.sim.progress import Progress
from tidecell.sim.results import Result
from tidecell.sim.tides import Tides
from tidecell.sim.traces import Arrival
from tidecell.specs import Configuration
from tidecell.specs.hostlists import expand_hosts

DEFAULT_BANDWIDTH = 10**10  # Bits a second, for a node type that states none.

_PATIENCE = 40 * 86400  # With only timers left, jobs that still wait after this never start.
_MAX_FUTILE_RUNS = 100

_Outage = tuple[Failure, int]  # 1 as it begins, and -1 as it ends.


class Simulation:
    """One run of the core over some inputs."""

    def __init__(
        self,
        configuration: Configuration,
        given: Inputs,
        restart_cost: float,
        checkpoint_every: float = 0.0,
    ) -> None:
        """`checkpoint_every` is for the jobs whose rows do not say."""
        # No check can run here, and a node would wait for one for ever.
        unchecked = configuration.model_copy(update={"health_check": None})
        self.core = Core(Snapshot(unchecked), 0.0, given.epoch)
        self._configuration = configuration
        self._restart_cost, self._checkpoint_every = restart_cost, checkpoint_every
        services = {id_: each.key for id_, (each, _) in enumerate(given.services, 1)}
        self._result = Result(given.arrivals, services=services, start=given.start)
        self._result.epoch, self._result.meter = given.epoch, Meter(epoch=given.epoch)
        self._tides = Tides(self.core, self._result.ledger, given)
        self._coming = deque(given.arrivals)
        self._pushed_back: dict[str, deque[Arrival]] = {}  # By tenant, while its queue is full.
        self._unfinished: dict[int, Progress] = {}
        self._attempts: dict[str, Progress] = {}
        self._touched: dict[Progress, None] = {}
        self._events: list[tuple[float, int, Progress | inputs.Fetched | _Outage]] = []
        self._ticket = count()
        self._news = 0  # How many arrivals, ends of jobs and outages there have been.
        self._outages = Counter[tuple[str, int | None]]()
        self._cached = {
            (node, dataset.name)
            for dataset in configuration.datasets.values()
            for node in (expand_hosts(dataset.nodes) if dataset.nodes else ())
        }
        for failure in given.failures:
            self._schedule(failure.start, (failure, 1))
            if failure.end is not None:
                self._schedule(failure.end, (failure, -1))

    def run(self, on_progress: Callable[[int], object] = int) -> Result:
        """`on_progress` is told how many jobs have ended."""
        result, events, coming, tides = self._result, self._events, self._coming, self._tides
        now = news_at = result.start
        self._instant(now)
        while self._unfinished or coming or tides.has_traffic:
            timer = self.core.next_timer()
            news = min(coming[0].submit if coming else inf, events[0][0] if events else inf)
            news = min(news, tides.next_time())
            soonest = min(news, inf if timer is None else timer)
            # A calendar that repeats never runs out of timers.
            if news == inf and soonest > news_at + _PATIENCE:
                break
            now = soonest
            news_at = news_at if news == inf else now
            self._instant(now)
            on_progress(len(result.ids) + len(result.skipped) - len(self._unfinished))
        for id_, progress in self._unfinished.items():
            result.stranded[progress.arrival] = self.core.explain(id_, now).reason.message
        for backlog in self._pushed_back.values():
            result.stranded |= dict.fromkeys(backlog, "its tenant's queue stayed full")
        # Cancelled unseen, or they would start on what the last services leave.
        for id_ in self._unfinished:
            self.core.accept(inputs.Cancel(id_), now)
        tides.end_all(now)
        self._stop_services(now)
        result.end = now
        result.reviews = tides.reviews(now)
        result.notes = [caution.message for caution in self.core.cautions()] + [
            *dict.fromkeys(tides.notes)
        ]
        return result

    def _stop_services(self, now: float) -> None:
        for action in self.core.decide(now)[0]:
            self._perform(action, now)
        for event in self.core.decide(now)[1]:
            if isinstance(event, StayEnded):
                self._record(event)

    def _instant(self, now: float) -> None:
        events, coming = self._events, self._coming
        self._tides.happen(now)
        while events and events[0][0] <= now:
            self._happen(heappop(events)[2], now)
        while coming and coming[0].submit <= now:
            arrival = coming.popleft()
            self._news += 1
            if arrival.job.tenant in self._pushed_back or not self._submit(arrival, now):
                self._pushed_back.setdefault(arrival.job.tenant, deque()).append(arrival)
        while self._decide(now) or (self._pushed_back and self._submit_again(now)):
            pass
        self.core.forget_changes()
        touched, self._touched = self._touched, {}
        for progress in touched:
            self._settle(progress, now)
        if [each for each in touched if self._give_up_on(each, now)]:
            self._instant(now)

    def _settle(self, progress: Progress, now: float) -> None:
        result, arrival, lost = self._result, progress.arrival, progress.lost
        if progress.settle(now, self._restart_cost) and progress.finish is not None:
            self._schedule(progress.finish, progress)
        entry = None if progress.attempts else result.ledger.jobs.get(result.ids[arrival])
        if entry and entry.outcome in (Outcome.PREEMPTED, Outcome.LOST):
            result.useful[arrival] = 0.0
            # It is never resumed, so its checkpoints are of no use.
            result.lost[arrival] = progress.lost + progress.done
            return
        is_cut_off = entry and entry.outcome is Outcome.TIMED_OUT
        result.useful[arrival] = progress.useful + (progress.undone if is_cut_off else 0.0)
        if progress.lost != lost and not is_cut_off:
            result.lost[arrival] = progress.lost

    def _give_up_on(self, progress: Progress, now: float) -> bool:
        """A window that repeats could stop a job for ever. Other news restarts the count."""
        id_ = self._result.ids[progress.arrival]
        if progress.news != self._news or self._tides.has_traffic:
            progress.news, progress.futile_runs = self._news, 0
        if progress.futile_runs < _MAX_FUTILE_RUNS or id_ not in self._unfinished:
            return False
        why = f"it was stopped {progress.futile_runs} times in a row before it had saved anything"
        self._result.stranded[progress.arrival], progress.futile_runs = why, 0
        self.core.accept(inputs.Cancel(id_), now)
        return True

    def _decide(self, now: float) -> bool:
        """Whether the core has been told something that calls for another decision."""
        actions, events = self.core.decide(now)
        for event in events:
            self._record(event)
            if isinstance(event, Decision) and event.kind == "finished" and not event.online:
                del self._unfinished[event.workload]
                self._news += 1
        return sum(self._perform(action, now) for action in actions) > 0

    def _record(self, event: Event) -> None:
        self._result.ledger.record(event)
        self._result.meter.record(event, self._configuration)

    def _perform(self, action: Action, now: float) -> bool:
        if isinstance(action, Launch) and action.revision:
            self.core.accept(inputs.Started(action.attempt), now)
            self.core.accept(inputs.Probed(action.attempt, answers=True), now)
            return True
        if isinstance(action, Launch):
            progress = self._attempts[action.attempt] = self._unfinished[action.workload]
            cold = [name for name in action.job.datasets if (action.node, name) not in self._cached]
            progress.attempts[action.attempt] = sum(self._load_time(action.node, n) for n in cold)
            self._touched[progress] = None
            self.core.accept(inputs.Started(action.attempt), now)
            return False
        if isinstance(action, Stop):
            self._exit(action.attempt, inputs.Cause.STOPPED, now)
            return True
        if isinstance(action, Pull):  # Images take no time here.
            self.core.accept(inputs.Pulled(action.node, action.reference, action.reference), now)
            return True
        if isinstance(action, RemoveImage):
            return False
        assert isinstance(action, Fetch)
        name = action.dataset.name
        self._schedule(now + self._load_time(action.node, name), inputs.Fetched(action.node, name))
        return False

    def _happen(self, event: Progress | inputs.Fetched | _Outage, now: float) -> None:
        if isinstance(event, Progress):
            # A job that was stopped or resized since has another finish.
            if event.finish == now:
                for attempt in list(event.attempts):
                    self._exit(attempt, inputs.Cause.EXITED, now)
        elif isinstance(event, inputs.Fetched):
            self._cached.add((event.node, event.dataset))
            self.core.accept(event, now)
        else:
            self._news += 1
            self._change_health(*event, now)

    def _change_health(self, failure: Failure, step: int, now: float) -> None:
        node, outages = failure.node, self._outages
        for gpu in failure.gpus or (None,):
            outages[node, gpu] += step
            if outages[node, gpu] == (step > 0):
                self.core.accept(
                    inputs.SetHealth(node, step > 0, () if gpu is None else (gpu,)), now
                )
        # Mending a node mends all of it, but some GPUs may have an outage of their own.
        mended = not failure.gpus and not outages[node, None]
        if mended and (still := tuple(g for n, g in +outages if n == node and g is not None)):
            self.core.accept(inputs.SetHealth(node, True, still), now)

    def _exit(self, attempt: str, cause: inputs.Cause, now: float) -> None:
        if progress := self._attempts.pop(attempt, None):
            del progress.attempts[attempt]
            self._touched[progress] = None
        self.core.accept(
            inputs.Exited(attempt, cause, 0 if cause is inputs.Cause.EXITED else None), now
        )

    def _submit(self, arrival: Arrival, now: float) -> bool:
        """Returns False if the tenant's queue is full."""
        result, awaited = self._result, Awaited()
        if arrival.after:
            # A job that was skipped has no id, so it gets one that no other has.
            others = dict.fromkeys(other for _, named in arrival.after for other in named)
            ids = {other: result.ids.get(other, -n) for n, other in enumerate(others, 1)}
            awaited = Awaited.of((key, map(ids.__getitem__, own)) for key, own in arrival.after)
            ended = {
                i: self._has_succeeded(i, now) for i in ids.values() if not self.core.record(i)
            }
            if (fatal := awaited.ruled_out_by(ended)) is not None:
                name = next(other.job.name for other in ids if ids[other] == fatal)
                result.skipped[arrival] = ruled_out(name, fatal, ended[fatal]).message
                return True
            awaited = awaited.without(ended)
        id_ = len(result.services) + len(result.ids) + 1
        job = arrival.job
        submission = inputs.Submission(id_, job, awaited.after, arrival.array, arrival.array_index)
        submission.expects = awaited.expects
        try:
            self.core.accept(inputs.Apply((submission,)), now)
        except QueueFullError:
            return False
        except RefusedError as refusal:
            result.skipped[arrival] = str(refusal)
            return True
        result.ids[arrival] = id_
        own = arrival.checkpoint_every
        every = self._checkpoint_every if own is None else own
        self._unfinished[id_] = Progress(arrival, job.most_replicas, every)
        return True

    def _has_succeeded(self, id_: int, now: float) -> bool:
        if progress := self._unfinished.get(id_):
            # It ended in this very instant, and the ledger has yet to hear.
            return progress.finish == now
        entry = self._result.ledger.jobs.get(id_)
        return entry is not None and entry.outcome is Outcome.SUCCEEDED

    def _submit_again(self, now: float) -> bool:
        before = sum(map(len, self._pushed_back.values()))
        for tenant, backlog in list(self._pushed_back.items()):
            while backlog and self._submit(backlog[0], now):
                backlog.popleft()
            if not backlog:
                del self._pushed_back[tenant]
        return sum(map(len, self._pushed_back.values())) < before

    def _load_time(self, node: str, dataset: str) -> float:
        configuration = self._configuration
        bandwidth = configuration.node_types[configuration.nodes[node].type].bandwidth
        return 8 * configuration.datasets[dataset].size / (bandwidth or DEFAULT_BANDWIDTH)

    def _schedule(self, time: float, event: Progress | inputs.Fetched | _Outage) -> None:
        heappush(self._events, (time, next(self._ticket), event))
