"""What the core asks a back end to do. Repeating an action is harmless."""

from dataclasses import dataclass
from math import inf

from tidecell.messages.guests import PodName
from tidecell.specs import Dataset, Job
from tidecell.specs.colocation import Adopt


@dataclass(slots=True)
class Launch:
    """Start one replica on a node."""

    attempt: str
    workload: int
    job: Job
    role: str
    replica: int
    node: str
    gpus: tuple[int, ...]
    cpu: int  # Thousandths.
    memory: int
    restarts: int
    array_index: int | None
    peers: dict[str, list[str]]  # For each role, the node of each replica, in order.
    revision: int | None = None  # Set for a service's replica.
    gpu_share: int = 0  # Thousandths of each of its GPUs.
    gpu_memory: int = 0  # On each.
    whole_cores: bool = False
    adopt: Adopt | None = None  # Then there is nothing to run, but this to watch.
    pod: PodName | None = None  # Then there is nothing to run, but this to bind.
    time_left: float | None = None  # Of its time limit, for the node to enforce with no server.
    is_called_directly: bool = False  # So it must listen where players can reach it.
    image: str = ""  # Pinned to its digest, if Tidecell has pulled it.

    @property
    def label(self) -> str:
        """What stands for its role in a log."""
        return f"r{self.revision}" if self.revision else self.role


@dataclass(slots=True)
class Stop:
    """Answered by `Exited`, even if the attempt is unknown or has yet to be launched."""

    attempt: str
    node: str
    grace: float
    # Set if it has been taking requests: for how long balancers may still send some.
    drain: float | None = None
    own_grace: float = inf  # The most of `grace` that it needs once it has been drained.


@dataclass(slots=True)
class Limit:
    """An attempt's time limit has changed. It is not answered."""

    attempt: str
    node: str
    time_left: float | None


@dataclass(slots=True)
class Fetch:
    """Fill a node's cache of a dataset."""

    node: str
    dataset: Dataset
    keep: tuple[str, ...] = ()  # Other datasets, which the node must not evict to make room.


@dataclass(slots=True)
class CancelFetch:
    """Neither this nor the fetch that it cancels is answered."""

    node: str
    dataset: str


@dataclass(slots=True)
class Pull:
    """Get an image onto a node. It is answered by `Pulled`."""

    node: str
    image: str  # As a document names it.
    pinned: str = ""  # `REPOSITORY@DIGEST`. Without it, whatever that name stands for now.
    image_id: str = ""  # Of the pinned image.

    @property
    def reference(self) -> str:
        return self.pinned or self.image


@dataclass(slots=True)
class RemoveImage:
    """Nothing needs this image any more. It is not answered."""

    node: str
    pinned: str


@dataclass(slots=True)
class Throttle:
    """Hold these attempts to so many CPUs, and lift every other quota on the node."""

    node: str
    quotas: dict[str, float]


Action = Launch | Stop | Limit | Fetch | CancelFetch | Pull | RemoveImage | Throttle
