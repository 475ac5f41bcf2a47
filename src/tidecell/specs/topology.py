"""What a node type takes from its GPUs: levels from their links, and names."""

import re
from collections.abc import Callable, Sequence
from enum import IntEnum

Cells = tuple[tuple[int, ...], ...]
Together = Callable[[int, int], bool]


class Path(IntEnum):
    """The way between two devices over PCIe, nearest first, as nvidia-smi names it."""

    PIX = 10
    PXB = 20
    PHB = 30
    NODE = 40
    SYS = 50


_BRANDS = {"NVIDIA", "GEFORCE", "TESLA", "QUADRO"}
_FARTHEST = {"numa": Path.NODE, "switch": Path.PXB, "host_bridge": Path.PHB, "bridge": Path.PIX}


def levels_of(
    path: Callable[[int, int], int], nvlink: Together, near_cpus: Sequence[object]
) -> dict[str, Cells]:
    """Each way of splitting the GPUs into equal groups, smallest first.

    Of two that are the same, or that do not nest, the one that matters more to speed is kept.
    `near_cpus` has each GPU's CPU affinity, or None if that is not known.
    """

    def within(farthest: Path) -> Together:
        return lambda one, other: path(one, other) <= farthest

    def share_cpus(one: int, other: int) -> bool:
        return near_cpus[one] is not None and near_cpus[one] == near_cpus[other]

    gpus, found = len(near_cpus), dict[str, Cells]()
    levels = {"nvlink": nvlink} | {n: within(p) for n, p in _FARTHEST.items()}
    for name, together in levels.items():
        cells = _even_groups(gpus, together)
        if name == "numa" and not cells:
            # On some machines every link reads SYS, though the cards are near different CPUs.
            cells = _even_groups(gpus, share_cpus)
        if cells and all(_nest(cells, other) for other in found.values()):
            found[name] = cells
    return dict(sorted(found.items(), key=lambda level: len(level[1][0])))


def short_model(name: str) -> str:
    """`A100` for `NVIDIA A100-SXM4-80GB`, and `RTX4090` for `NVIDIA GeForce RTX 4090`."""
    words = [word for word in re.findall(r"[A-Za-z0-9]+", name) if word.upper() not in _BRANDS]
    numbered = next((i for i, word in enumerate(words) if re.search("[0-9]", word)), len(words))
    return "".join(words[: numbered + 1]) + "Ti" * ("Ti" in words[numbered + 1 :])


def mig_resource(profile: str) -> str:
    """The custom resource that counts MIG instances of a profile, such as `1g.10gb`."""
    return f"mig-{profile.replace('+', '.')}"


def is_mig(resource: str) -> bool:
    return resource.startswith("mig-")


def _even_groups(gpus: int, together: Together) -> Cells | None:
    every = range(gpus)
    cells = {tuple(b for b in every if a == b or together(a, b)) for a in every}
    sizes = set(map(len, cells))
    even = len(sizes) == 1 and 1 < len(cells) < gpus == len(cells) * sizes.pop()
    return tuple(sorted(cells)) if even else None


def _nest(one: Cells, other: Cells) -> bool:
    large, small = sorted((one, other), key=len)
    return one != other and all(any(set(s) <= set(each) for each in large) for s in small)
