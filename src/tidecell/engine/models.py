"""A node type as the engine counts it: its levels of cells, and what a request takes of it.

A GPU is known here by its *card*, a position chosen so that every cell is an aligned run of
cards. A set of cards is a bit mask.
"""

from collections import defaultdict

from tidecell.engine.rooms import CellKind, Demand, shared_demand
from tidecell.engine.shapes import WHOLE, Request
from tidecell.specs import NodeType
from tidecell.specs.hardware import PODS
from tidecell.specs.quantities import thousandths

_MAX_REMEMBERED = 2**16


class Model:
    def __init__(self, spec: NodeType) -> None:
        self.name = spec.name
        self.gpus = spec.gpu
        self.speed = spec.speed
        self.gpu_model = spec.gpu_model.lower()
        self.card_memory = spec.gpu_memory
        self.capacity = {
            "cpu": thousandths(spec.cpu),
            "memory": spec.memory,
            "disk": spec.disk,
            "bandwidth": spec.bandwidth,
            **spec.custom,
        }
        groups = spec.groups()
        self.gpu_at = _card_order(spec.gpu, list(groups.values()))
        self.card_of = {gpu: card for card, gpu in enumerate(self.gpu_at)}
        named = {name: len(cells[0]) for name, cells in groups.items()}
        self.level_sizes = ({"gpu": 1} if spec.gpu else {}) | named | {"node": spec.gpu}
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

    def usage(self, demand: Demand) -> dict[str, int]:
        """A demand by resource name, as limits count it."""
        on_cards = {"gpu": demand.gpu, "gpu_memory": demand.cards * demand.card_memory}
        return on_cards | dict(zip(self.capacity, demand.amounts, strict=True))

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

        def portion(name: str) -> int:
            return self.capacity[name] * request.gpu // (self.gpus * WHOLE) if request.gpu else 0

        cpu = portion("cpu") if request.gpu else min(WHOLE, self.capacity["cpu"])
        others["cpu"] = cpu if request.cpu is None else request.cpu
        others["memory"] = portion("memory") if request.memory is None else request.memory
        others.setdefault(PODS, 1)
        share = min(request.gpu, WHOLE)
        card_memory = request.gpu_memory
        if card_memory is None:
            card_memory = self.card_memory * share // WHOLE
        amounts = tuple(others.get(name, 0) for name in self.capacity)
        return shared_demand(-(-request.gpu // WHOLE), share, card_memory, request.sharer, amounts)


def _card_order(gpus: int, levels: list[list[tuple[int, ...]]]) -> tuple[int, ...]:
    paths: dict[int, list[int]] = defaultdict(list)
    for cells in reversed(levels):
        for cell in cells:
            for gpu in cell:
                paths[gpu].append(min(cell))
    return tuple(sorted(range(gpus), key=lambda gpu: paths[gpu]))
