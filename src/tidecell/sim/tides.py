"""The services of a simulation: their traffic, and the events that they grow for."""

from heapq import heapify, heappop, heappush
from math import inf

from tidecell.control import Core
from tidecell.ledger import Ledger
from tidecell.ledger.reviews import Review, review, span_shown
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError
from tidecell.messages.services import Step
from tidecell.sim.inputs import Inputs

_NOTICE = 86400  # An event that needs a suggestion is approved this long before it grows.


class Tides:
    """Services have the ids from 1, in order. Building it raises if any is refused."""

    def __init__(self, core: Core, ledger: Ledger, given: Inputs) -> None:
        self.notes: list[str] = []
        self._core, self._ledger, now = core, ledger, given.start
        self._series = {id_: series for id_, (_, series) in enumerate(given.services, 1)}
        self._samples = [(series[0][0], id_, 0) for id_, series in self._series.items() if series]
        self._begun: list[tuple[str, int, Step]] = []
        self._events = [event.name for event in given.events]
        self._approvals: list[tuple[float, str]] = []
        self._suggested: set[str] = set()  # These are approved anew for each occurrence.
        deployments = (inputs.Deployment(n, each) for n, (each, _) in enumerate(given.services, 1))
        if given.services or given.events:
            core.accept(inputs.Apply((), None, tuple(deployments), tuple(given.events)), now)
        for event in given.events:
            stated = all(wish.replicas for wish in event.services.values())
            if not stated:
                self._suggested.add(event.name)
                self._approve_in_time(event.name, now)
            elif not event.approved:
                self._approvals.append((now, event.name))
        heapify(self._samples)
        heapify(self._approvals)

    @property
    def has_traffic(self) -> bool:
        return bool(self._samples)

    def next_time(self) -> float:
        return min((each[0][0] for each in (self._samples, self._approvals) if each), default=inf)

    def happen(self, now: float) -> None:
        samples = self._samples
        while samples and samples[0][0] <= now:
            _, id_, position = heappop(samples)
            series = self._series[id_]
            if position + 1 == len(series):
                self._end(id_, now)
            else:
                self._core.accept(inputs.Sampled(id_, series[position][1]), now)
                heappush(samples, (series[position + 1][0], id_, position + 1))
        while self._approvals and self._approvals[0][0] <= now:
            self._approve(heappop(self._approvals)[1], now)

    def end_all(self, now: float) -> None:
        for id_ in list(self._series):
            self._end(id_, now)
        begun = {name for name, _, _ in self._begun}
        self.notes += [
            f"event {e} lies outside the simulation" for e in self._events if e not in begun
        ]

    def reviews(self, now: float) -> list[Review]:
        ledger = self._ledger
        return [
            review(name, id_, step, ledger.history(id_, *span_shown(step)), ledger.evictions, now)
            for name, id_, step in sorted(self._begun, key=lambda each: each[2].start)
        ]

    def _end(self, service: int, now: float) -> None:
        first = self._ledger.gauges[service][0].time if service in self._ledger.gauges else now
        for name in self._events:
            begun = self._core.begun(name, now)
            self._begun += [
                (name, n, step) for n, step in begun if n == service and step.end > first
            ]
        self._core.accept(inputs.DeleteService(service), now)
        del self._series[service]

    def _approve_in_time(self, event: str, now: float) -> None:
        if proposals := self._core.propose(event, self._ledger.history, now):
            soonest = min(proposal.step.grow_at for proposal in proposals)
            heappush(self._approvals, (max(now, soonest - _NOTICE), event))

    def _approve(self, event: str, now: float) -> None:
        proposals = self._core.propose(event, self._ledger.history, now)
        if event in self._suggested and proposals and self.has_traffic:
            if now < min(each.step.grow_at for each in proposals) - _NOTICE:
                self._approve_in_time(event, now)
                return
            heappush(self._approvals, (max(each.step.shrink_at for each in proposals), event))
        if unknown := next((each for each in proposals if not each.replicas), None):
            cause = f"nothing can be suggested for {unknown.step.service}, as {unknown.basis}"
            self.notes.append(f"event {event} is not approved: {cause}")
        elif proposals:
            replicas = {
                each.step.service: each.suggested or each.replicas or 0 for each in proposals
            }
            try:
                self._core.accept(inputs.Approve(event, replicas), now)
            except RefusedError as refusal:
                self.notes.append(f"not approved: {refusal}")
