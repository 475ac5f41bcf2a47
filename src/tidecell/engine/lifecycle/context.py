"""The one argument that every lifecycle and scheduling step takes."""

from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.workloads import Workload
from tidecell.messages.health import NodeHistory


class Context:
    """The cluster's state, the work left for the next decision, and what to tell the driver."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster = cluster
        self.now = now
        self.dirty = Dirty()
        self.outbox = Outbox(now)
        self.dependents: dict[int, list[Workload]] = {}  # By the id of the job that they run after.
        self.draining: dict[Node, None] = {}
        self.limited_in_silence: dict[Workload, None] = {}  # Jobs with a `max_silence`, in a run.
        self.histories: dict[str, NodeHistory] = {}  # Also of some nodes that have left.
        self.suspects: dict[str, set[Node]] = {}  # By the subject of a suspicion.
        self.overruled: set[Node] = set()  # They failed their check, and the breaker keeps them.

    def advance(self, now: float) -> None:
        """The outbox has the time too, to put on its events."""
        self.now = self.outbox.now = now
