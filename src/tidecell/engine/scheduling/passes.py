"""One pass over some queues, for seats or for loans: who gets a turn, and in what order."""

from collections.abc import Iterable, Iterator
from math import inf

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement import inplace
from tidecell.engine.placement.search import node_of
from tidecell.engine.preemption.bounds import Reach
from tidecell.engine.preemption.policy import LoanPolicy, SeatPolicy, fair_from
from tidecell.engine.scheduling.ceilings import Ceilings
from tidecell.engine.scheduling.hold_news import concerns
from tidecell.engine.scheduling.holders import lacks_holder
from tidecell.engine.scheduling.share_reviews import may_compare_shares
from tidecell.engine.scheduling.sieve import News, Sieve, View
from tidecell.engine.scheduling.turns import Turns
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import UNTRIED, Lane, Line, Queue
from tidecell.engine.state.requests import P2, WHOLE, Selector
from tidecell.engine.state.workloads import Workload


class Pass:
    """It looks only at queues that were nudged, or for which room has opened."""

    def __init__(self, ctx: Context, pool: Pool, queues: Iterable[Queue], seats: bool) -> None:
        self._ctx, self._pool, self._seats = ctx, pool, seats
        self._queues = list(queues)
        self.turns = Turns(ctx.now, one_queue=len(self._queues) < 2)
        self._view = View(seats, ctx.now, ctx.cluster.settings, Ceilings(), self.turns.standing)
        self._stamp = pool.openings.count
        self._opened: dict[int, News] = {}  # By the stamp that they are later than.
        self._fair: dict[object, float] = {}
        self._compares: dict[Queue, bool] = {}
        self._lanes_news: dict[tuple[Queue, Selector, bool], News] = {}
        self._sieves: dict[Lane, Sieve] = {}
        self._news: dict[Queue, News] = {}  # Of the queues that it looks at.
        for queue in self._queues:
            if queue.is_doubted:
                queue.forget_failures()
            if seats and queue.borrowers:
                self._add_borrowers(queue)
            if queue.lanes:
                self._add_queue(queue)

    def sieve_of(self, queue: Queue, lane: Lane) -> Sieve:
        if (sieve := self._sieves.get(lane)) is None:
            news, fair_gpu = self._news_for(queue, lane), self._fair_gpu(queue, lane)
            sieve = self._sieves[lane] = Sieve(self._view, lane, news, fair_gpu)
        return sieve

    def finish(self) -> None:
        """Every line has had its turn, and nothing has changed that the pass did not see."""
        seats, pool = self._seats, self._pool
        for queue in self._queues:
            queue.seen[seats], queue.is_nudged[seats] = self._stamp, False
            if seats:
                queue.may_lack_holders = False
                if queue.on_hardware:
                    pool.waiting_on_hardware[queue.top] = None
        for lane in self._sieves:
            if lane.has_untried[seats]:
                lane.has_untried[seats] = UNTRIED in [line.failed[seats] for line in lane.lines]

    def _add_borrowers(self, queue: Queue) -> None:
        spare = None
        for line in queue.borrowers.values():
            if line.cells and spare is None:
                spare = inplace.spare_cells(queue.chain)
            if line.cells <= (spare or 0):
                self.turns.add(line, line.head)

    def _add_queue(self, queue: Queue) -> None:
        seats, turns = self._seats, self.turns
        news = opened = self._opened_since(queue.seen[seats])
        if seats and opened:
            chain = queue.chain
            news = [
                each for each in opened if isinstance(each[0], Cell) and each[0].commons in chain
            ]
        is_due = queue.is_nudged[seats] or (seats and queue.may_lack_holders)
        if not (is_due or news or (seats and opened and queue.on_hardware)):
            return
        self._news[queue] = news
        if is_due:
            self._check_times(queue)
        lends, may_elect = self._view.settings.lending, seats and queue.may_lack_holders
        for lane in queue.lanes.values():
            if (lane.shuns_seats and lends) if seats else not lane.may_borrow:
                continue
            if may_elect or lane.has_untried[seats] or self._may_fit(queue, lane):
                turns.add_lane(lane, self._lines(queue, lane))
        for holder in (queue.holders if seats else self._pool.loan_holders).values():
            workload = holder.workload
            if workload.queue is queue and workload.line and concerns(self._ctx, holder, opened):
                turns.add(workload.line, workload)

    def _check_times(self, queue: Queue) -> None:
        """Act on the times that have come, and set a timer for the first of the others."""
        now, soonest, pool = self._ctx.now, inf, self._pool
        holders = queue.holders if self._seats else pool.loan_holders
        for lane in queue.lanes.values():
            if lane.retry_at <= now:
                lane.forget_failures()
            soonest, head = min(soonest, lane.retry_at), lane.head
            if (since := head.record.blocked_since) is None:
                continue
            if since + pool.promote_after > now:
                soonest = min(soonest, since + pool.promote_after)
            elif head not in holders and self._may_claim(lane):
                self.turns.add(lane.lines[0], head)
        for holder in queue.holders.values():
            soonest = holder.retry_at if now < holder.retry_at < soonest else soonest
        self._ctx.dirty.retry(queue, soonest)

    def _may_claim(self, lane: Lane) -> bool:
        if self._seats:
            return not (lane.shuns_seats and self._view.settings.lending)
        return lane.may_borrow

    def _lines(self, queue: Queue, lane: Lane) -> Iterator[Line]:
        """By the time of its turn, those before it have most often taken what had opened."""
        if not lane.lines:
            return
        may_elect = self._seats and queue.may_lack_holders
        elects = may_elect and lacks_holder(lane, lane.head, self._ctx.now)
        if elects or lane.has_untried[self._seats] or self._may_fit(queue, lane):
            yield from self.sieve_of(queue, lane).lines(lacks_holder if elects else None)

    def _may_fit(self, queue: Queue, lane: Lane) -> bool:
        """Whether its smallest replica could have the GPU that it needs, in a space that opened."""
        seats, pool, compares = self._seats, self._pool, self._compares.get(queue)
        if compares is not False and self._fair_gpu(queue, lane) >= lane.gpu:
            return True
        news = self._news_for(queue, lane) if seats and lane.on_hardware else self._news[queue]
        if not news or (seats and pool.has_small_cells):
            return bool(news)
        head, selector = lane.lines[0].entries[0].workload, lane.selector
        reach, ceilings = Reach.of(head, seats), self._view.ceilings
        for space, _ in news:
            ceiling = ceilings.of(space, reach, pool.held.get(space) if seats else None)
            if ceiling.most < lane.gpu or ceiling.gpu_for(lane.sharer) < lane.gpu:
                continue
            if not (selector and (node := node_of(space))) or node.matches(selector):
                return True
        return False

    def _news_for(self, queue: Queue, lane: Lane) -> News:
        key = queue, lane.selector, self._seats and lane.on_hardware
        if (news := self._lanes_news.get(key)) is None:
            news = self._news[queue]
            if self._seats and lane.on_hardware:
                opened = self._opened_since(queue.seen[True])
                news = news + self._through_hardware(queue, lane, opened)
            if selector := lane.selector:
                news = [each for each in news if not (n := node_of(each[0])) or n.matches(selector)]
            self._lanes_news[key] = news
        return news

    def _opened_since(self, stamp: int) -> News:
        if stamp not in self._opened:
            opened = self._pool.openings.since(stamp)
            if not self._seats:
                opened = [each for each in opened if isinstance(each[0], Node)]
            self._opened[stamp] = opened
        return self._opened[stamp]

    def _through_hardware(self, queue: Queue, lane: Lane, opened: News) -> News:
        """Its cells on the nodes that have changed, and those that could now be bound there."""
        found: News = []
        latest, selector = UNTRIED, lane.selector
        for node, stamp in opened:
            if isinstance(node, Node) and node.matches(selector):
                found += [(cell, stamp) for cell in node.cells if cell.commons in queue.chain]
                if node.taken != node.model.whole.mask:
                    latest = max(latest, stamp)
        for commons in queue.chain if latest != UNTRIED else ():
            held = (each for each in self._pool.held if isinstance(each, Cell) and not each.node)
            cells = (*map(commons.spare, commons.unbound), *held)
            found += [(cell, latest) for cell in cells if cell and cell.commons is commons]
        return found

    def _compares_shares(self, queue: Queue) -> bool:
        """Whether it may look for work to stop for fairness. If not yet, it sets a timer."""
        if (known := self._compares.get(queue)) is None:
            ctx, known = self._ctx, len(self._ctx.cluster.tenants) > 1
            served = queue.served_at + self._view.settings.min_run_time
            if known and served > ctx.now:
                ctx.dirty.retry(queue, served)
            known = known and served <= ctx.now and may_compare_shares(ctx, queue)
            self._compares[queue] = known
        return known

    def _fair_gpu(self, queue: Queue, lane: Lane) -> float:
        """The most that a line could claim by stops for fairness. It also sets their timers."""
        ctx, settings, head = self._ctx, self._view.settings, lane.head
        if not self._compares_shares(queue) or (head.priority < P2 and self._seats):
            return -1
        key = head.group, head.fleet
        if key not in self._fair:
            self._fair[key] = self._gpu_of_rivals(head)
        if (most := self._fair[key]) >= 0:
            times = (fair_from(line.head, settings) for line in lane.lines if line.gpu <= most)
            ctx.dirty.retry(queue, min((at for at in times if at > ctx.now), default=inf))
        return most

    def _gpu_of_rivals(self, claimant: Workload) -> float:
        ctx, queue, seats = self._ctx, claimant.queue, self._seats
        kind = SeatPolicy if seats else LoanPolicy
        policy = kind(claimant, self._view.settings, ctx.now, (0, 0, 0))
        occupants = [commons.seats for commons in queue.chain] if seats else [self._pool.loans]
        most = -1.0
        for mine, theirs in policy.rivals(occupants):
            share = theirs.share() / theirs.weight * mine.weight
            most = max(most, share * mine.scale[0] - mine.gpu + 1)
        ctx.dirty.retry(queue, policy.retry_at)
        ctx.dirty.await_shares(queue, anywhere=not seats)
        # Shares count physical cards, and a request may be for slices of them.
        smallest = min(model.card_size for model in self._pool.stocks)
        return most * WHOLE / smallest if most > 0 else most
