"""Choosing the places that are held for a gang with segments (rule 8).

Each domain bids the wait for one more segment, and the earliest bids win. Cells that are not fixed
could be bound in any domain, so a bid that counted on one that has gone elsewhere is made again.
"""

from collections.abc import Collection, Container, Sequence
from heapq import heapify, heappop, heappush
from itertools import groupby, islice
from math import inf
from typing import NamedTuple

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Space
from tidecell.engine.scheduling.hold_choice import Choice, Chooser
from tidecell.engine.scheduling.outlook import Outlook, Stage
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.workloads import Wanted, loners_in, segments_in
from tidecell.specs.levels import Path


class _Bid(NamedTuple):
    short: int
    wait: float
    is_new: bool  # Of equal bids, one for what is held already wins.
    path: Path
    domain: Domain
    choice: Choice


class SegmentChooser:
    """One search among `spaces` in `domains`. `held` are the spaces that the workload holds now."""

    def __init__(
        self,
        node_filter: NodeFilter,
        outlook: Outlook,
        held: Container[Space],
        spaces: Collection[Space],
    ) -> None:
        self._filter, self._outlook, self._held, self._spaces = node_filter, outlook, held, spaces
        self._shape = node_filter.workload.shape
        movable = (space for space in spaces if isinstance(space, Cell) and not space.fixed)
        self._movable = sorted(movable, key=self._emptied_at)
        self._wanted: dict[Domain, Wanted] = {}
        self._choices: dict[Domain, Choice] = {}
        self._given_to: dict[Space, Domain] = {}

    def among(self, domains: Sequence[Domain]) -> Choice:
        node_filter, outer = self._filter, self._filter.domain
        segments = segments_in(self._shape.minimum, self._shape.segment)
        try:
            runs = groupby(segments, lambda each: (each[0][0], len(each)))
            short = sum(self._place(list(run), domains) for _, run in runs)
        finally:
            node_filter.domain = outer
        total = Choice(short=short, domain=outer, segment_domains=tuple(self._choices))
        choices = list(self._choices.values())
        if loners := loners_in(self._shape.minimum):
            chooser = Chooser(self._shape, node_filter, self._outlook, self._held)
            choices.append(
                chooser.among((s for s in self._spaces if s not in self._given_to), loners)
            )
            # One that would share a node with a segment has no place of its own to hold.
            choices[-1].is_sure &= not choices[-1].short
        for choice in choices:
            total.places |= choice.places
            total.nodes += choice.nodes
            total.wait, total.is_sure = max(total.wait, choice.wait), total.is_sure & choice.is_sure
        return total

    def _place(self, segments: list[Wanted], domains: Sequence[Domain]) -> int:
        """Returns how many replicas found no place."""
        segment, left, short = segments[0], len(segments), 0
        bids = [self._bid(domain, segment) for domain in domains]
        heapify(bids)
        while bids and left:
            bid = heappop(bids)
            domain, choice = bid.domain, bid.choice
            if all(self._given_to.get(space, domain) is domain for space in choice.places):
                for space in self._choices[domain].places if domain in self._choices else ():
                    del self._given_to[space]
                self._given_to |= dict.fromkeys(choice.places, domain)
                self._choices[domain] = choice
                self._wanted[domain] = self._wanted.get(domain, ()) + segment
                left, short = left - 1, short + choice.short
                if choice.short or not left:
                    continue
            heappush(bids, self._bid(domain, segment))
        return short + left * len(segment)

    def _bid(self, domain: Domain, segment: Wanted) -> _Bid:
        node_filter, wanted = self._filter, self._wanted.get(domain, ()) + segment
        node_filter.domain = domain

        def is_open(space: Space) -> bool:
            return self._given_to.get(space, domain) is domain

        there = filter(self._spaces.__contains__, node_filter.spaces_in(domain))
        movable = islice(filter(is_open, self._movable), len(wanted))
        spaces = dict.fromkeys((*filter(is_open, there), *movable))
        choice = Chooser(self._shape, node_filter, self._outlook, self._held).among(spaces, wanted)
        is_new = not all(space in self._held for space in choice.places)
        return _Bid(choice.short, choice.wait, is_new, domain.path, domain, choice)

    def _emptied_at(self, cell: Cell) -> tuple[float, bool, int]:
        stays = self._outlook.stays(cell.seats, cell in self._held)
        never = len(stays) < len(cell.seats) or cell.room.blocked
        wait = inf if never else Stage(cell, cell.room, stays).emptied().wait
        return wait, cell not in self._held, cell.ordinal
