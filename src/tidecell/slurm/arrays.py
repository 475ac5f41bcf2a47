"""Slurm's lists of array indexes. Unlike in a native job, a number alone is an index."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise

from tidecell.specs.errors import quote
from tidecell.specs.reading.arrays import MAX_ARRAY, ranges_in


def parse_array(text: str) -> tuple[list[int], int | None]:
    """The indexes in order, and how many may run at once."""
    match = re.fullmatch(r"\[?([0-9,:\s-]+?)\]?(?:%([0-9]{1,9}))?\]?", text.strip())
    if not match:
        raise ValueError(f"{quote(text)} is not a list such as 0-99, 1,3,7 or 0-20:5%2")
    ranges = ranges_in(match[1])
    if sum(map(len, ranges)) > MAX_ARRAY:
        raise ValueError(f"an array has at most {MAX_ARRAY:,} jobs")
    return sorted({index for each in ranges for index in each}), int(match[2] or 0) or None


def format_indexes(indexes: Iterable[int]) -> str:
    parts = []
    for _, run in groupby(enumerate(sorted(indexes)), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def step_of(indexes: list[int]) -> int:
    steps = {later - earlier for earlier, later in pairwise(indexes)}
    return steps.pop() if len(steps) == 1 else 1


def as_native(indexes: list[int]) -> str:
    step = step_of(indexes)
    is_even = len(indexes) == (indexes[-1] - indexes[0]) // step + 1
    return f"{indexes[0]}-{indexes[-1]}:{step}" if is_even else format_indexes(indexes)
