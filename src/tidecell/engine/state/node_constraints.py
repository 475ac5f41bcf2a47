"""What a platform forbids: nodes that a role may not use, and workloads that may not be evicted.

Only the back end can work these out. They are not stored, since it tells them to each new engine.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tidecell.engine.state.capacity import ANYWHERE, mask_of
from tidecell.engine.state.tallies import Tallies
from tidecell.messages import inputs

if TYPE_CHECKING:
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.workloads import Workload


class NodeConstraint:
    """The nodes that one role may use, and how it spreads, as its platform works them out.

    Workloads share one, so that a change to it reaches them all and keeps their line whole.
    """

    __slots__ = ("barred", "gpu_sets", "quotas", "spared", "spreading", "tallies", "tied", "why")

    def __init__(self, tallies: Tallies) -> None:
        self.tallies = tallies

    def set(self, told: inputs.NodeConstraint) -> None:
        self.barred, self.why, self.tied = told.barred, told.why, told.tied
        self.quotas, self.spreading, self.spared = told.quotas, told.spreading, told.spared
        self.gpu_sets = told.gpu_sets

    def cards_on(self, node: Node, idle: int) -> int:
        """The cards that its replicas could use on the node if those were idle, as a mask."""
        if (sets := self.gpu_sets.get(node.name)) is None:
            return ANYWHERE
        card_of = node.model.card_of
        masks = (mask_of(map(card_of.__getitem__, own)) for own in sets if card_of.keys() >= {*own})
        return sum(mask for mask in masks if not mask & ~idle)

    def spares(self, workload: Workload) -> bool:
        """Whether replicas with this constraint need that workload beside them."""
        pods = (pod.uid for role in (workload.record.guest or {}).values() for pod in role)
        return workload.record.whole in self.spared or not self.spared.isdisjoint(pods)


class NodeConstraints:
    """Every node constraint that the platform has told, and the workloads that still lack one."""

    def __init__(self) -> None:
        self.in_force = False
        self.unknown: dict[Workload, None] = {}  # Those that have yet to be given their terms.
        self.shifted: set[Workload] = set()  # Placing these may have changed a constraint.
        self.numbered: dict[int, NodeConstraint] = {}
        self.tallies = Tallies()

    @property
    def are_stale(self) -> bool:
        """While they are, placing waits, so that nobody overtakes a workload that lacks one."""
        return bool(self.shifted or self.unknown)

    def enforce(self, workloads: Iterable[Workload]) -> None:
        if not self.in_force:
            self.in_force, self.unknown = True, dict.fromkeys(workloads)

    def note_tied(self, workload: Workload) -> None:
        if self.in_force:
            self.shifted.add(workload)

    def ask_again(self, workload: Workload) -> None:
        """Its document has changed, and its terms may follow from that."""
        if self.in_force:
            self.protect(workload, "")
            self.unknown[workload] = None

    def forget(self, workload: Workload) -> None:
        self.unknown.pop(workload, None)
        workload.queue.pool.budgeted.discard(workload)

    def protect(self, workload: Workload, budget: str) -> None:
        if budget or workload.do_not_disrupt:
            workload.queue.pool.budgeted.add(workload)
        else:
            workload.queue.pool.budgeted.discard(workload)
        if budget != workload.budget:
            workload.budget = budget
            for replica in workload.replicas:
                replica.node.stock.stale[replica.node] = None
