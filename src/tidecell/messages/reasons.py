"""Why something waits, was stopped or was refused."""

from dataclasses import dataclass, field

from tidecell.specs import InputError

Facts = dict[str, int | float | str]


@dataclass(slots=True)
class Reason:
    """`code` and `facts` are for programs, and `message` is for people."""

    code: str
    message: str
    facts: Facts = field(default_factory=dict)


@dataclass(slots=True)
class Blocker:
    """A workload that is in another's way."""

    id: int
    name: str
    tenant: str
    priority: str
    gpus: float


@dataclass(slots=True)
class Explanation:
    """The answer to `tidecell why`."""

    reason: Reason
    blockers: list[Blocker] = field(default_factory=list)
    remedy: Reason | None = None  # The smallest change that would start it now.
    estimated_start: float | None = None
    last_stop: Reason | None = None


class RefusedError(InputError):
    """The core turned an input down, and changed nothing."""

    def __init__(self, reason: Reason, subject: tuple[str, str] | None = None) -> None:
        super().__init__(reason.message, subject)
        self.reason = reason


class QueueFullError(RefusedError):
    """A tenant's queue is at its cap. The same submission may succeed later."""

    retry_after = 2


class ForbiddenError(RefusedError):
    def __init__(self, message: str, subject: tuple[str, str] | None = None) -> None:
        super().__init__(Reason("forbidden", message), subject)
