"""Bringing one holder's places up to date, at a cost that follows what has changed (rule 8).

A new holder looks at a few of the emptiest spaces. After that it looks only at its own places and
at those where room has opened. If it has still not started at its *review*, the hold has stalled,
and it looks at every space with what it has learned of how long the work there runs. Each review
comes twice as late as the last, so the time between two grows until a cell can drain in it.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import islice
from math import inf
from operator import attrgetter

from tidecell.engine.lifecycle import holding
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement import spanning
from tidecell.engine.placement.census import roomiest
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Search, Space, Spot, node_of
from tidecell.engine.placement.spreading import SpreadSearch
from tidecell.engine.preemption.policy import LoanPolicy, SeatPolicy
from tidecell.engine.scheduling.hold_choice import Choice, Chooser
from tidecell.engine.scheduling.hold_news import may_be_sooner
from tidecell.engine.scheduling.hold_segments import SegmentChooser
from tidecell.engine.scheduling.holders import displaced_by, outranked_by, take_over
from tidecell.engine.scheduling.outlook import SHORTEST_STAY, Outlook
from tidecell.engine.scheduling.oversized import is_oversized, leavers
from tidecell.engine.state import occupancy
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.index import Index
from tidecell.engine.state.queues import UNTRIED, Holder, Place
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.workloads import segments_in

_SPARE_SPACES = 7  # A first look is at so many more spaces than the workload has replicas.
_DOMAINS_AT_FIRST, _DOMAINS_AT_REVIEW = 3, 32


def hold_spots(ctx: Context, holder: Holder, spots: list[Spot]) -> None:
    """Hold places that a search has found, as far as they are on its own hardware."""
    held, choice = holder.workload.queue.pool.held, Choice(is_sure=False)
    take_over(ctx, holder)
    for spot in spots:
        if spot.space.hardware in holder.claimed and held.get(spot.space, holder) is holder:
            choice.places.setdefault(spot.space, []).append(Place(spot.demand, spot.cards))
    _settle_on(ctx, holder, choice)
    holder.chosen_at = None


class HoldReview:
    """One turn of a holder that is still blocked."""

    def __init__(self, ctx: Context, holder: Holder) -> None:
        self._ctx, self._holder, self._workload = ctx, holder, holder.workload
        self._displaced: list[Holder] = []
        self._outranked: list[Holder] = []
        self._is_crowded = holder.is_partial  # Whether others hold what it could use.

    @cached_property
    def _filter(self) -> NodeFilter:
        node_filter = NodeFilter(self._workload, self._ctx.cluster.caches, self._holder.seats)
        node_filter.held = {}
        return node_filter

    def run(self) -> None:
        ctx, holder, workload = self._ctx, self._holder, self._workload
        pool, now = workload.queue.pool, ctx.now
        if not holder.places:
            self._choose_by_the_time_it_has_long_been_first()
        is_woken = holder.seen == UNTRIED
        news = [] if is_woken else pool.openings.since(holder.seen)
        opened = [space for space, _ in news if space.hardware in holder.claimed]
        is_new, is_stalled = holder.chosen_at is None, bool(opened) and now >= holder.review_at
        holder.seen = pool.openings.count
        if not (is_new or is_woken or is_stalled):
            opened = [space for space in opened if may_be_sooner(holder, space, self._outlook)]
            if not (opened or any(space in holder.nodes for space, _ in news)):
                return
        if is_new or is_stalled:
            since = workload.record.blocked_since
            holder.chosen_at = now
            holder.review_at = now + max(SHORTEST_STAY, 0 if since is None else now - since)
        self._displaced = displaced_by(holder, now) if holder.hardware != holder.claimed else []
        self._outranked = outranked_by(holder, now)
        for each in (holder, *self._displaced, *self._outranked) if holder.seats else ():
            occupancy.drop_holds(each.workload)
        choice = self._choose(opened, is_new or is_woken, is_stalled)
        if choice.short and not self._is_crowded:
            # Waiting would not start it, so it holds nothing and lets the next be first.
            holding.give_up(ctx, holder, set(holder.hardware))
            for each in self._displaced:
                holding.fill(each)
            choice.nodes = []
        else:
            take_over(ctx, holder)
        for each in self._outranked:
            if holder.hardware and not each.places.keys().isdisjoint(choice.places):
                holding.release(ctx, each)
            else:
                holding.fill(each)
        _settle_on(ctx, holder, choice)

    def _choose_by_the_time_it_has_long_been_first(self) -> None:
        """From then on it needs places, or those before it by fair share take what opens."""
        ctx, holder, queue = self._ctx, self._holder, self._workload.queue
        since, chosen_at = self._workload.record.blocked_since, holder.chosen_at
        began = next(each for each in (since, chosen_at, ctx.now) if each is not None)
        if (due := began + queue.pool.promote_after) > ctx.now:
            holder.retry_at = min(holder.retry_at, due)
            ctx.dirty.retry(queue, due)
        elif chosen_at is not None and chosen_at < due:
            holder.chosen_at = None

    def _choose(self, opened: list[Space], is_new: bool, is_stalled: bool) -> Choice:
        holder, workload, node_filter = self._holder, self._workload, self._filter
        if workload.must_spread and holder.seats:
            return self._spread(node_filter)
        outlook, is_senior = self._outlook(), workload.has_long_been_first(self._ctx.now)
        shapes = [workload.shape]
        if holder.seats and (parts := spanning.parts(workload)):
            shapes.insert(0, parts)
        known = [*holder.places, *opened]

        def best_among(spaces: Iterable[Space], domains: int) -> Choice:
            usable = list(filter(self._may_hold, dict.fromkeys(spaces)))
            choices = []
            for domain in self._domains(domains):
                node_filter.domain = domain
                there = node_filter.spaces_in(domain) if domain and domains else ()
                among = dict.fromkeys((*usable, *filter(self._may_hold, there)))
                for shape in shapes:
                    if segments_in(shape.minimum, shape.segment):
                        choices.append(self._in_segments(among, opened, domains, outlook))
                    else:
                        chooser = Chooser(shape, node_filter, outlook, holder.places)
                        choices.append(chooser.among(among, shape.minimum))
            return min(choices, key=lambda each: (each.short, each.wait))

        if not (is_new or is_stalled):
            choice = best_among(known, domains=0)
            if not (choice.short and holder.hardware and not self._is_crowded):
                return choice
        elif not (is_stalled or is_senior or holder.places or self._has_idle_cards()):
            # There is nothing to hold yet, and it will look at each space as that opens.
            self._is_crowded = True
            return Choice(short=1)
        elif not is_stalled:
            choice = best_among((*known, *self._emptiest(node_filter)), _DOMAINS_AT_FIRST)
            if not choice.short:
                return choice
        every = (space for index in node_filter.fresh_indexes() for space in _spaces_of(index))
        choice = best_among(every, _DOMAINS_AT_REVIEW)
        if choice.short and len(workload.shape.roles) > 1 and not workload.shape.segment:
            return self._packed(node_filter) or choice
        return choice

    def _has_idle_cards(self) -> bool:
        """Only one replica of whole GPUs is sure that nothing else could be held for it."""
        shape = self._workload.shape
        if len(shape.minimum) > 1 or shape.gpu < WHOLE or self._filter.is_choosy:
            return True
        return any(
            room.idle and index.spaces[members[0]].hardware in self._holder.claimed
            for index in self._filter.fresh_indexes()
            for room, members in index.groups.items()
        )

    def _outlook(self) -> Outlook:
        ctx, holder = self._ctx, self._holder
        kind = SeatPolicy if holder.seats else LoanPolicy
        policy = kind(self._workload, ctx.cluster.settings, ctx.now, (0, 0, 0))
        return Outlook(policy, holder.seats, holder.chosen_at or 0.0)

    def _may_hold(self, space: Space) -> bool:
        holder = self._holder
        if space.hardware not in holder.claimed:
            return False
        other = self._workload.queue.pool.held.get(space, holder)
        if other is holder or other in self._displaced or other in self._outranked:
            return True
        self._is_crowded = True
        return False

    def _emptiest(self, node_filter: NodeFilter) -> Iterator[Space]:
        """Those with the most free, and those where a time limit ends first."""
        shape, seats = self._workload.shape, self._holder.seats
        most, free = len(shape.minimum) + _SPARE_SPACES, attrgetter("gpu" if shape.gpu else "cpu")
        for index in node_filter.fresh_indexes():
            rooms = nlargest(2 * most, index.groups, key=free)
            spaces = (index.spaces[ordinal] for room in rooms for ordinal in index.groups[room])
            usable = (s for s in spaces if self._may_hold(s) and node_filter.passes(s))
            yield from islice(usable, most)
        ending = (r for _, _, other in self._workload.queue.pool.ends for r in other.replicas)
        spaces = (r.spaces[0] for r in islice(ending, 64 * most) if bool(r.cell) == seats)
        yield from islice(filter(self._may_hold, spaces), most)

    def _domains(self, most: int) -> Sequence[Domain | None]:
        """The domain that it holds, and so many of those with the most free."""
        shape, own = self._workload.shape, self._holder.domain
        if not shape.domain:
            return [None]
        roomy = roomiest(self._filter, shape.domain, shape.gpu, None) if most else []
        return list(dict.fromkeys(filter(None, (own, *roomy))))[: most + bool(own)] or [None]

    def _in_segments(
        self, spaces: Iterable[Space], opened: list[Space], more: int, outlook: Outlook
    ) -> Choice:
        """It looks at its own domains, those where room has opened, and some `more`."""
        node_filter, holder, workload = self._filter, self._holder, self._workload
        shape, level, outer = workload.shape, workload.shape.segment_within, node_filter.domain
        domains = [*holder.segment_domains]
        domains += filter(None, (n.domains.get(level) for n in map(node_of, opened) if n))
        if more:
            segments = segments_in(shape.minimum, shape.segment)
            gpu = sum(role.request.gpu for role, _ in segments[0])
            domains += roomiest(node_filter, level, gpu, outer)[: len(segments) + more]
        domains = [d for d in dict.fromkeys(domains) if not outer or outer.covers(d)]
        there = (space for domain in domains for space in node_filter.spaces_in(domain))
        usable = dict.fromkeys((*spaces, *filter(self._may_hold, there)))
        return SegmentChooser(node_filter, outlook, holder.places, usable).among(domains)

    def _spread(self, node_filter: NodeFilter) -> Choice:
        """Cells that meet its spread constraints, or none if even empty cells would not."""
        spots = SpreadSearch(node_filter).run(self._workload.shape.minimum, clearing=True)
        return self._of_spots(spots or []) if spots else Choice(short=1)

    def _packed(self, node_filter: NodeFilter) -> Choice | None:
        """Roles that were placed one by one did not all fit, so pack them into empty spaces."""
        offers = node_filter.offers(full_too=True)
        for offer in offers:
            spaces, offer.room = offer.index.spaces, offer.room.bare()
            offer.members = [m for m in offer.members if _is_transient(spaces[m], node_filter)]
        shape = self._workload.shape
        spots = Search(shape, [offer for offer in offers if offer.members]).run(shape.minimum)
        return self._of_spots(spots) if spots else None

    def _of_spots(self, spots: list[Spot]) -> Choice:
        choice = Choice(is_sure=False)
        for spot in filter(lambda spot: self._may_hold(spot.space), spots):
            choice.places.setdefault(spot.space, []).append(Place(spot.demand, spot.cards))
        return choice


def _settle_on(ctx: Context, holder: Holder, choice: Choice) -> None:
    is_sure = choice.is_sure and not choice.short and holder.chosen_at is not None
    until = max(ctx.now, (holder.chosen_at or 0.0) + choice.wait) if is_sure else None
    holding.move(ctx, holder, choice.places, until if choice.wait else None)
    holding.need(ctx, holder, choice.nodes)
    if not holder.seats:
        closes = not choice.short and is_oversized(holder.workload)
        holding.close(ctx, holder, filter(None, map(node_of, choice.places)) if closes else ())
    holder.wait = inf if choice.short else choice.wait
    holder.domain, holder.segment_domains = choice.domain, choice.segment_domains
    holder.seen = holder.workload.queue.pool.openings.count


def _is_transient(space: Space, node_filter: NodeFilter) -> bool:
    """Whether all the work in it will leave, and no owner's seats will be left on a node."""
    node = node_of(space)
    there = space.seats if isinstance(space, Cell) else (*space.seats, *space.loans)
    leaving = leavers(node_filter.workload, space)
    return not node or not any(r.workload.fleet or r not in leaving for r in there)


def _spaces_of(index: Index) -> Iterator[Space]:
    return (index.spaces[ordinal] for members in index.groups.values() for ordinal in members)
