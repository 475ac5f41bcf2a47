"""Which decisions a job's `notify` asks for, and those that wait to be sent."""

from typing import NamedTuple

from tidecell.messages.events import Decision
from tidecell.messages.states import FINAL_STATE, Outcome, State
from tidecell.specs.notices.wishes import Occasion


class Topic(NamedTuple):
    """The unsent decisions that say the same of one job, or of the jobs of one array."""

    key: str
    first: Decision
    others: int  # How many more there are.
    last: int  # The number of the latest.


class Sent(NamedTuple):
    """Some topics that a channel is done with, up to the decision of that number."""

    channel: str
    topics: list[str]
    last: int


def occasions_of(decision: Decision) -> set[Occasion]:
    kind, outcome = decision.kind, decision.outcome
    holds: dict[Occasion, bool] = {
        "start": kind == "started",
        "end": kind == "finished",
        "failure": kind == "finished" and bool(outcome and FINAL_STATE[outcome] is State.FAILED),
        "eviction": kind in ("stopped", "finished")
        and outcome in (Outcome.PREEMPTED, Outcome.LOST),
    }
    return {occasion for occasion, is_so in holds.items() if is_so}
