"""Records and events as users see them."""

import time
from base64 import b64encode
from typing import Any

from tidecell.messages.access import User, UserRole
from tidecell.messages.events import Decision, Notice
from tidecell.messages.mentions import OTHERS_WORK, mention, with_names
from tidecell.messages.reasons import Explanation, Reason
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Outcome
from tidecell.node.logs import Excerpt
from tidecell.server.api import models
from tidecell.specs import (
    Dataset,
    Declaration,
    HealthCheck,
    Job,
    Runnable,
    Settings,
    Tenant,
    Window,
)
from tidecell.specs.identity import IdentityProvider
from tidecell.specs.jobs import Role
from tidecell.specs.notices.channels import Channel
from tidecell.specs.profiles import Profile
from tidecell.specs.quantities import plural
from tidecell.specs.tenants import is_within

_HIDDEN = "(hidden)"
# What happened, and what a dry run says would.
_VERBS = {
    "submitted": ("was submitted", "would be submitted"),
    "started": ("started", "would start"),
    "grew": ("grew", "would grow"),
    "shrank": ("shrank", "would shrink"),
    "stopped": ("was stopped", "would be stopped"),
    "seated": ("took a seat in place", "would take a seat in place"),
    "unseated": ("went on loan", "would go on loan"),
    "promoted": ("moved up the queue", "would move up the queue"),
    "fetching": ("waits for data", "would wait for data"),
    "observed": ("was only observed", "would only be observed"),
    "scaled": ("scales", "would scale"),
    "ready": ("is ready", "would be ready"),
    "short": ("is short of seats", "would be short of seats"),
    "replica_lost": ("lost a replica", "would lose a replica"),
    "moving": ("moves a replica", "would move a replica"),
    "rollout": ("changes revision", "would change revision"),
    "disturbed": ("is disturbed", "would be disturbed"),
    "recovered": ("has recovered", "would recover"),
    "throttled": ("was throttled", "would be throttled"),
    "restored": ("got CPU back", "would get CPU back"),
    "killed": ("was killed at the end of its grace", "would be killed at the end of its grace"),
    "spared": ("goes on", "would go on"),
    "replaced": ("started a replacement", "would start a replacement"),
    "updated": ("was updated", "would be updated"),
    "put_on_hold": ("was put on hold", "would be put on hold"),
    "released": ("was released", "would be released"),
    "rerun": ("was queued again", "would be queued again"),
    "held": ("holds its size", "would hold its size"),
}
_SETBACKS = {Outcome.FAILED: "failed, and waits again", Outcome.LOST: "was lost, and waits again"}
_ENDINGS = {
    Outcome.SUCCEEDED: "succeeded",
    Outcome.FAILED: "failed",
    Outcome.PREEMPTED: "was killed",
    Outcome.LOST: "was lost",
    Outcome.TIMED_OUT: "timed out",
    Outcome.CANCELLED: "was cancelled",
    Outcome.EXPIRED: "expired",
}


def job_view(record: WorkloadRecord) -> models.JobView:
    job, roles = record.job, record.job.all_roles()
    running = time.time() - record.running_since if record.running_since else 0.0
    return models.JobView(
        id=record.id,
        name=job.name,
        tenant=job.tenant,
        owner=job.owner,
        state=record.state,
        priority=job.priority,
        pool=record.pool,
        array=record.array,
        array_index=record.array_index,
        after=list(record.after),
        held=record.held is not None and record.outcome is None,
        gpu=round(sum(roles[replica.role].resources.gpu for replica in record.replicas), 3),
        replicas=[
            models.ReplicaView(
                role=replica.role,
                replica=replica.index,
                node=replica.node,
                gpus=list(replica.gpus),
                phase=replica.phase,
                on_loan=replica.seat is None and replica.outcome is None,
                address=replica.address,
            )
            for replica in record.replicas
        ],
        outcome=record.outcome,
        exit_code=record.exit_code,
        reason=record.reason,
        submitted_at=record.submitted_at,
        started_at=record.started_at,
        finished_at=record.finished_at,
        run_time=record.run_time + max(0.0, running),
        starts=record.starts,
        evictions=record.evictions,
        failures=record.failures,
    )


def job_detail(record: WorkloadRecord, checkpoint_dir: str, settings: Settings) -> models.JobDetail:
    return models.JobDetail(
        **dict(job_view(record)),
        spec=record.job.model_copy(update=hidden(record.job)),
        checkpoint_dir=checkpoint_dir,
        loan_grace=record.lent_job.loan_grace(settings.max_loan_grace),
        resumable=record.is_resumable(settings.assume_resumable),
        goodput=record.goodput(time.time(), settings.assume_resumable),
        resumable_because=_resumable_because(record, settings),
    )


def _resumable_because(record: WorkloadRecord, settings: Settings) -> str:
    if record.guest:
        return "its pods end if they are stopped"
    if record.job.resumable is not None:
        return "it says so"
    if record.checkpointed_at is not None:
        return "it has written a checkpoint"
    if record.is_resumable(settings.assume_resumable):
        return "the setting assume_resumable is on"
    return "it does not say that it is, and no checkpoint has been seen"


def why_view(record: WorkloadRecord, explanation: Explanation | None) -> models.Why:
    """A finished job has no explanation from the core, so its stored reason serves."""
    if explanation is None:
        ending = Reason(str(record.outcome), f"it {_ENDINGS[record.outcome or Outcome.SUCCEEDED]}")
        explanation = Explanation(record.reason or ending)
    return models.Why(
        id=record.id,
        name=record.job.name,
        tenant=record.job.tenant,
        state=record.state,
        reason=explanation.reason,
        blockers=explanation.blockers,
        remedy=explanation.remedy,
        estimated_start=explanation.estimated_start,
        last_stop=explanation.last_stop,
    )


def decision_view(number: int | None, event: Decision | Notice) -> models.DecisionView:
    """An event with no number was never stored, so it is told as what would happen."""
    decision = event if isinstance(event, Decision) else None
    return models.DecisionView(
        id=number,
        time=event.time,
        kind=event.kind if isinstance(event, Decision) else "alert" if event.alert else "notice",
        workload=decision.workload if decision else None,
        tenant=decision.tenant if decision else None,
        message=_wording(event, would=number is None),
        reason=event.reason,
        outcome=decision.outcome if decision else None,
        loans=decision.loans if decision else 0,
    )


def sentence(event: Decision | Notice) -> str:
    """With every name, for the server's own log."""
    return with_names(_wording(event, would=False))


def _wording(event: Decision | Notice, would: bool) -> str:
    if isinstance(event, Notice):
        return f"{'alert: ' if event.alert else ''}{event.reason}"
    if event.kind != "finished":
        what = _VERBS[event.kind][would]
    else:
        what = "would end" if would else _ENDINGS[event.outcome or Outcome.SUCCEEDED]
    if event.online and event.kind == "finished":
        what = "has stopped"
    elif event.kind == "stopped" and event.outcome in _SETBACKS and not would:
        what = _SETBACKS[event.outcome]
    elif event.kind == "ready":
        what += f" with {plural(event.replicas, 'replica')}"
    elif event.kind in ("grew", "shrank", "scaled"):
        what += f" to {plural(event.replicas, 'replica')}"
    elif event.kind == "started" and event.replicas > 1:
        what += f" with {plural(event.replicas, 'replica')}"
    if event.kind in ("started", "grew") and event.loans:
        what += " on loan" if event.loans == event.replicas else f", {event.loans} on loan"
    said = event.reason is None or event.reason.message == f"it {what}"
    because = f": {event.reason}" if event.reason and not said else ""
    name = f"{event.tenant}/{event.name} ({event.workload})"
    otherwise = f"{OTHERS_WORK} ({event.priority})" if event.priority else OTHERS_WORK
    return f"{mention(name, event.tenant, otherwise)} {what}{because}"


def log_page(excerpt: Excerpt, finished: bool) -> models.LogPage:
    items = [
        models.OutputView(
            role=o.role,
            replica=o.replica,
            stream=o.stream,
            data=b64encode(o.data).decode(),
            gap=o.gap,
        )
        for o in excerpt.outputs
    ]
    return models.LogPage(
        items=items,
        start=excerpt.start,
        next=excerpt.end,
        more=excerpt.more,
        complete=finished and not excerpt.more,
    )


def hidden(spec: Runnable | Role) -> dict[str, object]:
    """An update for a document that hides the values of its variables."""
    env = {k: _HIDDEN if isinstance(v, str) else v for k, v in spec.env.items()}
    update: dict[str, object] = {"env": env, "pod": _hidden_within(spec.pod)}
    if not isinstance(spec, Role):
        update["runtime_env"] = _hidden_within(spec.runtime_env)
    if isinstance(spec, Job):
        update["roles"] = {name: r.model_copy(update=hidden(r)) for name, r in spec.roles.items()}
    return update


def _hidden_within(value: Any, key: str = "") -> Any:
    """Variables are a mapping in a profile's `env` and Ray's `env_vars`, and a list in a pod."""
    if isinstance(value, list):
        if key == "env":
            return [
                v | {"value": _HIDDEN} if isinstance(v, dict) and "value" in v else v for v in value
            ]
        return [_hidden_within(each) for each in value]
    if not isinstance(value, dict):
        return value
    if key in ("env", "env_vars"):
        return dict.fromkeys(value, _HIDDEN)
    return {name: _hidden_within(each, name) for name, each in value.items()}


def document_for(user: User, document: Declaration) -> Declaration | None:
    """Without other tenants, and without what may hold a secret."""
    if isinstance(document, Channel):
        return _channel_for(user, document)
    if user.role is UserRole.ADMIN:
        return document
    if isinstance(document, Tenant):
        return document.model_copy(update={"report": None}) if user.covers(document.name) else None
    if isinstance(document, IdentityProvider | HealthCheck):
        return None
    if isinstance(document, Dataset) and document.fetch:
        return document.model_copy(update={"fetch": _HIDDEN})
    if isinstance(document, Profile):
        return document.model_copy(update={"defaults": _hidden_within(document.defaults)})
    if isinstance(document, Window):
        own = {name: limit for name, limit in document.limits.items() if user.covers(name)}
        return document.model_copy(update={"limits": own}) if own or document.pools else None
    return document


def _channel_for(user: User, channel: Channel) -> Channel | None:
    """Not even an admin is shown its URL."""
    own = [t for t in channel.tenants if user.covers(t) or is_within(user.tenant, t)]
    if channel.tenants and not own:
        return None
    secrets = {"url": channel.url and _HIDDEN}
    if user.role is not UserRole.ADMIN:
        secrets = {"url": _HIDDEN, "url_file": None}
    return channel.model_copy(update={"tenants": tuple(own), **secrets})
