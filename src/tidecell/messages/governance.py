"""What the store keeps of quota requests, budgets, reports and managed documents.

A new field needs a default.
"""

from dataclasses import dataclass, field
from typing import Literal

from tidecell.specs import QuotaRequest

RequestState = Literal["pending", "refused", "approved", "active", "expired"]


@dataclass(slots=True, frozen=True)
class RequestRecord:
    """A quota request, and what was decided."""

    request: QuotaRequest
    asked_by: str
    asked_at: float
    state: RequestState = "pending"
    decided_by: str | None = None
    note: str = ""
    start: float | None = None  # Once it is approved.
    fault: str = ""  # Why it could not begin or expire when it should have, with mentions.

    @property
    def end(self) -> float | None:
        return None if self.start is None else self.start + self.request.duration


@dataclass(slots=True, frozen=True)
class Managed:
    """A document that comes from a source on the platform, and is changed only there."""

    kind: str
    name: str
    source: str
    uid: str  # The source's.


@dataclass(slots=True, frozen=True)
class Governance:
    """All of these, stored as one value."""

    requests: dict[str, RequestRecord] = field(default_factory=dict)  # By TENANT/NAME.
    warned: dict[str, str] = field(default_factory=dict)  # By tenant: a month, and how far it was.
    reported: dict[str, float] = field(default_factory=dict)  # When its last report was due.
    managed: list[Managed] | None = None  # None until the sources have once been accepted.
    refusal: str = ""  # Why the sources, as they are now, are not in force.
