"""Which of pytest's workers gets which file."""

from xdist.scheduler import LoadFileScheduling

_ON_RAY = "tests/ray/cluster/"


class Dealer(LoadFileScheduling):
    """Half of the workers take the files of tests/kubernetes first, and the rest take them last.

    Those tests mostly wait, so they go well beside the ones that compute. Each worker that takes
    any starts a control plane.
    """

    def _split_scope(self, nodeid):
        """The files that share a Ray cluster go together."""
        return _ON_RAY if nodeid.startswith(_ON_RAY) else super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        wants_kubernetes = self.nodes.index(node) < len(self.nodes) // 2
        for file in self.workqueue:
            if file.startswith("tests/kubernetes/") == wants_kubernetes:
                self.workqueue.move_to_end(file, last=False)
                break
        super()._assign_work_unit(node)
