"""The bodies of the API's requests and answers about services and the calendar."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tidecell.ledger.reviews import Review
from tidecell.messages.reasons import Reason
from tidecell.messages.status import MemberStatus, Proposal
from tidecell.server.api.models import RequestBody
from tidecell.specs import Event
from tidecell.specs.fields import Count
from tidecell.specs.quantities import MAX_LOAD
from tidecell.specs.services import Online, Period

MAX_HISTORY = 500_000

_Figure = Annotated[float, Field(ge=0, le=MAX_LOAD, allow_inf_nan=False)]


class RolloutView(BaseModel):
    """How far a new revision has got."""

    revision: int
    version: str | None
    share: float


class ServiceView(BaseModel):
    """A service or a function as lists show it."""

    id: int
    kind: str
    name: str
    tenant: str
    state: Literal["starting", "running", "idle", "stopping"]
    tier: str
    pool: str
    url: str | None = Field(description="At the gateway.")
    host: str = Field(description="The name by which Traefik routes it.")
    wanted: int
    ready: int
    waiting: int
    loans: int
    scale_on: str
    load: float | None
    forecast: float | None
    p99: float | None
    revision: int
    version: str | None
    rollout: RolloutView | None
    rolled_back: bool = Field(description="Whether its last rollout was.")
    reason: Reason | None = Field(description="Why scaling last chose its size.")
    last_fault: Reason | None
    submitted_at: float


class ServiceDetail(ServiceView):
    """A service with its whole document and its replicas."""

    spec: Online = Field(description="As applied, with the values of `env` hidden.")
    replicas: list[MemberStatus]


class ScaleRequest(RequestBody):
    """The number of replicas wanted."""

    replicas: Count


class SessionRequest(RequestBody):
    """A matchmaker's request for a place."""

    service: str = Field(description="An id, NAME or TENANT/NAME.")
    max_length: Period | None = Field(None, description="If it is shorter than the service's.")


class SessionView(BaseModel):
    """A session, with the address of its replica."""

    id: str
    host: str
    port: int
    service: str
    tenant: str
    replica: int
    ends_at: float = Field(description="When it reaches its `max_length`.")


class HistoryRequest(RequestBody):
    """Past load, to train a service's forecast on."""

    samples: list[tuple[_Figure, _Figure]] = Field(
        min_length=1,
        max_length=MAX_HISTORY,
        description="Times, each with the load until the next.",
    )


class Imported(BaseModel):
    """How many samples were taken, and how many skipped."""

    samples: int
    skipped: int = Field(description="Those from after the service began to be measured.")


class EventView(BaseModel):
    """An event, with its plan for each service."""

    name: str
    state: Literal["proposed", "approved", "growing", "running", "holding", "over"]
    plans: list[Proposal] = Field(description="For its next occurrence, or the one under way.")
    spec: Event
    digest: str = Field(description="It changes whenever the event does.")


class ApproveRequest(RequestBody):
    """The replicas to book for each of an event's services."""

    replicas: dict[str, Annotated[Count, Field(ge=1)]] = Field(
        {}, description="For some of its services, in place of the plan's."
    )
    digest: str | None = Field(None, description="As it was read. A changed event is refused.")


class Reviews(BaseModel):
    """How past occurrences of an event went."""

    items: list[Review]
    time: float
