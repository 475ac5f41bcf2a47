"""A node type as the engine counts it: its levels of cells, and what a request takes of it.

A GPU is known here by its *card*, a position chosen so that every cell is an aligned run of
cards. A set of cards is a bit mask. Where GPUs are time-sliced or are MIG instances, each slice is
placed as a card, and counts as its part of a physical one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

from tidecell.engine.state.capacity import Cards, CellKind, Demand, shared_demand
from tidecell.engine.state.requests import WHOLE, Request
from tidecell.specs import NodeType
from tidecell.specs.hardware import PODS
from tidecell.specs.quantities import thousandths

_MAX_REMEMBERED = 2**16

_Groups = dict[str, list[tuple[int, ...]]]


class Model:
    """A node type in the engine's units, with a `CellKind` for each of its levels."""

    def __init__(self, spec: NodeType) -> None:
        self.name = spec.name
        replicas = spec.time_slices.get("gpu", 1)
        self.gpus = spec.gpu * replicas
        self.speed = spec.speed
        self.gpu_model = spec.gpu_model.lower()
        self.capacity = {
            "cpu": thousandths(spec.cpu),
            "memory": spec.memory,
            "disk": spec.disk,
            "bandwidth": spec.bandwidth,
            **spec.custom,
        }
        least = spec.least.amounts()
        self.least = {name: min(n, least.get(name, n)) for name, n in self.capacity.items()}
        self._part, self.card_memory = spec.slice_of("gpu") or (Fraction(1), 0)
        self.card_size = max(1, int(self._part * WHOLE))  # In thousandths of a physical card.
        # The custom resources that are slices: each one's position, size and GPU memory.
        self._slices = [
            (position, max(1, int(found[0] * WHOLE)), found[1])
            for position, name in enumerate(self.capacity)
            if name in spec.custom and (found := spec.slice_of(name))
        ]
        self.time_sliced = {name for name, count in spec.time_slices.items() if count > 1}
        groups = _in_slices(spec.groups(), spec.gpu, replicas)
        self.gpu_at = _card_order(self.gpus, list(groups.values()))
        self._is_in_order = list(self.gpu_at) == list(range(self.gpus))
        self.card_of = {gpu: card for card, gpu in enumerate(self.gpu_at)}
        named = {name: len(cells[0]) for name, cells in groups.items()}
        self.level_sizes = ({"gpu": 1} if spec.gpu else {}) | named | {"node": self.gpus}
        self.sizes = tuple(sorted(set(self.level_sizes.values())))
        names = {size: name for name, size in self.level_sizes.items()}
        self.kinds = tuple(
            CellKind(self, level, names[size], size) for level, size in enumerate(self.sizes)
        )
        self.whole = self.kinds[-1]
        self._demands: dict[Request, Demand | None] = {}
        self._free_cells: dict[int, tuple[tuple[int, int], ...]] = {}

    def kind_named(self, level: str) -> CellKind | None:
        size = self.level_sizes.get(level)
        return None if size is None else self.kinds[self.sizes.index(size)]

    def demand(self, request: Request) -> Demand | None:
        """What the request takes of such a node, or None if this is the wrong hardware."""
        try:
            return self._demands[request]
        except KeyError:
            if len(self._demands) > _MAX_REMEMBERED:
                self._demands.clear()
            demand = self._demands[request] = self._work_out(request)
            return demand

    def gpus_at(self, cards: Cards) -> tuple[int, ...]:
        """The indexes by which the node knows those cards."""
        return cards if self._is_in_order else tuple([self.gpu_at[card] for card in cards])

    def usage(self, demand: Demand) -> dict[str, int]:
        """A demand by resource name, as limits count it."""
        on_cards = {"gpu": demand.counted, "gpu_memory": self.gpu_memory_in(demand)}
        return on_cards | dict(zip(self.capacity, demand.amounts, strict=True))

    def gpu_in(self, demand: Demand) -> int:
        """The physical cards that it takes, in thousandths."""
        gpu = demand.gpu * self.card_size // WHOLE
        return gpu + self.gpu_in_slices(demand.amounts) if self._slices else gpu

    def gpu_in_slices(self, amounts: Sequence[int]) -> int:
        return sum(amounts[at] * size for at, size, _ in self._slices) if self._slices else 0

    def gpu_memory_in(self, demand: Demand) -> int:
        total = demand.cards * demand.card_memory
        for position, _, memory in self._slices:
            total += demand.amounts[position] * memory
        return total

    def physical(self, gpus: Iterable[int]) -> tuple[int, ...]:
        """The physical cards that stand for some GPUs, where those are slices."""
        if self.card_size == WHOLE:
            return tuple(gpus)
        return tuple(dict.fromkeys(int(gpu * self._part) for gpu in gpus))

    def gives_time_slices(self, request: Request) -> bool:
        asked = ["gpu"] * bool(request.gpu) + [name for name, _ in request.others]
        return not self.time_sliced.isdisjoint(asked)

    def free_cells(self, taken: int) -> tuple[tuple[int, int], ...]:
        """The level and first card of each largest cell that has none of the `taken` cards."""
        found = self._free_cells.get(taken)
        if found is None:
            cells, covered = [], taken
            for kind in reversed(self.kinds):
                for offset in range(0, self.whole.width, kind.width):
                    if not covered & kind.mask << offset:
                        cells.append((kind.level, offset))
                        covered |= kind.mask << offset
            found = self._free_cells[taken] = tuple(cells)
        return found

    def _work_out(self, request: Request) -> Demand | None:
        if request.models and self.gpu_model not in request.models:
            return None
        others = dict(request.others)
        if request.gpu > self.gpus * WHOLE or not others.keys() <= self.capacity.keys():
            return None
        if 0 < request.gpu < WHOLE and self.card_size < WHOLE:
            return None  # A slice is not divided again.

        def portion(name: str) -> int:
            return self.least[name] * request.gpu // (self.gpus * WHOLE) if request.gpu else 0

        cpu = portion("cpu") if request.gpu else min(WHOLE, self.capacity["cpu"])
        others["cpu"] = cpu if request.cpu is None else request.cpu
        others["memory"] = portion("memory") if request.memory is None else request.memory
        others.setdefault(PODS, 1)
        share = min(request.gpu, WHOLE)
        card_memory = request.gpu_memory
        if card_memory is None:
            card_memory = self.card_memory * share // WHOLE
        amounts = tuple(others.get(name, 0) for name in self.capacity)
        cards = -(-request.gpu // WHOLE)
        fills = card_memory * WHOLE // self.card_memory if self.card_memory else 0
        counted = cards * max(share, min(fills, WHOLE)) * self.card_size // WHOLE
        counted += self.gpu_in_slices(amounts)
        return shared_demand(cards, share, card_memory, request.sharer, amounts, counted)


def _in_slices(groups: _Groups, gpus: int, replicas: int) -> _Groups:
    """The levels of a node whose GPUs each have so many replicas. A `gpu` cell is still a GPU."""
    if replicas == 1 or not gpus:
        return groups
    every = {"slice": [], "gpu": [(gpu,) for gpu in range(gpus)]} | groups
    found = {
        name: [tuple(gpu * replicas + i for gpu in cell for i in range(replicas)) for cell in cells]
        for name, cells in every.items()
    }
    return found | {"slice": [(card,) for card in range(gpus * replicas)]}


def _card_order(gpus: int, levels: list[list[tuple[int, ...]]]) -> tuple[int, ...]:
    paths: dict[int, list[int]] = defaultdict(list)
    for cells in reversed(levels):
        for cell in cells:
            for gpu in cell:
                paths[gpu].append(min(cell))
    return tuple(sorted(range(gpus), key=lambda gpu: paths[gpu]))
