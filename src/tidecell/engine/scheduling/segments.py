"""Placing a gang one segment at a time, each in a domain of its own choosing, in one plan.

A layout says where each should go. That rests on a census, so a segment that does not fit there
tries the other domains. A stop for one segment may also clear a domain for the next.
"""

from collections.abc import Iterator
from itertools import groupby

from tidecell.engine.placement.census import Census, Slot
from tidecell.engine.placement.search import Spot
from tidecell.engine.placement.segment_layout import SegmentLayout
from tidecell.engine.preemption.victims import Prospects
from tidecell.engine.scheduling.placing import Placing
from tidecell.engine.state.domains import NODE, Domain
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Wanted, loners_in, segments_in


class Segments:
    """One claim for some segments. With `prospects` it may evict."""

    def __init__(self, claim: Placing, prospects: Prospects | None) -> None:
        self._claim, self._prospects = claim, prospects
        self._workload, self._level = claim.workload, claim.workload.shape.segment_within
        self._hosts: dict[Domain | None, list[Node]] = {}
        self._spots: list[Spot] = []
        self._left: list[Wanted] = []

    def enclosing(self, level: str) -> list[Domain]:
        """The domains of a level that may hold them all, best first."""
        first, *_ = _alike(segments_in(self._claim.wanted, self._workload.shape.segment))
        return self._layout(first)[1].enclosing(level)

    def place(self) -> bool:
        """Place them all in the domain that the claim's filter keeps to, if it has one."""
        claim, node_filter, mark = self._claim, self._claim.node_filter, self._claim.plan.mark()
        wanted, outer, hosts = claim.wanted, node_filter.domain, node_filter.hosts
        self._left = segments_in(wanted, self._workload.shape.segment)
        self._spots, self._hosts = [], {}
        self._workload.queue.pool.domains.at(self._level)
        for node in hosts:
            self._hosts.setdefault(node.domains.get(self._level), []).append(node)
        claim.policy()
        claim.is_partial = True
        try:
            runs = _alike(self._left) if (placed := self._complete()) else []
            if loners := loners_in(wanted):
                self._left.append(loners)
            placed = placed and all(self._place(run, outer) for run in runs)
            placed = placed and (not loners or self._place_in(outer, loners))
        finally:
            claim.wanted, node_filter.domain, node_filter.hosts = wanted, outer, hosts
            claim.is_partial = False
            claim.ask_for(wanted)
        if placed:
            claim.spots = self._spots
            claim.put_back()
        else:
            claim.plan.roll_back(mark)
        return placed

    def _complete(self) -> bool:
        """A segment that has lost a replica gets the next one beside the others."""
        size = self._workload.shape.segment
        begun = {(r.role, r.index // size): r for r in self._workload.replicas}
        for segment in list(self._left) if begun else ():
            role, index = segment[0]
            if other := begun.get((role, index // size)):
                domain = other.node.domains.get(self._level)
                is_alike = bool(other.cell) == self._claim.seats
                if not (domain and is_alike and self._place_in(domain, segment)):
                    return False
        return True

    def _layout(self, segments: list[Wanted]) -> tuple[Census, SegmentLayout]:
        evictable = self._prospects.gpu if self._prospects else None
        census = Census(self._claim.node_filter, segments[0][0][0], evictable)
        return census, SegmentLayout(census, self._level, len(segments[0]), len(segments))

    def _place(self, segments: list[Wanted], outer: Domain | None) -> bool:
        claim, plan, size = self._claim, self._claim.plan, len(segments[0])
        census, layout = self._layout(segments)
        if not (slots := layout.best(outer, self._levels_in(outer))):
            return False
        # Neighbouring ranks get neighbouring domains, and the cheapest slots are taken first.
        slots.sort(key=lambda slot: (slot.path, slot.turn))
        turns = sorted(zip(slots, segments, strict=True), key=lambda pair: pair[0][:3])
        full: set[Domain] = set()
        cleared: dict[Domain, None] = {}

        def domains_for(planned: Slot) -> Iterator[Domain]:
            for domain in list(cleared) if planned.harm.step else ():
                slot = next(census.slots(domain, size), None)
                if slot and slot[:2] <= planned[:2] and not slot.harm.step:
                    yield domain
                else:
                    del cleared[domain]
            yield planned.domain
            yield from dict.fromkeys(slot.domain for slot in layout.all_slots(outer))

        for planned, segment in turns:
            victims, unseated = len(plan.victims), len(plan.unseated)
            for domain in domains_for(planned):
                if domain not in full and self._place_in(domain, segment):
                    break
                if claim.capped:
                    return False
                full.add(domain)
            else:
                return False
            gone = (*plan.victims[victims:], *(each for each, _ in plan.unseated[unseated:]))
            nodes = {r.node: None for each in gone for r in each.replicas}
            census.recount((*nodes, *(replica.node for replica in plan.placed[-size:])))
            for other in filter(None, (node.domains.get(self._level) for node in nodes)):
                if other is not domain and (not outer or outer.covers(other)):
                    cleared[other] = None
                    full.discard(other)
        return True

    def _levels_in(self, outer: Domain | None) -> list[str]:
        """The levels that a gang which packs should keep to, smallest first."""
        levels = (*self._workload.queue.pool.domains.levels, NODE)
        if self._workload.shape.strategy != "pack" or self._level not in levels:
            return []
        first = levels.index(outer.level) + 1 if outer else 0
        return list(reversed(levels[first : levels.index(self._level) + 1]))

    def _place_in(self, domain: Domain | None, segment: Wanted) -> bool:
        claim, node_filter = self._claim, self._claim.node_filter
        hosts = self._hosts.setdefault(domain, [])
        if segment[0][0].most == 1:
            hosts = [replica.node for replica in self._workload.replicas]
        claim.wanted, node_filter.domain, node_filter.hosts = segment, domain, hosts
        node_filter.excluded.clear()
        if self._prospects or self._workload.caps:
            claim.ask_for(tuple(replica for each in self._left for replica in each))
        if not claim.place():
            node_filter.excluded.clear()
            if claim.capped or not (self._prospects and claim.evict_and_place(self._prospects)):
                return False
        hosts += (replica.node for replica in claim.plan.placed[-len(segment) :])
        self._spots += claim.spots
        self._left.remove(segment)
        return True


def _alike(segments: list[Wanted]) -> list[list[Wanted]]:
    """Those of one role and size together. Among equal requests, the longest go first."""
    runs = [list(run) for _, run in groupby(segments, lambda each: (each[0][0], len(each)))]
    requests = [run[0][0][0].request for run in runs]
    return sorted(runs, key=lambda run: (requests.index(run[0][0][0].request), -len(run[0])))
