"""One turn of the writer, as its steps and the back end see it."""

import time
from dataclasses import dataclass, field

from tidecell.control import Core
from tidecell.messages.access import Access
from tidecell.messages.events import Notice
from tidecell.messages.governance import Governance
from tidecell.messages.inputs import Apply, Input, Welcome
from tidecell.messages.reasons import Reason
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.specs import Configuration, Job
from tidecell.store import Backlog, Commit, Submitted

REBUILT_AT_ONCE = 1000  # Workloads. A larger core is rebuilt between batches.


class PostponedError(Exception):
    """The step is to be done again, once the backlog or the rebuild is out of its way."""


class NeedsRebuildError(PostponedError):
    """The step is to be done again, once a core has been built for its configuration."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration


@dataclass(slots=True)
class Batch:
    """What a step may read and add to. A step that raises InputError must have changed nothing."""

    core: Core
    now: float
    last_id: int
    # A step replaces these three, and never changes them.
    access: Access = field(default_factory=Access)
    governance: Governance = field(default_factory=Governance)
    backlog: Backlog | None = None
    commit: Commit = field(default_factory=Commit)
    steady: float = field(default_factory=time.monotonic)
    is_rebuilding: bool = False
    may_wait_for_rebuild: bool = False  # The present step leads the batch, and has not waited yet.

    @property
    def configuration(self) -> Configuration:
        return self.core.configuration

    def accept(self, message: Input) -> None:
        if self.is_rebuilding and not self.core.takes_now(message):
            raise PostponedError
        configuration = message.configuration if isinstance(message, Apply) else None
        if configuration and self.may_wait_for_rebuild and self.core.needs_rebuild(message):
            self.postpone_if_busy()
            if self.core.size > REBUILT_AT_ONCE:
                raise NeedsRebuildError(configuration)
        self.core.accept(message, self.now)

    def postpone_if_busy(self) -> None:
        """For a step that begins long work, of which there is one piece at a time."""
        if self.backlog or self.is_rebuilding:
            raise PostponedError

    def welcome(self, message: Welcome) -> None:
        message.id = self.last_id + 1
        self.accept(message)
        if message.service is None:
            self.last_id = message.id
            ids = range(message.id, message.id + 1)
            self.commit.submitted.append(Submitted(message.job, ids, None))

    def alert(self, reason: Reason) -> None:
        self.commit.events.append(Notice(self.now, reason, alert=True))

    def services(self) -> list[ServiceRecord]:
        return self.core.services()

    def lacking_terms(self) -> list[WorkloadRecord]:
        return self.core.lacking_terms()

    def left_under_limits(self) -> dict[str, dict[str, int]]:
        return self.core.left_under_limits()

    def usage_of(self, job: Job) -> dict[str, int]:
        return self.core.usage_of(job)

    def reason(self, workload: int) -> Reason:
        return self.core.reason(workload, self.now)
