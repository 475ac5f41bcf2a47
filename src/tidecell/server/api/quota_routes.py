"""The routes for quota requests. One is made by applying its document."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field

from tidecell.messages.governance import RequestRecord, RequestState
from tidecell.messages.mentions import has_mentions, mention
from tidecell.server.api import quotas
from tidecell.server.api.models import Assessment, Page, RequestBody
from tidecell.server.api.parameters import Paging, TheWriter
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.forks import Fork
from tidecell.specs import QuotaRequest

router = APIRouter(tags=["quota requests"])


class Verdict(RequestBody):
    """The approval or refusal of a quota request."""

    note: Annotated[str, Field(max_length=2000)] = ""
    asked_at: float | None = Field(
        None, description="As you read it. If the request has changed since, this is refused."
    )


class RequestView(BaseModel):
    """A quota request, and what was decided."""

    name: str
    tenant: str
    state: RequestState
    asked_by: str
    asked_at: float
    decided_by: str | None
    note: str
    start: float | None
    end: float | None
    fault: str = Field(description="Why it could not begin or expire when it should have.")
    spec: QuotaRequest

    @property
    def audited(self) -> str:
        """The request itself is forgotten in time."""
        return self.spec.model_dump_json(exclude_defaults=True, exclude={"reason"})


async def _reference(
    request: str, tenant: Annotated[str | None, Query(description="Whose name it is.")] = None
) -> str:
    return f"{tenant}/{request}" if tenant else request


Reference = Annotated[str, Depends(_reference)]


@router.get("/quota-requests")
async def list_requests(writer: TheWriter, user: TheUser, paging: Paging) -> Page[RequestView]:
    records = writer.governance.requests.values()
    views = [request_view(each) for each in records if user.covers(each.request.tenant)]
    return paging.slice_of(views)


@router.get("/quota-requests/{request}")
async def get_request(writer: TheWriter, user: TheUser, reference: Reference) -> RequestView:
    return request_view(quotas.find_request(writer.governance, reference, user))


@router.get("/quota-requests/{request}/assessment")
async def assess_request(writer: TheWriter, user: TheUser, reference: Reference) -> Assessment:
    """Whether it fits beside the other grants of its period, and who would be affected."""
    async with writer.lanes.rehearsals.turn(user.name):
        core, governance = writer.core, writer.governance
        record = quotas.find_request(governance, reference, user)
        quotas.check_judge(user, record.request, core.configuration)
        return await Fork(lambda: quotas.assess(core, governance, record, time.time())).answer()


@router.post("/quota-requests/{request}/approve")
async def approve_request(
    writer: TheWriter, user: TheUser, reference: Reference, verdict: Verdict
) -> RequestView:
    """Refused if it does not fit. It then begins and expires by itself."""
    return await writer.perform(
        lambda batch: request_view(quotas.decide(batch, reference, user, True, **dict(verdict))),
        leads=True,
    )


@router.post("/quota-requests/{request}/refuse")
async def refuse_request(
    writer: TheWriter, user: TheUser, reference: Reference, verdict: Verdict
) -> RequestView:
    return await writer.perform(
        lambda batch: request_view(quotas.decide(batch, reference, user, False, **dict(verdict)))
    )


@router.delete("/quota-requests/{request}")
async def delete_request(writer: TheWriter, user: TheUser, reference: Reference) -> RequestView:
    """Withdraw it. If it is in force, that ends at once."""
    return await writer.perform(
        lambda batch: request_view(quotas.withdraw(batch, reference, user)), leads=True
    )


def request_view(record: RequestRecord) -> RequestView:
    own = ("state", "asked_by", "asked_at", "decided_by", "note")
    request = record.request
    start = record.start or (request.start and request.start.timestamp())
    fields = {key: getattr(record, key) for key in own}
    # A fault that version 0.1.0 stored does not say whose its names are.
    is_old = record.fault and not has_mentions(record.fault)
    fields["fault"] = mention(record.fault, "", "it does not fit") if is_old else record.fault
    fields |= {"start": start, "end": start and start + request.duration}
    return RequestView(name=request.name, tenant=request.tenant, spec=request, **fields)
