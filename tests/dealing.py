"""Which of pytest's workers gets which file."""

from xdist.scheduler import LoadFileScheduling


class Dealer(LoadFileScheduling):
    """Half of the workers take the files of tests/kubernetes first, and the rest take them last.

    Those tests mostly wait, so they go well beside the ones that compute. Each worker that takes
    any starts a control plane.
    """

    def _assign_work_unit(self, node):
        wants_kubernetes = self.nodes.index(node) < len(self.nodes) // 2
        for file in self.workqueue:
            if file.startswith("tests/kubernetes/") == wants_kubernetes:
                self.workqueue.move_to_end(file, last=False)
                break
        super()._assign_work_unit(node)
