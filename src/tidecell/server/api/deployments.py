"""Turning service documents into the core's deployments, and finding a service by its name."""

from tidecell.control import Core
from tidecell.messages.inputs import Deployment
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.services import ServiceRecord
from tidecell.node.ports import FOR_THE_GATEWAY, Ports
from tidecell.server.api.models import Receipt
from tidecell.specs import Function, Service
from tidecell.specs.errors import quote, suggest
from tidecell.specs.tenants import is_within


def services_within(core: Core, scope: str) -> list[ServiceRecord]:
    return [record for record in core.services() if is_within(record.document.tenant, scope)]


def services_named(core: Core, reference: str, scope: str) -> list[ServiceRecord]:
    """By id, `NAME` or `TENANT/NAME`."""
    every = services_within(core, scope)
    by_id = [record for record in every if str(record.id) == reference]
    return by_id or [r for r in every if reference in (r.document.name, r.document.key)]


def find_service(core: Core, reference: str, scope: str) -> ServiceRecord:
    found = services_named(core, reference, scope)
    if len(found) > 1:
        message = f"{quote(reference)} could be any of {', '.join(r.document.key for r in found)}"
        raise RefusedError(Reason("ambiguous", message, {"candidates": len(found)}))
    if not found:
        hint = suggest(reference, [record.document.name for record in services_within(core, scope)])
        raise RefusedError(Reason("not_found", f"there is no service {quote(reference)}{hint}"))
    return found[0]


def plan_deployments(
    core: Core, documents: list[Service | Function], last_id: int
) -> tuple[list[Deployment], list[Receipt]]:
    """New services take the ids after `last_id`."""
    known = {record.document.key: record for record in core.services() if not record.deleted}
    taken = {each.port for each in (*core.services(), *documents)}
    deployments, receipts, ports = [], [], Ports(FOR_THE_GATEWAY)
    for asked in documents:
        old = known.get(asked.key)
        # A service stays its creator's, or else changing it would give the right to delete it.
        document = asked.model_copy(update={"owner": old.document.owner}) if old else asked
        last_id += not old
        id_ = old.id if old else last_id
        receipt = Receipt(
            kind=document.kind,
            name=document.name,
            result="unchanged",
            tenant=document.tenant,
            id=id_,
        )
        if not old or old.document != document or old.rolled_back:
            port = (
                document.port
                or (old and old.port)
                or next(p for p in iter(ports.free, 0) if p not in taken)
            )
            deployments.append(
                Deployment(id_, document, port if document.as_service().gateway else None)
            )
            receipt.result = "changed" if old else "created"
        receipts.append(receipt)
    return deployments, receipts
