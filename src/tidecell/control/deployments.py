"""What users ask of services: to create, change, scale and delete them."""

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import sessions
from tidecell.engine.placement.admission import never_serves, pool_for
from tidecell.engine.state.services import Fleet
from tidecell.messages.inputs import Deployment, Scale
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.services import Revision, ServiceRecord
from tidecell.policies import rollouts
from tidecell.specs import Service


def fleet_of(engine: Engine, service: int) -> Fleet:
    fleet = engine.cluster.fleets.get(service)
    if not fleet or fleet.record.deleted:
        raise RefusedError(Reason("not_found", f"there is no service {service}"))
    return fleet


def deploy(engine: Engine, deployment: Deployment) -> Fleet:
    cluster, document = engine.cluster, deployment.document
    service, subject = document.as_service(), (document.kind, document.name)
    fleet = cluster.fleets.get(deployment.id)
    _check_names(engine, deployment, service)
    job = service.replica().model_copy(
        update={"pool": service.pool or (fleet and fleet.record.pool)}
    )
    pool = pool_for(cluster, job, subject)
    if fleet and pool != fleet.record.pool:
        message = f"{service.name} is in pool {fleet.record.pool}; delete it to move it"
        raise RefusedError(Reason("in_use", message), subject)
    if fleet and _adopted_by(fleet.service) != _adopted_by(service):
        message = f"{service.name} cannot change what it adopts; delete it first"
        raise RefusedError(Reason("in_use", message), subject)
    if reason := never_serves(cluster, service, pool, max(1, service.replicas.low)):
        reason.reword(f"{service.name} can never run: {reason}")
        raise RefusedError(reason, subject)
    if fleet:
        _change(engine, fleet, deployment, service)
    else:
        record = ServiceRecord(deployment.id, document, pool, engine.outbox.now, deployment.port)
        record.revisions = [Revision(1, service, created_at=engine.now)]
        record.size = service.replicas.low
        fleet = cluster.fleets[record.id] = Fleet(record, cluster.queue(service.tenant, pool))
        engine.outbox.tell_of(fleet, "submitted")
    engine.outbox.service_changed(fleet)
    return fleet


def scale(engine: Engine, asked: Scale) -> None:
    fleet, replicas = fleet_of(engine, asked.service), asked.replicas
    (low, high), adopt = fleet.service.replicas, fleet.service.adopt
    if asked.found:
        bounded = min(fleet.service.most, max(low, replicas))
        fleet.record.size = bounded if adopt and adopt.scale else replicas
        fleet.record.reason = Reason("found", f"its {adopt and adopt.maker} has that many")
        engine.outbox.service_changed(fleet)
        return
    if adopt and adopt.maker and not adopt.scale:
        message = f"{fleet} leaves its {adopt.maker}'s replicas alone; give its adopt scale: true"
        raise RefusedError(Reason("not_scaled", message))
    if fleet.service.scales_itself:
        message = f"{fleet} scales by itself; give it autoscale: false, or change its replicas"
        raise RefusedError(Reason("autoscaled", message))
    if replicas > fleet.service.most or (low < high and replicas < low):
        most = f"from {low:,} to {high:,}" if low < high else f"at most {fleet.service.most:,}"
        raise RefusedError(Reason("out_of_range", f"{fleet} has {most} replicas, not {replicas:,}"))
    fleet.record.size, fleet.record.reason = replicas, Reason("asked", "it was scaled by hand")
    engine.outbox.service_changed(fleet)


def delete(engine: Engine, service: int) -> None:
    fleet = fleet_of(engine, service)
    record = fleet.record
    record.deleted, record.rollout, record.reason = True, None, Reason("deleted", "it was deleted")
    record.size = record.wanted = 0
    for revision in record.revisions:
        revision.wanted = 0
    sessions.end_all(engine, fleet)
    engine.dirty.reconcile(fleet)


def _adopted_by(service: Service) -> tuple[str, str] | None:
    return service.adopt.target() if service.adopt and service.deployment else None


def _change(engine: Engine, fleet: Fleet, deployment: Deployment, service: Service) -> None:
    record, before = fleet.record, fleet.service
    record.document, record.port, fleet.service = deployment.document, deployment.port, service
    if service.replicas != before.replicas:
        low, high = service.replicas
        record.size, record.reason = min(high, max(low, record.size)), None
    if service.version != before.version:
        record.loaded_version = None
    running = service.model_copy(update={"version": record.loaded_version or service.version})
    if not rollouts.runs_alike(before, service) or record.rolled_back:
        if reason := rollouts.begin(record, running, engine.now):
            engine.outbox.tell_of(fleet, "rollout", reason)
        record.rolled_back = False
    rollouts.newest(record).service = running
    if running.version != service.version:
        message = f"{fleet} keeps version {running.version}, which an event loaded"
        engine.outbox.notice(Reason("version_kept", message, {"service": record.id}), alert=True)


def _check_names(engine: Engine, deployment: Deployment, service: Service) -> None:
    subject = (deployment.document.kind, service.name)
    message = None
    if (service.tenant, service.name) in engine.cluster.names:
        message = f"tenant {service.tenant} already has an unfinished job named {service.name}"
    for other in engine.cluster.fleets.values():
        if other.record.id == deployment.id and not other.record.deleted:
            continue
        if other.service.host == service.host:
            stopping = f"{other} is still stopping; try again once it has gone"
            alike = f"{service.key} and {other} would both be the host {service.host}"
            message = stopping if other.record.deleted else alike
        elif service.deployment and _adopted_by(other.service) == _adopted_by(service):
            message = f"{other} has adopted {service.deployment} already"
        elif deployment.port and other.record.port == deployment.port and not other.record.deleted:
            message = f"port {deployment.port} is that of {other}"
    if message:
        raise RefusedError(Reason("name_taken", message), subject)
