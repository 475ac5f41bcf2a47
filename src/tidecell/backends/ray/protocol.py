"""What the server and a node's actor tell each other."""

from dataclasses import dataclass, field
from enum import Enum, auto

from tidecell.messages.actions import Launch
from tidecell.messages.inputs import CANNOT_START, Cause, Exited, Started, Uncached
from tidecell.messages.signals import Check
from tidecell.specs import FromFile, FromSecret

NAMESPACE = "tidecell"
ACTOR_PREFIX = "node "  # Before its node's id.
NODE_ID = "ray.io/node-id"
OPEN_TO_ANY_STORE = ("describe", "retire")  # Of an actor's methods.
# A replica that joins a running gang needs the values of these that the others were given.
RENDEZVOUS, RAY_TOKEN = "PET_RDZV_ENDPOINT", "RAY_AUTH_TOKEN"


@dataclass(slots=True)
class Description:
    """What an actor reports of its machine."""

    version: str
    identity: str  # Of the store that it works for.
    gpus: int = 0  # Fewer than Ray counts, if some are missing or split by MIG.
    gpu_model: str = ""
    gpu_memory: int = 0
    disk: int = 0
    levels: dict[str, list[list[int]]] = field(default_factory=dict)
    mig: dict[str, int] = field(default_factory=dict)
    gpu_ids: dict[str, int] = field(default_factory=dict)  # For each of Ray's, Tidecell's number.
    checks: list[Check] = field(default_factory=list)  # Those that work needs before any sample.


@dataclass(slots=True)
class Sources:
    """Where to look for what a job has written."""

    nodes: dict[str, str]  # Ray's id for each name.
    expected: tuple[str, ...]  # Where it last ran. The user is told if one of those is gone.


@dataclass(slots=True)
class Errand:
    """All that an actor needs to start one replica."""

    launch: Launch
    variables: dict[str, str | FromFile | FromSecret]
    addresses: dict[str, list[str]]
    port: int
    checkpoints: str | None  # A folder that every node sees.
    sources: Sources | None  # None if the job has yet to write anything.


@dataclass(slots=True)
class News:
    """All that holds now, so that none is the worse for having been missed."""

    version: tuple[float, int]
    attempts: dict[str, Started | Exited | None]  # None if there is nothing to tell yet.
    # Whole entries of each log, from the offset that was asked for, and the offset after them.
    output: dict[str, tuple[bytes, int]]
    evicted: list[Uncached]


class Filled(Enum):
    """How a try at filling a node's cache of a dataset has ended."""

    WHOLE = auto()
    FAILED = auto()
    NOTHING_TO_COPY = auto()  # The source has no sound copy, or its data is not in the folder.
    BAD_COPY = auto()  # What the source sent is not what it listed.


def failed_launch(attempt: str, is_nodes_fault: bool) -> Exited:
    if is_nodes_fault:
        return Exited(attempt, Cause.NODE_FAULT, None)
    return Exited(attempt, Cause.EXITED, CANNOT_START)
