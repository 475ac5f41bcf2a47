"""When a service's replica may be given requests: once it is warm, and while it answers."""

from tidecell.engine.lifecycle import services, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_seconds

_LONGEST_SILENCE = 20.0


def probed(ctx: Context, attempt: str, answers: bool) -> None:
    replica = ctx.cluster.attempts.get(attempt)
    if not (replica and replica.phase is Phase.RUNNING and replica.workload.fleet):
        return
    workload = replica.workload
    _, member, service = services.membership(workload)
    if member.answers != answers:
        member.answers, member.silent_since = answers, None if answers else ctx.now
        ctx.outbox.store(workload)
        # Until it is warm, the timer that was set at its launch does the rest.
        if ctx.now >= (workload.record.running_since or 0.0) + service.warmup:
            check(ctx, workload)


def check(ctx: Context, workload: Workload) -> None:
    """Bring its readiness up to date, and arrange the next check if there must be one."""
    if (began := workload.record.running_since) is None:
        return
    fleet, member, service = services.membership(workload)
    warm_at = began + service.warmup
    ready = member.answers and ctx.now >= warm_at
    if ready != member.ready:
        if not member.was_ready:
            fleet.record.start_time = ctx.now - began
        member.ready, member.was_ready = ready, True
        fleet.recount(workload)
        ctx.outbox.store(workload)
        ctx.dirty.reconcile(fleet)
    if ctx.now < warm_at:
        ctx.dirty.set(warm_at, Timer.READINESS, workload)
    elif not ready and not fleet.service.adopt:
        _await_answer(ctx, workload, warm_at)


def _await_answer(ctx: Context, workload: Workload, warm_at: float) -> None:
    """End a member that never answers, or has fallen silent, so that it is replaced."""
    _, member, service = services.membership(workload)
    since, patience = warm_at, service.start_timeout
    if member.was_ready and member.silent_since is not None:
        since, patience = member.silent_since, _LONGEST_SILENCE
    if ctx.now < since + patience:
        ctx.dirty.set(since + patience, Timer.READINESS, workload)
        return
    target = service.probe if service.probe.startswith("/") else "on $PORT"
    message = f"it did not answer {target} for {format_seconds(patience)}"
    reason = Reason("unanswered", message, {"seconds": patience})
    stopping.end(ctx, workload, Outcome.FAILED, reason)
