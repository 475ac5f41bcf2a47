"""Watching for the first checkpoint of the pods that the server asks about."""

from collections.abc import Sequence
from pathlib import Path
from threading import Thread

from tidecell.messages.agents import HostedPod
from tidecell.node.agent.tree import PodGroup, Tree
from tidecell.node.checkpoints import has_checkpoint


class CheckpointWatcher:
    """It looks in a thread that nothing waits for, since shared storage may hang."""

    def __init__(self, tree: Tree, root: Path | None) -> None:
        self._tree, self._root = tree, root
        self._found: list[str] = []
        self._looking: Thread | None = None

    def found(self, pods: Sequence[HostedPod], groups: dict[str, PodGroup]) -> list[str]:
        """The attempts that had a checkpoint at the last look. It also begins the next."""
        watched = [pod for pod in pods if pod.checkpoints]
        found = [pod.attempt for pod in watched if pod.attempt in self._found]
        if watched and not (self._looking and self._looking.is_alive()):
            self._looking = Thread(target=self._look, args=(watched, groups), daemon=True)
            self._looking.start()
        return found

    def _look(self, pods: list[HostedPod], groups: dict[str, PodGroup]) -> None:
        self._found = [pod.attempt for pod in pods if self._has_one(pod, groups.get(pod.uid))]

    def _has_one(self, pod: HostedPod, group: PodGroup | None) -> bool:
        place = pod.checkpoints
        assert place
        if place.on_node:
            return self._root is not None and has_checkpoint(self._root, place.on_node)
        # Only the pod mounts any other volume, so that is seen through one of its processes.
        containers = self._tree.members(group).values() if group else ()
        roots = (Path(f"/proc/{pids[0]}/root") for pids in containers)
        return any(has_checkpoint(root, place.mount.lstrip("/"), place.since) for root in roots)
