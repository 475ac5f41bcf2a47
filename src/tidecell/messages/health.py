"""Checks of nodes, and the record that is kept of each node's faults."""

from dataclasses import dataclass
from typing import Literal

from tidecell.messages.reasons import Reason

# A node is out of service while it has `failed`, or its check is `awaited`. It is `overruled` if it
# has failed and the breaker keeps it in service.
CheckState = Literal["", "awaited", "failed", "overruled"]
Occasion = Literal["interval", "failure", "return"]


@dataclass(slots=True, frozen=True)
class Verdict:
    """What came of one run of the check command."""

    result: Literal["passed", "failed", "not_run"]
    cause: str = ""  # Why it did not pass.
    output: str = ""  # The end of what it wrote.


@dataclass(slots=True)
class CheckedNode:
    """A node that the check covers, and that is well enough to run it."""

    name: str
    state: CheckState
    asked: int  # Its condition's `checks_asked`.


@dataclass(slots=True, frozen=True)
class Incident:
    """One line of a node's record."""

    time: float
    reason: Reason


@dataclass(slots=True, frozen=True)
class Suspicion:
    """A job or a submitter's work has failed on a node, where nothing has succeeded since."""

    subject: str
    gpus: tuple[int, ...]
    is_confirmed: bool = False  # It has succeeded elsewhere since.


@dataclass(slots=True, frozen=True)
class NodeHistory:
    """All that is stored of one node's past. The default is that of a node with none."""

    faults: int = 0
    failures: int = 0
    incidents: tuple[Incident, ...] = ()  # The latest faults and repairs.
    failed_jobs: tuple[Incident, ...] = ()  # The latest.
    last_check: Incident | None = None
    is_down: bool = False  # Its last fault has yet to be repaired.
    # Its risk is that of a node with one repair, at this time. So the later, the riskier.
    risk_at: float | None = None
    to_prove: float = 0.0  # Seconds of successful work that it still owes since its repair.
    suspicions: tuple[Suspicion, ...] = ()


@dataclass(slots=True)
class NodeHealth:
    """A node's record, as users are shown it. The lists have the latest, oldest first."""

    node: str
    state: str
    on_probation: bool
    faults: int
    failures: int
    last_check: Incident | None
    incidents: list[Incident]
    failed_jobs: list[Incident]
