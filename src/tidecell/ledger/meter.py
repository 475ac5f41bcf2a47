"""Folding events and samples into use and marks, the same way live and in a simulation."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from math import inf

from tidecell.ledger.books import eviction_in
from tidecell.messages.events import Decision, Event, StayBegan, StayChanged, StayEnded
from tidecell.messages.metering import Amounts, Holder, Mark, Use, UseKind
from tidecell.messages.signals import NodeSignals
from tidecell.messages.states import Outcome
from tidecell.specs import Configuration

_MI = 2**20
_DAY = 86400
_EVICTED = (Outcome.PREEMPTED, Outcome.SHRUNK, Outcome.LOST)
_LONGEST_SAMPLE = 60.0  # A sample says nothing of a longer gap before it.


class Meter:
    """What each replica holds now, and the use that has yet to be stored."""

    def __init__(self, unfinished: Iterable[Use] = (), epoch: float = 0.0) -> None:
        """`unfinished` is all that was held by the stays that have not ended."""
        self.uses: dict[tuple[str, str, float], Use] = {}  # New or changed, for a driver to take.
        self.marks: list[Mark] = []
        self.latest: dict[str, Amounts] = {}  # Each attempt's last sample.
        self._epoch = epoch
        self._held: dict[str, list[Use]] = {}
        self._rolling: dict[str, list[Use]] = {}  # Each attempt's roll-ups of today.
        self._sampled_at: dict[str, float] = {}
        self._scaling: dict[int, tuple[float, int]] = {}  # Since when, and from how many replicas.
        self._wanted: dict[int, int] = {}
        for use in sorted(unfinished, key=lambda use: (use.end is None, use.start)):
            self._held.setdefault(use.attempt, []).append(use)

    def held_now(self) -> list[Use]:
        return [parts[-1] for parts in self._held.values()]

    def held_by(self, workload: int) -> list[Use]:
        return [parts[-1] for parts in self._held.values() if parts[0].holder.workload == workload]

    def take(self) -> tuple[list[Use], list[Mark]]:
        taken, self.uses, self.marks = (list(self.uses.values()), self.marks), {}, []
        return taken

    def record(self, event: Event, configuration: Configuration) -> None:
        time = round(self._epoch + event.time, 3)
        if isinstance(event, StayBegan):
            self._began(event, time)
        elif isinstance(event, Decision):
            self._decided(event, time)
        elif isinstance(event, StayChanged | StayEnded) and event.attempt in self._held:
            parts = self._held[event.attempt]
            parts[-1].end = time = max(time, parts[-1].start)
            self._note(parts[-1])
            self._note(*self._rolling.pop(event.attempt, ()))
            if isinstance(event, StayChanged):
                parts.append(replace(parts[-1], start=time, end=None, on_loan=event.on_loan))
                if event.priority:
                    new = parts[-1].holder._replace(priority=event.priority, loses=event.loses)
                    parts[-1].holder = new
                self._note(parts[-1])
            else:
                self._ended(event, time, configuration.settings.eviction_loss)

    def sampled(
        self,
        now: float,
        signals: NodeSignals,
        cards: dict[str, tuple[int, ...]],
        configuration: Configuration,
    ) -> None:
        """`cards` has the GPUs of the node's attempts. Those that share one share its figures."""
        held = {a: self._held[a][-1] for a in cards if a in self._held}
        shares = {a: use.amounts.gpu / len(cards[a]) for a, use in held.items() if cards[a]}
        booked = Counter[int]()
        for attempt, share in shares.items():
            booked.update(dict.fromkeys(cards[attempt], round(share)))
        gpus = {each.gpu: each for each in signals.gpus if each.busy is not None}
        for each in (each for each in signals.replicas if each.attempt in held):
            asked, own = held[each.attempt].amounts, cards[each.attempt]
            parts = [(gpus[g], shares[each.attempt] / booked[g]) for g in own if g in gpus]
            # A MIG instance that is a custom resource is on none of the cards that are measured.
            is_known = len(parts) == len(own) and bool(own or not asked.gpu)
            # What cannot be measured counts as used in full, and so is neither waste nor excess.
            used = Amounts(
                sum(1000 * (g.busy or 0) * part for g, part in parts) if is_known else asked.gpu,
                sum((g.memory_used or 0) / _MI * part for g, part in parts)
                if is_known
                else asked.gpu_memory,
                asked.cpu if each.cpu is None else 1000 * each.cpu,
                asked.memory if each.memory is None else each.memory / _MI,
                asked.image,
                asked.dataset_cache,
                (each.network or 0.0) / _MI,
            )
            if any(booked[g] > round(shares[each.attempt]) for g in own):
                # An excess on a shared card may be a neighbour's, so nobody is billed for it.
                used = used._replace(
                    gpu=min(used.gpu, asked.gpu), gpu_memory=min(used.gpu_memory, asked.gpu_memory)
                )
            self._roll(held[each.attempt], used, round(self._epoch + now, 3), configuration)

    def flush(self) -> None:
        """Have the samples so far taken. Each stay has one roll-up a day, which grows in place."""
        for rolling in self._rolling.values():
            self._note(*rolling)

    def _began(self, event: StayBegan, time: float) -> None:
        holder = Holder(
            event.workload, event.name, event.tenant, event.priority, event.gpu_model, event.loses
        )
        sizes = event.gpu, event.gpu_memory / _MI, event.cpu, event.memory / _MI
        amounts = Amounts(*sizes, event.has_image, event.dataset_bytes / _MI)
        use = Use("held", event.attempt, time, None, holder, event.on_loan, amounts)
        self._held[event.attempt] = [use]
        self._note(use)

    def _ended(self, event: StayEnded, time: float, loss: float) -> None:
        parts = self._held.pop(event.attempt)
        self.latest.pop(event.attempt, None)
        self._sampled_at.pop(event.attempt, None)
        holder = parts[-1].holder
        if event.outcome not in _EVICTED or holder.loses == "nothing":
            return
        is_all = holder.loses == "all" and event.outcome is not Outcome.SHRUNK
        left = inf if is_all else loss
        for part in reversed(parts):  # A jump of the clock may lie between two.
            end = part.end or 0.0
            if is_all and part.holder.loses != "all":
                break  # It could have resumed from there, had its owner not lowered it to P3.
            if end > (start := max(round(end - left, 3), part.start)):
                self._note(replace(part, kind="lost", start=start, credited_at=time))
                left -= end - start

    def _decided(self, event: Decision, time: float) -> None:
        if event.kind == "started" and not event.online:
            self.marks.append(Mark(time, "wait", event.tenant, event.priority, event.waited))
        elif event.kind == "disturbed":
            self.marks.append(Mark(time, "interference", event.tenant, "", 0.0))
        elif event.kind == "scaled":
            self._scaled(event.workload, event.replicas, time)
        elif event.kind == "ready" and event.workload in self._scaling:
            took = time - self._scaling.pop(event.workload)[0]
            self.marks.append(Mark(time, "scale", event.tenant, "", took))
        elif event.kind in ("stopped", "shrank", "finished", "replica_lost") and eviction_in(event):
            self.marks.append(Mark(time, "eviction", event.tenant, event.priority, 0.0))

    def _scaled(self, service: int, wanted: int, time: float) -> None:
        before = self._wanted[service] if service in self._wanted else len(self.held_by(service))
        self._wanted[service] = wanted
        # Growth that is called off never becomes ready, and must not be added to the next.
        if wanted <= self._scaling.setdefault(service, (time, before))[1]:
            del self._scaling[service]

    def _roll(self, held: Use, used: Amounts, now: float, configuration: Configuration) -> None:
        attempt = held.attempt
        since = max(
            held.start, self._sampled_at.get(attempt, now - configuration.settings.sample_every)
        )
        self._sampled_at[attempt], self.latest[attempt] = now, used
        if not 0 < now - since <= _LONGEST_SAMPLE:
            return
        over, spare = _beyond(used, held.amounts), _beyond(held.amounts, used)
        prices = (each.since.timestamp() for each in configuration.prices.values())
        # A mean is exact only within one day, and under one price.
        edges = sorted({since, now, *(t for t in (now // _DAY * _DAY, *prices) if since < t < now)})
        for start, end in pairwise(edges):
            rolling = self._rolling.get(attempt)
            if (
                not rolling
                or rolling[0].end != start
                or start != since
                or _is_edge(start, configuration)
            ):
                self._note(*rolling or ())
                kinds: tuple[UseKind, ...] = ("used", "over", "spare")
                rolling = [replace(held, kind=kind, start=start, end=start) for kind in kinds]
                self._rolling[attempt] = rolling
            for use, amounts in zip(rolling, (used, over, spare), strict=True):
                new = (end - start) / (end - use.start)
                means = (a * (1 - new) + b * new for a, b in zip(use.amounts, amounts, strict=True))
                use.amounts, use.end = Amounts(*means), end

    def _note(self, *uses: Use) -> None:
        for use in uses:
            if use.kind not in ("over", "spare") or any(use.amounts):
                self.uses[use.kind, use.attempt, use.start] = use


def _beyond(one: Amounts, other: Amounts) -> Amounts:
    return Amounts(*(max(0.0, a - b) for a, b in zip(one, other, strict=True)))


def _is_edge(time: float, configuration: Configuration) -> bool:
    prices = configuration.prices.values()
    return not time % _DAY or any(each.since.timestamp() == time for each in prices)
