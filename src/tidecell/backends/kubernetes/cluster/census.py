"""Finding the pods that a term selects, and the terms that select a pod, without trying all."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.client.selectors import Term

Where = Counter[str]  # How many are on each node.
_Label = tuple[str, str]


class TermIndex:
    """Affinity terms, indexed by the labels that they require."""

    def __init__(self, terms: Iterable[Term] = ()) -> None:
        self._by_label: dict[_Label | None, list[Term]] = {}
        for term in terms:
            self.add(term)

    def add(self, term: Term) -> None:
        # A label that all of a chart's pods have would say little, so it takes the rarest.
        choices: list[list[_Label | None]] = [[*each] for each in _choices_of(term)] or [[None]]
        for label in min(choices, key=lambda each: len(self._by_label.get(each[0], ()))):
            self._by_label.setdefault(label, []).append(term)

    def near(self, pod: Pod) -> Iterator[Term]:
        """The terms that may select it."""
        for label in (None, *pod.metadata.labels.items()) if self._by_label else ():
            yield from self._by_label.get(label, ())


class Census:
    """Where the pods of each term are, for the terms that have been asked about."""

    def __init__(self, selects: Callable[[Term, Pod], bool]) -> None:
        self._selects = selects
        self._pods: dict[str, tuple[str, Pod]] = {}  # With its node, by name.
        self._labelled: dict[_Label, set[str]] = {}
        self._counted: dict[Term, Where] = {}
        self._index = TermIndex()

    @property
    def terms(self) -> Collection[Term]:
        return self._counted

    def where(self, term: Term) -> Where:
        if term not in self._counted:
            choices = ([self._labelled.get(x, ()) for x in each] for each in _choices_of(term))
            groups = min(choices, key=lambda each: sum(map(len, each)), default=[self._pods])
            pods = (self._pods[name] for group in groups for name in group)
            self._counted[term] = Counter(node for node, pod in pods if self._selects(term, pod))
            self._index.add(term)
        return self._counted[term]

    def keep(self, terms: Collection[Term]) -> None:
        self._counted = {term: where for term, where in self._counted.items() if term in terms}
        self._index = TermIndex(self._counted)

    def add(self, name: str, node: str, pod: Pod) -> list[Term]:
        """Returns the terms whose counts have changed."""
        self._pods[name] = node, pod
        for label in pod.metadata.labels.items():
            self._labelled.setdefault(label, set()).add(name)
        return self._count(node, pod, 1)

    def remove(self, name: str) -> list[Term]:
        """Returns the terms whose counts have changed."""
        node, pod = self._pods.pop(name)
        for label in pod.metadata.labels.items():
            self._labelled[label].remove(name)
            if not self._labelled[label]:
                del self._labelled[label]
        return self._count(node, pod, -1)

    def _count(self, node: str, pod: Pod, change: int) -> list[Term]:
        terms = [term for term in self._index.near(pod) if self._selects(term, pod)]
        for term in terms:
            add_to(self._counted[term], node, change)
        return terms


def add_to(where: Where, node: str, change: int) -> None:
    where[node] += change
    if not where[node]:
        del where[node]


def _choices_of(term: Term) -> list[list[_Label]]:
    """Lists of labels. A pod that the term selects has one label of each list."""
    wanted = (each for each in term.selector or () if each.operator == "In" and each.values)
    return [[(each.key, value) for value in dict.fromkeys(each.values)] for each in wanted]
