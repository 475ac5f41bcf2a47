"""One pass over some queues, for seats or for loans: who gets a turn, and in what order."""

from collections.abc import Iterable
from math import inf

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement import inplace
from tidecell.engine.preemption.policy import LoanPolicy, SeatPolicy, fair_from
from tidecell.engine.scheduling.ceilings import Ceilings
from tidecell.engine.scheduling.holders import lacks_holder
from tidecell.engine.scheduling.sieve import News, Sieve, View
from tidecell.engine.scheduling.turns import Turns
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import UNTRIED, Holder, Lane, Queue
from tidecell.engine.state.requests import P2, WHOLE
from tidecell.engine.state.workloads import Workload


class Pass:
    """It looks only at queues that were nudged, or for which room has opened."""

    def __init__(self, ctx: Context, pool: Pool, queues: Iterable[Queue], seats: bool) -> None:
        self._ctx, self._pool, self._seats = ctx, pool, seats
        self._queues = list(queues)
        self._view = View(seats, ctx.now, ctx.cluster.settings, Ceilings())
        self._stamp = pool.openings.count
        self._opened: dict[int, News] = {}  # By the stamp that they are later than.
        self._fair: dict[object, float] = {}
        self.sieves: dict[Lane, Sieve] = {}
        self.turns = Turns(ctx.now, one_queue=len(self._queues) < 2)
        for queue in self._queues:
            if queue.is_doubted:
                queue.forget_failures()
            if seats and queue.borrowers:
                self._add_borrowers(queue)
            if queue.lanes:
                self._add_queue(queue)

    def finish(self) -> None:
        """Every line has had its turn, and nothing has changed that the pass did not see."""
        seats, pool = self._seats, self._pool
        for queue in self._queues:
            queue.seen[seats], queue.is_nudged[seats] = self._stamp, False
            queue.may_lack_holders &= not seats
            for lane in queue.lanes.values():
                if lane.has_untried[seats] and lane in self.sieves:
                    lane.has_untried[seats] = UNTRIED in [line.failed[seats] for line in lane.lines]
                if seats and lane.on_hardware:
                    pool.waiting_on_hardware[queue.top] = None

    def _add_borrowers(self, queue: Queue) -> None:
        spare = inplace.spare_cells(queue.chain)
        for line in queue.borrowers.values():
            if line.cells <= spare:
                self.turns.add(line, line.head)

    def _add_queue(self, queue: Queue) -> None:
        seats, now, dirty = self._seats, self._ctx.now, self._ctx.dirty
        news = opened = self._opened_since(queue.seen[seats])
        if opened:
            news = [each for each in opened if self._is_open_to(queue, each[0])]
        is_nudged, elects = queue.is_nudged[seats], seats and queue.may_lack_holders
        lending = self._view.settings.lending
        for lane in queue.lanes.values():
            own = news
            if seats and lane.on_hardware and opened:
                own = news + self._through_hardware(queue, lane, opened)
            if not (own or is_nudged or elects or lane.has_untried[seats]):
                continue
            head = lane.head
            if (head.shuns_seats and lending) if seats else not head.may_borrow:
                continue
            if is_nudged:
                if lane.retry_at <= now:
                    lane.forget_failures()
                dirty.retry(queue, min(lane.retry_at, self._senior_at(head)))
            sieve = self.sieves[lane] = Sieve(self._view, lane, own, self._fair_gpu(queue, lane))
            self.turns.add_lane(sieve.lines(lacks_holder if elects else None))
            holders = queue.holders if seats else self._pool.loan_holders
            if head.has_long_been_first(now) and head not in holders:
                self.turns.add(lane.lines[0], head)
        for holder in (queue.holders if seats else self._pool.loan_holders).values():
            if holder.workload.queue is queue:
                self._add_holder(holder, bool(news))

    def _add_holder(self, holder: Holder, has_news: bool) -> None:
        workload = holder.workload
        line, now = workload.line, self._ctx.now
        if not (line and (sieve := line.lane and self.sieves.get(line.lane))):
            return
        if has_news or sieve.has_news or holder.seen == UNTRIED or holder.retry_at <= now:
            self.turns.add(line, workload)
        else:
            self._ctx.dirty.retry(workload.queue, holder.retry_at)

    def _opened_since(self, stamp: int) -> News:
        if stamp not in self._opened:
            self._opened[stamp] = self._pool.openings.since(stamp)
        return self._opened[stamp]

    def _is_open_to(self, queue: Queue, space: Cell | Node) -> bool:
        if isinstance(space, Node):
            return not self._seats
        return self._seats and space.commons in queue.chain

    def _through_hardware(self, queue: Queue, lane: Lane, opened: News) -> News:
        """Its cells on the nodes that have changed, and those that could now be bound there."""
        found: News = []
        latest, selector = UNTRIED, lane.head.shape.selector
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

    def _senior_at(self, head: Workload) -> float:
        since = head.record.blocked_since
        at = inf if since is None else since + self._pool.promote_after
        return at if at > self._ctx.now else inf

    def _fair_gpu(self, queue: Queue, lane: Lane) -> float:
        """The most that a line could claim by stops for fairness. It also sets their timers."""
        ctx, head, settings = self._ctx, lane.head, self._view.settings
        if len(ctx.cluster.tenants) < 2 or (self._seats and head.priority < P2):
            return -1
        if (served := queue.served_at + settings.min_run_time) > ctx.now:
            ctx.dirty.retry(queue, served)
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
