"""One scheduling cycle. It always runs the first of these phases that has work, until none has.

Upkeep comes first, so that nothing is placed from an outdated picture:

1. *Reconcile a service.* That adds members to the queues, and frees the hardware of others.
2. *Settle a harvest.* A node stops lending the idle CPU and memory of services that have left.
3. *Charge damage.* That decides which cells are usable, and may bind or unbind some.
4. *Fill holds* with what has come free, or whoever has the first turn would take it.
5. *Queue borrowers* on the nodes where cells changed, since they may now have seats where they run.

Then placing, from the strongest claim to the weakest:

6. *Give seats,* to a lone arrival or to one family of tenants at a time. They can call loans back.
7. *Give loans,* from what no guarantee is using.
8. *Grow* elastic workloads, into what all minimums have left (rule 7).

A phase can make work for an earlier one, as when a victim goes back in line. Placing is suspended
while the platform has yet to tell some workload's node constraints, so that none overtakes it.
"""

from collections.abc import Callable, Iterable

from tidecell.engine.lifecycle import holding, services
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import make_good
from tidecell.engine.placement import inplace
from tidecell.engine.scheduling import arrivals, refilling
from tidecell.engine.scheduling.claims import Claims
from tidecell.engine.scheduling.growth import grow
from tidecell.engine.scheduling.passes import Pass
from tidecell.engine.scheduling.settlement import seat_in_place
from tidecell.engine.state import harvest
from tidecell.engine.state.dirty import take_all
from tidecell.engine.state.nodes import Pool
from tidecell.engine.state.queues import Queue


class Scheduler:
    """Runs the phases of a cycle."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._claims = Claims(ctx)
        self._growing: dict[Queue, None] = {}  # Queues with elastic workloads that want more.

    def run(self) -> None:
        ctx = self._ctx
        dirty, constraints = ctx.dirty, ctx.cluster.constraints
        while True:
            if dirty.fleets:
                self._reconcile_service()
            elif dirty.harvests:
                self._settle_harvest()
            elif dirty.stocks:
                self._charge_damage()
            elif dirty.draining:
                self._fill_holds()
            elif dirty.rebound:
                self._queue_borrowers()
            elif dirty.arrival:
                arrivals.seat_or_enqueue(ctx, dirty.arrival)
            elif constraints.in_force and constraints.are_stale:
                # Some may have yet to grow, so the next cycle must look at them again.
                for queue in take_all(self._growing):
                    dirty.nudge(queue)
                break
            elif dirty.vacancies:
                refilling.refill_next(ctx)
            elif dirty.families:
                self._give_seats()
            elif dirty.pools:
                self._give_loans()
            elif self._growing:
                self._grow()
            else:
                break
        self._claims.shortlists.clear()

    def _reconcile_service(self) -> None:
        services.reconcile(self._ctx, next(iter(self._ctx.dirty.fleets)))

    def _settle_harvest(self) -> None:
        if harvest.settle(self._ctx.dirty.harvests.popitem()[0]):
            self._ctx.outbox.store_conditions()

    def _charge_damage(self) -> None:
        make_good(self._ctx, self._ctx.dirty.stocks.popitem()[0])

    def _fill_holds(self) -> None:
        for cell in take_all(self._ctx.dirty.draining):
            holding.refill(cell)

    def _queue_borrowers(self) -> None:
        """Where cells were bound or freed, put the borrowers back in line for seats in place."""
        for node in take_all(self._ctx.dirty.rebound):
            for replica in node.loans:
                workload = replica.workload
                tried_next = workload.line and not workload.line.cells
                if workload.queue.chain and not (tried_next or workload.shuns_seats):
                    workload.queue.add_borrower(workload)
                    self._ctx.dirty.nudge_family(workload.queue.top)

    def _grow(self) -> None:
        grow(self._ctx, take_all(self._growing))

    def _give_seats(self) -> None:
        dirty = self._ctx.dirty
        top = dirty.next_family()
        if top.queues and self._pass(top.pool, top.queues, True, lambda: top in dirty.families):
            self._end_pass(top.queues)

    def _give_loans(self) -> None:
        ctx, dirty = self._ctx, self._ctx.dirty
        pool, _ = dirty.pools.popitem()

        def is_overtaken() -> bool:
            urgent = dirty.families or dirty.rebound or dirty.fleets or dirty.harvests
            return bool(urgent or pool in dirty.pools or ctx.cluster.constraints.are_stale)

        if not (ctx.cluster.settings.lending and pool.queues):
            return
        if self._pass(pool, pool.queues, False, is_overtaken):
            self._end_pass(pool.queues)
        else:
            dirty.nudge_borrowers(pool)

    def _pass(
        self, pool: Pool, queues: Iterable[Queue], seats: bool, is_overtaken: Callable[[], bool]
    ) -> bool:
        """Returns False if a turn made work that must come first, as a victim in line does."""
        ctx, each = self._ctx, Pass(self._ctx, pool, queues, seats)
        turns, blocked = each.turns, set()
        while turn := turns.take():
            line, workload = turn
            if not line.lane:
                spare = line.cells <= inplace.spare_cells(workload.queue.chain)
                if spare and seat_in_place(ctx, workload):
                    turns.another(line, workload)
                continue
            if workload in blocked:
                continue
            if self._claims.take_turn(each.sieve_of(line.queue, line.lane), line, workload, seats):
                turns.another(line, workload)
            else:
                blocked.add(workload)
            if is_overtaken():
                return False
        if is_overtaken():
            return False
        each.finish()
        return True

    def _end_pass(self, queues: Iterable[Queue]) -> None:
        """Note the queues that may grow, and stop looking at those that want nothing."""
        for queue in list(queues):
            if queue.growing:
                self._growing[queue] = None
            else:
                queue.retire_if_idle()
