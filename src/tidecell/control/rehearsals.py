"""Playing the future through on a core that is then thrown away, with victims that exit at once."""

from collections.abc import Callable
from typing import Protocol

from tidecell.messages.actions import Action, Stop
from tidecell.messages.events import Event, StayBegan
from tidecell.messages.inputs import Cause, Exited, Input

_MAX_STEPS = 2_000  # Services and windows have timers without end.


class _Core(Protocol):
    def accept(self, message: Input, now: float) -> None: ...
    def decide(self, now: float) -> tuple[list[Action], list[Event]]: ...
    def next_timer(self) -> float | None: ...
    def pending_actions(self) -> list[Action]: ...


def play(copy: _Core, now: float) -> list[Event]:
    """Decide until nobody more is stopped."""
    events: list[Event] = []
    while True:
        actions, more = copy.decide(now)
        events += more
        stops = [action for action in actions if isinstance(action, Stop)]
        if not stops:
            return events
        for stop in stops:
            copy.accept(Exited(stop.attempt, Cause.STOPPED, None), now)


def foresee_start(
    copy: _Core, workload: int, now: float, has_time: Callable[[], bool]
) -> float | None:
    """When it starts if nothing arrives, and every job runs until its time limit."""
    for action in copy.pending_actions():
        if isinstance(action, Stop) and action.grace:
            copy.accept(Exited(action.attempt, Cause.STOPPED, None), now)
    time: float | None = now
    for _ in range(_MAX_STEPS):
        if time is None or not has_time():
            break
        for event in play(copy, time):
            if isinstance(event, StayBegan) and event.workload == workload:
                return time
        time = copy.next_timer()
    return None
