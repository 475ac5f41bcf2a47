"""Moving the fewest scattered P2 jobs or service replicas that clear a cell for a claimant."""

from collections.abc import Callable
from dataclasses import dataclass

from tidecell.engine.agenda import Agenda
from tidecell.engine.claims import Claim
from tidecell.engine.cluster import Cluster
from tidecell.engine.journal import Journal
from tidecell.engine.placement import Spot
from tidecell.engine.plan import Plan
from tidecell.engine.rights import MoveRights
from tidecell.engine.shapes import P2
from tidecell.engine.staffing import Staffing
from tidecell.engine.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import plural

_MAX_TRIES = 4
_REST = 0.1  # Of `min_run_time`, after a search that found nothing: it looks at every seat.


@dataclass(slots=True)
class _Clearing:
    spots: list[Spot]
    leavers: list[Workload]  # Service replicas, which stay until their replacements are ready.


@dataclass(slots=True)
class _Rest:
    """A pause after a search that found nothing, with what that search knew."""

    until: float
    releases: int
    retry_at: float


class Defragmenter:
    def __init__(
        self,
        cluster: Cluster,
        agenda: Agenda,
        journal: Journal,
        staffing: Staffing,
        settle: Callable[[Claim, bool], bool],
    ) -> None:
        self._cluster = cluster
        self._agenda = agenda
        self._journal = journal
        self._staffing = staffing
        self._settle = settle
        self._clearings: dict[Workload, _Clearing] = {}
        self._rests: dict[Workload, _Rest] = {}

    def spots_being_cleared(self, workload: Workload) -> list[Spot] | None:
        for claimant, clearing in list(self._clearings.items()):
            if not claimant.line or not any(each.is_being_replaced for each in clearing.leavers):
                del self._clearings[claimant]
        return self._clearings[workload].spots if workload in self._clearings else None

    def start(self, workload: Workload) -> bool:
        """Whether it has seats now. If service replicas are in the way, it gets them later."""
        cluster, record = self._cluster, workload.record
        may_move = workload.priority <= P2 and workload.preempts and not cluster.paused
        if not (may_move and _is_scattered(workload)):
            return False
        rights = MoveRights(workload, cluster.settings, self._journal.now)
        has_waited = rights.has_passed(record.waiting_since + cluster.settings.min_run_time)
        found = self._plan_moves_unless_resting(rights) if has_waited else None
        self._agenda.retry(workload.queue, rights.retry_at)
        if not found:
            return False
        claim, movers = found
        leavers = [mover for mover in movers if mover.fleet]
        if workload.queue.pool.spec.mode == "observe":
            claim.plan.roll_back()
            self._observe(workload, movers)
        elif leavers:
            claim.plan.roll_back()
            self._replace(workload, _Clearing(claim.spots, leavers))
        elif self._settle(claim, True):
            for mover in movers:
                if mover.line:
                    again = self._claim(mover, Plan(rights.now))
                    self._settle(again, again.make(evicting=False))
            return True
        return False

    def _claim(self, workload: Workload, plan: Plan) -> Claim:
        return Claim(self._cluster, workload, workload.shape.minimum, plan, seats=True)

    def _plan_moves_unless_resting(self, rights: MoveRights) -> tuple[Claim, list[Workload]] | None:
        claimant, now = rights.claimant, rights.now
        top, rest = claimant.queue.chain[-1], self._rests.get(claimant)
        if rest and now < rest.until:
            # With nothing new to see, it asks for no second look.
            has_news = top.releases != rest.releases
            rights.retry_by(rest.until if has_news else max(rest.until, rest.retry_at))
            return None
        self._rests = {other: each for other, each in self._rests.items() if now < each.until}
        if not (found := self._plan_moves(rights)):
            until = now + _REST * self._cluster.settings.min_run_time
            self._rests[claimant] = _Rest(until, top.releases, rights.retry_at)
        return found

    def _plan_moves(self, rights: MoveRights) -> tuple[Claim, list[Workload]] | None:
        """A claim that seats the claimant, and those it stops. Each has room to start again.

        It is left in the books without their new places, which they then claim as usual.
        """
        for _ in range(_MAX_TRIES):
            plan = Plan(rights.now)
            claim = self._claim(rights.claimant, plan)
            if not claim.make(rights=rights):
                return None
            movers = [v.workload for v in plan.victims if plan.causes[v] == "defragment"]
            movers.sort(key=lambda mover: -mover.shape.gpu)
            mark = plan.mark()
            lost = (m for m in movers if not self._claim(m, plan).make(evicting=False))
            stranded = next(lost, None)
            plan.roll_back(mark if stranded is None else 0)
            if stranded is None:
                return claim, movers
            rights.immovable.add(stranded)
        return None

    def _replace(self, claimant: Workload, clearing: _Clearing) -> None:
        """Start every replacement, away from the cells to be cleared, or none."""

        def place(new: Workload, plan: Plan) -> Claim | None:
            claim = self._claim(new, plan)
            claim.bar(spot.space for spot in clearing.spots)
            return claim if claim.make(evicting=False) else None

        trial = Plan(self._journal.now)
        fits = all(place(self._staffing.replacement_for(old), trial) for old in clearing.leavers)
        trial.roll_back()
        if not fits:
            return
        message = f"a replica is moved to clear room in one piece for {claimant}"
        reason = Reason("defragment", message, {"claimant": claimant.public_id})
        for old in clearing.leavers:
            new = self._staffing.replacement_for(old)
            self._staffing.enrol(new, reason)
            if claim := place(new, Plan(self._journal.now)):
                self._settle(claim, True)
        self._clearings[claimant] = clearing

    def _observe(self, workload: Workload, movers: list[Workload]) -> None:
        names = ", ".join(mover.mention(mover.record.job.name) for mover in movers)
        message = f"defragmentation would start it by moving {plural(len(movers), 'job')}: {names}"
        reason = Reason("would_defragment", message, {"jobs": len(movers)})
        if workload.record.observed != reason:
            workload.record.observed = reason
            self._journal.tell(workload, "observed", reason)


def _is_scattered(workload: Workload) -> bool:
    """Whether there is enough free GPU in its commons, if only it were together."""
    groups = (group for index in workload.queue.indexes for group in index.groups.items())
    return 0 < workload.shape.gpu <= sum(room.gpu * len(members) for room, members in groups)
