"""Telling a node on which jobs keep failing from jobs that would fail anywhere.

A failure is only a *suspicion*, which the next success on that hardware clears. It is *confirmed*
when the same job, or another of its array, succeeds elsewhere. A node is cordoned once that has
happened for `max_job_failures` different jobs. Jobs that are never retried give no such evidence.
So it is also cordoned once twice as many submitters have failed there and then succeeded elsewhere.
"""

from dataclasses import replace

from tidecell.engine.lifecycle import breaker, checks, damage, history
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import about
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.health import Suspicion
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import plural

_WORK, _SUBMITTER = "work ", "submitter "
_MOST_SUSPICIONS = 64  # Of one node, that have yet to be confirmed.
_NODES_AVOIDED = 4
_FEW_NODES = 2  # What fails on more is itself to blame, even if it sometimes succeeds.
_WEIGHT = 0.5  # Of a confirmed failure in a node's risk, against a repair.


def note_failure(ctx: Context, replica: Replica, what: str) -> None:
    """Call it before the job is queued again, since its retry prefers other nodes."""
    workload, node, known = replica.workload, replica.node, history.of(ctx, replica.node)
    avoid(workload, node)
    new = (s for s in _subjects(workload) if node not in ctx.suspects.get(s, ()))
    kept = [*known.suspicions, *(Suspicion(subject, replica.gpus()) for subject in new)]
    for oldest in [each for each in kept if not each.is_confirmed][:-_MOST_SUSPICIONS]:
        kept.remove(oldest)
    reason = about(node, "failed", f"{workload} {what}", job=workload.public_id)
    lines = history.with_line(ctx, known.failed_jobs, reason)
    history.amend(ctx, node, failures=known.failures + 1, failed_jobs=lines, suspicions=tuple(kept))
    checks.ask(ctx, node)


def avoid(workload: Workload, node: Node) -> None:
    earlier = (name for name in workload.record.failed_on if name != node.name)
    workload.record.failed_on = (*earlier, node.name)[-_NODES_AVOIDED:]


def note_success(ctx: Context, replica: Replica, at: float) -> None:
    """A replica has exited with 0, which speaks for its hardware."""
    if not (known := ctx.histories.get(replica.node.name)):
        return
    node, used = replica.node, set(replica.gpus())
    if cleared := [s for s in known.suspicions if not s.gpus or not used.isdisjoint(s.gpus)]:
        history.amend(ctx, node, suspicions=tuple(s for s in known.suspicions if s not in cleared))
    if known.to_prove and (used or not node.model.gpus):
        history.note_proof(ctx, node, at - (replica.launched_at or 0.0))


def note_job_succeeded(ctx: Context, last: Replica) -> None:
    """It says nothing against that very node, or one whose GPUs may just not suit the job."""
    for subject in _subjects(last.workload):
        if len(nodes := ctx.suspects.get(subject, set())) <= _FEW_NODES:
            for node in sorted(nodes - {last.node}, key=lambda node: node.name):
                if _gpus_of(node) == _gpus_of(last.node):
                    _confirm(ctx, node, subject)


def _gpus_of(node: Node) -> tuple[str, int]:
    return node.model.gpu_model, node.model.card_memory


def _confirm(ctx: Context, node: Node, subject: str) -> None:
    known = history.of(ctx, node).suspicions
    if any(each.subject == subject and each.is_confirmed for each in known):
        return
    now = tuple(replace(s, is_confirmed=True) if s.subject == subject else s for s in known)
    history.amend(ctx, node, suspicions=now)
    if subject.startswith(_WORK):
        history.amend(ctx, node, risk_at=history.raised(node.risk, ctx.now, _WEIGHT))
    kind, most = subject.partition(" ")[0], ctx.cluster.settings.max_job_failures
    confirmed = (s.subject for s in now if s.is_confirmed and s.subject.startswith(kind))
    count = sum(len(ctx.suspects[each]) <= _FEW_NODES for each in confirmed)
    limit = most if subject.startswith(_WORK) else 2 * most
    if not most or count < limit or node.condition.cordoned:
        return
    who = plural(count, "job") if subject.startswith(_WORK) else f"the jobs of {count} submitters"
    fault = f"{who} failed on {node.name}, and then succeeded elsewhere"
    if not (refusal := breaker.refusal(ctx, node, Reason("job_failures", fault))):
        node.condition.cordoned = node.condition.is_blamed = True
        reason = about(node, "job_failures", f"{fault}, so it is cordoned", failures=count)
        damage.node_changed(ctx, node, reason, alert=True)
    elif count == limit:
        ctx.outbox.notice(refusal, alert=True)


def _subjects(workload: Workload) -> tuple[str, str]:
    record, job = workload.record, workload.record.job
    work = f"{job.tenant}/{record.array}" if record.array else record.id
    return f"{_WORK}{work}", f"{_SUBMITTER}{job.owner or job.tenant}"
