"""What each image's name has stood for, and which nodes have those images.

A tag can be moved, so it is looked up anew for work that came after the last look. Work is pinned
to the first answer that was asked for once it had come. That needs nothing stored for each job, and
an array's jobs, a gang's replicas and every later start all get one digest.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace

_PULLING, _COLD = 1, 2


@dataclass(slots=True, frozen=True)
class ImageCopies:
    """One image, and the nodes that have it."""

    image_id: str
    size: int
    nodes: tuple[str, ...] = ()
    unused_since: float | None = None


@dataclass(slots=True, frozen=True)
class PendingPull:
    """A pull that a node has yet to answer."""

    node: str
    image: str  # As a document names it.
    pinned: str  # It is empty if the name is being looked up.
    asked_at: float
    tenant: str  # Of the work that it is for.


@dataclass(slots=True, frozen=True)
class PullFailure:
    """Why a node could not pull an image."""

    cause: str
    until: (
        float | None
    )  # Work in that image is kept off the node till then. None once that is over.


@dataclass(slots=True)
class Images:
    """Nodes are known by name, and images by `REPOSITORY@DIGEST`."""

    # For each name, its answers in order. Each has the last time that it was asked for.
    answers: dict[str, tuple[tuple[float, str], ...]] = field(default_factory=dict)
    copies: dict[str, ImageCopies] = field(default_factory=dict)
    pulls: tuple[PendingPull, ...] = ()
    failures: dict[str, dict[str, PullFailure]] = field(default_factory=dict)  # By name and node.
    review_at: float | None = None  # When unused images are next looked for.
    wake_at: float | None = None  # The soonest of that and the failures' ends.
    no_gpus: dict[str, str] = field(default_factory=dict)  # Why a node gives an image none.

    def copy(self, nodes: Container[str]) -> "Images":
        """With only what concerns these nodes."""
        copies = {
            pinned: replace(each, nodes=tuple(node for node in each.nodes if node in nodes))
            for pinned, each in self.copies.items()
        }
        failures = {
            image: {node: each for node, each in failed.items() if node in nodes}
            for image, failed in self.failures.items()
        }
        pulls = tuple(each for each in self.pulls if each.node in nodes)
        no_gpus = {node: why for node, why in self.no_gpus.items() if node in nodes}
        timers = self.review_at, self.wake_at
        return Images(dict(self.answers), copies, pulls, failures, *timers, no_gpus)

    def pin_of(self, image: str, since: float) -> str:
        """For work that came at that time. It is empty until the name has been looked up."""
        return next((pinned for at, pinned in self.answers.get(image, ()) if at >= since), "")

    def note_answer(self, image: str, asked_at: float, pinned: str) -> None:
        known = self.answers.get(image, ())
        if known and known[-1][0] >= asked_at:
            return  # Another node answered first, and work may have started by that.
        earlier = known[:-1] if known and known[-1][1] == pinned else known
        self.answers[image] = (*earlier, (asked_at, pinned))

    def has(self, node: str, pinned: str) -> bool:
        return pinned in self.copies and node in self.copies[pinned].nodes

    def drop(self, node: str, pinned: str) -> None:
        if copies := self.copies.get(pinned):
            others = tuple(each for each in copies.nodes if each != node)
            self.copies[pinned] = replace(copies, nodes=others)

    def keeps_off(self, node: str, images: Iterable[str], uses_gpus: bool) -> bool:
        if uses_gpus and node in self.no_gpus:
            return True
        failures = (self.failures.get(image, {}).get(node) for image in images)
        return any(each and each.until is not None for each in failures)

    def distance(self, node: str, images: Iterable[str], since: float) -> int:
        """Bytes still to be pulled. A name that is not pinned yet is taken to be as it last was."""
        total = 0
        for image in images:
            known = self.answers.get(image)
            pinned = self.pin_of(image, since) or (known[-1][1] if known else "")
            if not self.has(node, pinned):
                is_pulling = any((each.node, each.image) == (node, image) for each in self.pulls)
                size = self.copies[pinned].size if pinned else 0
                total += (_PULLING if is_pulling else _COLD) * max(1, size)
        return total

    def set_timer(self) -> None:
        ends = (each.until for nodes in self.failures.values() for each in nodes.values())
        self.wake_at = min((at for at in (self.review_at, *ends) if at is not None), default=None)
