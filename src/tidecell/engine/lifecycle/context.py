"""The one argument that every lifecycle and scheduling step takes."""

from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.workloads import Workload


class Context:
    """The cluster's state, the work left for the next decision, and what to tell the driver."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster = cluster
        self.now = now
        self.dirty = Dirty()
        self.outbox = Outbox(now)
        self.dependents: dict[int, list[Workload]] = {}  # By the id of the job that they run after.
        self.draining: dict[Node, None] = {}

    def advance(self, now: float) -> None:
        """The outbox has the time too, to put on its events."""
        self.now = self.outbox.now = now
