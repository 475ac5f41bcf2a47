"""The routes for the cluster: its documents, nodes, tenants and brake."""

import time
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field

from tidecell.backends.protocol import Machines
from tidecell.messages import inputs
from tidecell.messages.access import UserRole
from tidecell.messages.health import NodeHealth
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.signals import Check, NodeReading
from tidecell.messages.status import NodeStatus, TenantStatus, Waiter
from tidecell.server.api import changes, views
from tidecell.server.api.idempotency import IDEMPOTENT
from tidecell.server.api.models import (
    ApplyRequest,
    Change,
    HealthRequest,
    Invitation,
    InvitationRequest,
    Page,
    Removal,
    ServerStatus,
)
from tidecell.server.api.parameters import Paging, TheWriter
from tidecell.server.api.service_routes import TheServing
from tidecell.server.auth.audit import Done
from tidecell.server.auth.job_tokens import BY_A_JOB
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.batch import Batch
from tidecell.server.writer import Writer
from tidecell.specs import Declaration, InputError
from tidecell.specs.quantities import format_seconds

router = APIRouter(tags=["cluster"])

_VERSION = version("tidecell")

Kind = Literal[
    "NodeType",
    "Nodes",
    "Topology",
    "Pool",
    "Dataset",
    "Tenant",
    "Window",
    "Prices",
    "Profile",
    "Settings",
    "IdentityProvider",
    "HealthCheck",
    "Channel",
]
AnyDeclaration = Annotated[Declaration, Field(discriminator="kind")]


@router.get("/status")
async def get_status(writer: TheWriter) -> ServerStatus:
    takes = writer.backend.archives is not None
    return ServerStatus(
        version=_VERSION,
        backend=writer.backend.name,
        paused=writer.core.paused,
        takes_archives=takes,
    )


@router.post("/apply", dependencies=IDEMPOTENT)
async def apply_documents(
    writer: TheWriter, serving: TheServing, user: TheUser, request: ApplyRequest
) -> Change:
    """Apply all the documents or none. An unfinished job that is the same is left alone."""
    change = await changes.apply(
        writer, request.documents, request.environment, request.dry_run, user
    )
    services = [each.id or 0 for each in change.documents if each.kind in ("Service", "Function")]
    if services and not request.dry_run:
        change.warnings += await serving.await_gateway(services)
    return change


@router.get("/documents/{kind}")
async def list_documents(
    writer: TheWriter, user: TheUser, kind: Kind, paging: Paging
) -> Page[AnyDeclaration]:
    documents = changes.declared(writer.core.configuration, kind)
    if BY_A_JOB.get():  # What only an admin is shown may hold secrets.
        user = replace(user, role=UserRole.MEMBER)
    shown = (views.document_for(user, documents[name]) for name in sorted(documents))
    return paging.slice_of([each for each in shown if each])


@router.delete("/documents/{kind}/{name:path}")
async def delete_document(
    writer: TheWriter, user: TheUser, kind: Kind, name: str, dry_run: bool = False
) -> Change:
    return await changes.delete(writer, kind, name, dry_run, user)


@router.get("/nodes")
async def list_nodes(writer: TheWriter, paging: Paging) -> Page[NodeStatus]:
    return paging.slice_of(writer.core.nodes())


@router.get("/nodes/{node}/signals")
async def get_node_signals(writer: TheWriter, user: TheUser, node: str) -> NodeReading:
    """Its latest sample. A signal that is missing is null."""
    if reading := writer.core.reading(node):
        return replace(reading, replicas=[r for r in reading.replicas if user.covers(r.tenant)])
    raise RefusedError(Reason("not_found", f"{node} has not been measured yet"))


@router.get("/nodes/{node}/checks")
async def list_node_checks(writer: TheWriter, node: str, paging: Paging) -> Page[Check]:
    """What the node can and cannot enforce and measure."""
    writer.core.reading(node)
    return paging.slice_of(writer.backend.checks(node))


@router.get("/nodes/{node}/health")
async def get_node_health(writer: TheWriter, node: str) -> NodeHealth:
    """Its faults and repairs, the jobs that failed on it, and its latest check."""
    return writer.core.health(node)


@router.get("/tenants")
async def list_tenants(writer: TheWriter, user: TheUser, paging: Paging) -> Page[TenantStatus]:
    return paging.slice_of([each for each in writer.core.tenants() if user.covers(each.name)])


@router.get("/queue")
async def list_queue(writer: TheWriter, user: TheUser, paging: Paging) -> Page[Waiter]:
    """The jobs that wait, in the order in which they stand now."""
    waiters = writer.core.waiters(user.tenant, paging.limit + 1, paging.cursor)
    return paging.page_of(waiters, lambda _: paging.cursor + paging.limit)


@router.post("/nodes/{node}/cordon")
async def cordon_node(writer: TheWriter, node: str) -> NodeStatus:
    """Place nothing new on the node."""
    return await _change_node(writer, inputs.Cordon(node))


@router.post("/nodes/{node}/drain")
async def drain_node(writer: TheWriter, node: str) -> NodeStatus:
    """Cordon the node, and stop the work on it that may be stopped."""
    return await _change_node(writer, inputs.Cordon(node, drain=True))


@router.post("/nodes/{node}/uncordon")
async def uncordon_node(writer: TheWriter, node: str) -> NodeStatus:
    return await _change_node(writer, inputs.Uncordon(node))


@router.post("/nodes/{node}/health")
async def set_node_health(writer: TheWriter, node: str, request: HealthRequest) -> NodeStatus:
    """Mark the node, or some of its GPUs, as broken or as mended."""
    part = f"GPU {', '.join(map(str, request.gpus))}" if request.gpus else "the node"
    detail = f"{part}: {'broken' if request.broken else 'mended'}"
    return await _change_node(writer, inputs.SetHealth(node, request.broken, request.gpus), detail)


@router.post("/invitations")
async def invite_machines(writer: TheWriter, request: InvitationRequest) -> Invitation:
    """Any number of machines may join with it, until it expires."""
    machines = _machines_of(writer)
    await writer.perform(lambda _: Done(f"for {format_seconds(request.expires)}"))
    expires_at = int(time.time() + request.expires)
    return Invitation(url=machines.invitation(request.expires), expires_at=expires_at)


@router.delete("/nodes/{node}")
async def remove_node(writer: TheWriter, node: str, now: bool = False) -> Removal:
    """Have a machine that joined leave. While work needs it, that takes `now`."""
    await _machines_of(writer).remove(node, now)
    await writer.perform(lambda _: None)  # An empty step leaves an entry in the audit log.
    return Removal(name=node)


@router.post("/pause")
async def pause_evictions(writer: TheWriter) -> ServerStatus:
    await writer.perform(lambda batch: batch.accept(inputs.SetPaused(True)))
    return await get_status(writer)


@router.post("/resume")
async def resume_evictions(writer: TheWriter) -> ServerStatus:
    await writer.perform(lambda batch: batch.accept(inputs.SetPaused(False)))
    return await get_status(writer)


def _machines_of(writer: Writer) -> Machines:
    if not (machines := writer.backend.machines):
        raise InputError(
            "machines join and leave only a Ray that Tidecell has started, "
            "as `tidecell up --backend ray` does with no --ray-address"
        )
    return machines


async def _change_node(
    writer: Writer, message: inputs.Cordon | inputs.Uncordon | inputs.SetHealth, detail: str = ""
) -> NodeStatus:
    def step(batch: Batch) -> Done:
        batch.accept(message)
        return Done(detail)

    await writer.perform(step)
    return next(node for node in writer.core.nodes() if node.name == message.node)
