"""Why something waits, was stopped or was refused."""

from dataclasses import dataclass, field
from operator import not_
from typing import Annotated

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from tidecell.messages import old_reasons
from tidecell.messages.mentions import has_mentions, with_names
from tidecell.specs import InputError
from tidecell.specs.quantities import format_seconds

Facts = dict[str, int | float | str]


@dataclass(slots=True)
class Reason:
    """`code` and `facts` are for programs, and `message` is for people."""

    code: str
    message: str
    facts: Facts = field(default_factory=dict)
    # The message with its mentions still marked, if it has any. It is stored, and never shown.
    wording: Annotated[str, SkipJsonSchema(), Field(exclude_if=not_)] = field(
        default="", repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if has_mentions(self.message):
            self.reword(self.message)
        elif not self.wording:
            self.reword(old_reasons.marked(self.code, self.message))

    def __format__(self, _: str) -> str:
        """Quote a reason as `f"{reason}"`, since `message` has lost whose its names are."""
        return self.wording or self.message

    def reword(self, text: str) -> None:
        self.message, self.wording = (with_names(text), text) if has_mentions(text) else (text, "")


@dataclass(slots=True)
class Blocker:
    """A workload that is in another's way. Another tenant's has no id and no tenant."""

    id: int | None
    name: str
    tenant: str | None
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


def capped_grace(grace: float, cap: float) -> Reason:
    message = f"on loan its grace is {format_seconds(cap)}, not {format_seconds(grace)}"
    return Reason("grace_capped", message, {"grace": grace, "max_loan_grace": cap})


class RefusedError(InputError):
    """The core turned an input down, and changed nothing."""

    def __init__(self, reason: Reason, subject: tuple[str, str] | None = None) -> None:
        super().__init__(reason.message, subject)
        self.reason = reason


class QueueFullError(RefusedError):
    """A tenant's queue is at its cap. The same submission may succeed later."""

    retry_after = 2


class ForbiddenError(RefusedError):
    """The user's role or tenant does not allow it."""

    def __init__(self, message: str, subject: tuple[str, str] | None = None) -> None:
        super().__init__(Reason("forbidden", message), subject)
