"""What bills and reports are made of. Times are Unix times."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# Held is what was requested, and used is what was measured. Over and spare are by how much that was
# more or less. Lost is a part of held that an eviction wasted.
UseKind = Literal["held", "used", "over", "spare", "lost"]
MarkKind = Literal["wait", "scale", "eviction", "interference"]


class Amounts(NamedTuple):
    """Thousandths of a GPU or CPU, and Mi. Traffic is in Mi a second."""

    gpu: float = 0.0
    gpu_memory: float = 0.0
    cpu: float = 0.0
    memory: float = 0.0
    image: float = 0.0
    dataset_cache: float = 0.0
    traffic: float = 0.0


class Holder(NamedTuple):
    """Whom some use is charged to."""

    workload: int
    name: str
    tenant: str
    priority: str
    gpu_model: str
    loses: str


@dataclass(slots=True)
class Use:
    """A replica's mean amounts over a time. Its kind, attempt and start make it one of a kind."""

    kind: UseKind
    attempt: str
    start: float
    end: float | None  # None while it is still held.
    holder: Holder
    on_loan: bool
    amounts: Amounts
    credited_at: float | None = None  # For what was lost.


class Mark(NamedTuple):
    """Something that happened once. The value is the seconds that it took, if it takes any."""

    time: float
    kind: MarkKind
    tenant: str
    priority: str
    value: float


class Sum(NamedTuple):
    """Milliseconds, and amounts times those. The workload is 0 unless it was asked for."""

    kind: str
    tenant: str
    workload: int
    name: str
    priority: str
    gpu_model: str
    on_loan: bool
    span: float
    amounts: Amounts


@dataclass(slots=True, frozen=True)
class Query:
    """The use between two times, of a tenant and its descendants. What is held still ends now."""

    kinds: tuple[UseKind, ...]
    start: float
    end: float
    now: float
    tenant: str = ""
    by_workload: bool = False
    credited: tuple[float, float] | None = None  # Then only what was credited between these.
