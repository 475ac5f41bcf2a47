"""Playing the future through on a core that is then thrown away, with victims that exit at once."""

from collections.abc import Callable, Iterator
from typing import Protocol

from tidecell.messages.actions import Action, Launch, Stop
from tidecell.messages.events import Event, StayBegan
from tidecell.messages.inputs import Cause, Exited, Input, Probed, Started

_MAX_STEPS = 2_000  # Services and windows have timers without end.


class _Core(Protocol):
    def accept(self, message: Input, now: float) -> None: ...
    def decide(self, now: float) -> tuple[list[Action], list[Event]]: ...
    def next_timer(self) -> float | None: ...
    def pending_actions(self) -> list[Action]: ...


def play(copy: _Core, now: float, services_answer: bool = False) -> list[Event]:
    """Decide until nobody more is stopped."""
    events: list[Event] = []
    while True:
        actions, more = copy.decide(now)
        events += more
        stops = (action for action in actions if isinstance(action, Stop))
        replies: list[Input] = [*_first_answers(actions if services_answer else [])]
        replies += (Exited(stop.attempt, Cause.STOPPED, None) for stop in stops)
        if not replies:
            return events
        for reply in replies:
            copy.accept(reply, now)


def _first_answers(actions: list[Action]) -> Iterator[Input]:
    """A service's replica that never answered would in time be ended, and leave its place."""
    for action in actions:
        if isinstance(action, Launch) and action.revision:
            yield from (Started(action.attempt), Probed(action.attempt, answers=True))


def foresee_start(
    copy: _Core, workload: int, now: float, has_time: Callable[[], bool]
) -> float | None:
    """When it starts if nothing arrives, and every job runs until its time limit."""
    pending = copy.pending_actions()
    for answer in _first_answers(pending):
        copy.accept(answer, now)
    for action in pending:
        if isinstance(action, Stop) and action.grace:
            copy.accept(Exited(action.attempt, Cause.STOPPED, None), now)
    time: float | None = now
    for _ in range(_MAX_STEPS):
        if time is None or not has_time():
            break
        for event in play(copy, time, services_answer=True):
            if isinstance(event, StayBegan) and event.workload == workload:
                return time
        time = copy.next_timer()
    return None
