"""The words for where a node, a workload or a replica stands."""

from enum import StrEnum
from typing import Literal

NodeState = Literal["ready", "cordoned", "unready", "lost"]


class State(StrEnum):
    """Where a workload stands, as users see it."""

    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


FINISHED = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED})


class Outcome(StrEnum):
    """Why a replica's stay, or a whole job, ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    PREEMPTED = "preempted"
    SHRUNK = "shrunk"
    INTERRUPTED = "interrupted"  # Stopped or shrunk at a user's request, to go on later.
    LOST = "lost"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


FINAL_STATE = {
    Outcome.SUCCEEDED: State.SUCCEEDED,
    Outcome.FAILED: State.FAILED,
    Outcome.LOST: State.FAILED,
    Outcome.TIMED_OUT: State.FAILED,
    Outcome.PREEMPTED: State.CANCELLED,
    Outcome.CANCELLED: State.CANCELLED,
    Outcome.EXPIRED: State.CANCELLED,
}


class Phase(StrEnum):
    """Where one replica stands."""

    PLACED = "placed"  # It has its place, and waits for victims to exit.
    LAUNCHED = "launched"
    RUNNING = "running"
    STOPPING = "stopping"
    QUARANTINED = "quarantined"  # It never confirmed its exit, so its hardware is not used.
