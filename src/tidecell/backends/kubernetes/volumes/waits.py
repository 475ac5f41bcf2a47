"""What to tell the pods of a gang while its volumes are being bound."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Generic, TypeVar

from tidecell.backends.kubernetes.client.objects import Key

T = TypeVar("T")


class VolumeWaits(Generic[T]):
    """A pod is told of its first claim that is unbound, or else of the gang's first."""

    def __init__(
        self,
        claims_of: Mapping[T, Sequence[Key]],
        unbound: Iterable[Key],
        progress_of: Callable[[Key], str | None],
    ) -> None:
        """`progress_of` gives None for a claim that no longer waits."""
        self._claims_of = claims_of
        self._progress_of = progress_of
        self._progress = dict.fromkeys(unbound, "")  # Of each claim that still waits.
        self._changed = set(self._progress)
        self._untold = list(claims_of)
        self._told_of: dict[Key, list[T]] = {}

    def changed(self, claim: Key) -> None:
        self._changed.add(claim)

    def news(self) -> dict[T, str]:
        """The pods that have something new to hear. It looks only at the claims that changed."""
        pods, self._untold = self._untold, []
        while self._changed:
            claim = self._changed.pop()
            if claim not in self._progress:
                continue
            progress = self._progress_of(claim)
            if progress != self._progress[claim]:
                pods += self._told_of.pop(claim, ())
            if progress:
                self._progress[claim] = progress
            else:
                del self._progress[claim]
        news = {}
        for pod in pods if self._progress else ():
            own = (each for each in self._claims_of[pod] if each in self._progress)
            claim = next(chain(own, self._progress))
            self._told_of.setdefault(claim, []).append(pod)
            news[pod] = self._progress[claim]
        return news
