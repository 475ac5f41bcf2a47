"""`tidecell why`: where a job or service stands, worked out on request (rule 13)."""

from collections.abc import Callable

from tidecell.engine.engine import Engine
from tidecell.engine.explain.blockers import blockers_among, blockers_of, names_of
from tidecell.engine.explain.diagnosis import Diagnosis
from tidecell.engine.lifecycle.launching import in_the_way
from tidecell.engine.lifecycle.user_holds import reason_for
from tidecell.engine.placement.admission import never_fits
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Explanation, Facts, Reason
from tidecell.messages.states import Outcome, Phase, State
from tidecell.specs.quantities import format_seconds, plural


def explain(engine: Engine, workload: Workload, has_time: Callable[[], bool]) -> Explanation:
    record = workload.record
    explanation = _not_queued(engine, workload) or Diagnosis(engine, workload).explain(has_time)
    if explanation.reason.code == "on_hold":
        return explanation
    if record.state is State.STOPPING and not (record.outcome or workload.is_stuck):
        message = f"{_stopping(workload)}. After that, {explanation.reason}"
        explanation.reason = Reason("stopping", message, {"replicas": len(workload.leaving)})
    elif not record.outcome:
        explanation.last_stop = record.reason
    return explanation


def explain_service(engine: Engine, fleet: Fleet) -> Explanation:
    record, total = fleet.record, fleet.census()[0]
    facts: Facts = {"wanted": record.wanted, "ready": total.ready}
    message = f"it has {total.ready:,} of {plural(record.wanted, 'replica')} ready"
    message += f", with {total.loans:,} on loan" if total.loans else ""
    if closing := sum(member.is_closing for member in fleet.members.values()):
        message += f", of which {closing:,} will stop once their sessions have ended"
    if fleet.service.adopt and not fleet.service.deployment and total.placed > total.ready:
        message += f", as there is no process at its {' '.join(fleet.service.adopt.target())}"
    explanation = Explanation(Reason("stopping" if record.deleted else "serving", message, facts))
    if waiter := next((member for member in fleet.members if not member.replicas), None):
        explanation = explain(engine, waiter, lambda: False)
        reason = explanation.reason
        reason.reword(f"{message}. The next has no place: {reason}")
        reason.facts |= facts
        lacks_a_surge = record.rollout and total.placed >= record.wanted
        if lacks_a_surge and not fleet.service.rollout.unavailable:
            hint = "with rollout: {unavailable: 1} an old replica would make room"
            change: Facts = {"field": "rollout.unavailable", "value": "1"}
            explanation.remedy = Reason("change", hint, change)
    explanation.last_stop = record.last_fault
    return explanation


def _not_queued(engine: Engine, workload: Workload) -> Explanation | None:
    record, cluster = workload.record, engine.cluster
    if workload.is_stuck:
        node = next(r.node.name for r in workload.leaving if r.phase is Phase.QUARANTINED)
        message = f"a replica on {node} never confirmed its exit; an admin can uncordon {node}"
        message += " once it is gone"
        return Explanation(Reason("quarantined", message, {"node": node}))
    if record.outcome:
        message = _stopping(workload)
        return Explanation(Reason("stopping", message, {"replicas": len(workload.leaving)}))
    if record.held:
        return Explanation(reason_for(record.held))
    if record.delayed_until:
        left = max(0, round(record.delayed_until - engine.now))
        message = f"its delay is over in {format_seconds(left)}"
        return Explanation(Reason("delayed", message, {"until": record.delayed_until}))
    if record.after:
        others = [cluster.workloads[other] for other in record.after]
        reason = Reason("dependency", f"it runs after {names_of(others)}", {"jobs": len(others)})
        return Explanation(reason, blockers_of(others))
    if (limit := record.job.array_limit) and not record.has_turn:
        taken = cluster.arrays[record.job.tenant, record.array].taken
        message = f"its array runs at most {plural(limit, 'job')} at once"
        reason = Reason("array_limit", message, {"limit": limit})
        return Explanation(reason, blockers_of(sorted(taken, key=lambda each: each.id)))
    if record.running_since is not None:
        return Explanation(_running(workload))
    if workload.replicas and not workload.fleet and record.not_before > engine.outbox.now:
        message = f"its last {record.losses} starts were lost, so the next is put off"
        reason = Reason("backing_off", message, {"losses": record.losses})
        return Explanation(reason, estimated_start=record.not_before)
    if workload.replicas:
        leaving = in_the_way(engine, workload, list(workload.replicas))
        message = f"it has its place, and waits for {plural(len(leaving), 'replica')} to exit"
        start = max((replica.kill_at or 0.0 for replica in leaving), default=engine.outbox.now)
        reason = Reason("victims_exiting", message, {"replicas": len(leaving)})
        return Explanation(reason, blockers_among(leaving), estimated_start=start)
    if never := never_fits(cluster, workload):
        never.reword(f"it can no longer run: {never}")
        return Explanation(never)
    if spent := cluster.holding_back(workload):
        message = f"{spent} has spent its budget for this month, which holds back new jobs"
        return Explanation(Reason("over_budget", message, {"tenant": spent.name}))
    return None


def _stopping(workload: Workload) -> str:
    record = workload.record
    if record.outcome is Outcome.SUCCEEDED:
        left = plural(len(workload.leaving), "replica")
        return f"it is stopping: it has succeeded, with {left} yet to exit"
    return f"it is stopping: {record.reason}" if record.reason else "it is stopping"


def _running(workload: Workload) -> Reason:
    size, loans, most = len(workload.replicas), workload.loans, workload.shape.most
    message = f"it is running with {size} of {most} replicas" if size < most else "it is running"
    if loans:
        message += " on loan" if loans == size else f", {loans} on loan"
        message += ", and may be called back"
        if workload.loan_grace is not None:
            message += f" with a grace of only {format_seconds(workload.loan_grace)}"
    if (setbacks := workload.record.setbacks) and setbacks.given_up:
        message += f"; it goes on without {plural(len(setbacks.given_up), 'replica')} that failed"
    if count := sum(replica.is_replacement for replica in workload.replicas):
        message += f"; it is replacing {plural(count, 'replica')}"
    return Reason("running", message, {"replicas": size, "loans": loans})
