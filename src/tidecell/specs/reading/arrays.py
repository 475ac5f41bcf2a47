"""The indexes of an array: a count, or a list of indexes and ranges with steps."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from tidecell.specs.errors import quote
from tidecell.specs.quantities import parse_count

MAX_ARRAY = 100_000

_PART = re.compile(r"([0-9]+)(?:(?:-|\.\.)([0-9]+)(?::([0-9]+))?)?")
_FORMS = "a count such as 20, or indexes such as 0-99, 1,3,7 or 0-20:5, with %10 for ten at once"


def written(value: object) -> str:
    """The form in which it is stored. A number alone is a count, and a list has indexes."""
    is_list = isinstance(value, list | tuple)
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if is_list or re.search(r"[-,:]|\.\.", text):
        ranges = ranges_in(text)
    else:
        try:
            ranges = [range(parse_count(text))]
        except ValueError:
            raise ValueError(f"{quote(value)} is not {_FORMS}") from None
    if not 0 < sum(map(len, ranges)) <= MAX_ARRAY:
        raise ValueError(f"an array has from 1 to {MAX_ARRAY:,} jobs")
    counts = Counter(index for each in ranges for index in each) if ranges[1:] else {}
    if twice := [index for index, count in counts.items() if count > 1]:
        raise ValueError(f"{quote(value)} has the index {twice[0]} twice")
    return ",".join(
        str(each[0])
        if len(each) == 1 and ranges[1:]
        else f"{each[0]}..{each[-1]}{f':{each.step}' * (each.step > 1)}"
        for each in ranges
    )


def limit_in(text: str) -> int:
    """What follows `%`. The user wrote no `array_limit`, so a fault must name the array."""
    with suppress(ValueError):
        if limit := parse_count(text):
            return limit
    expected = "a whole number greater than or equal to 1"
    raise ValueError(f"array: the limit after % should be {expected}, not {quote(text)}")


@lru_cache(maxsize=64)
def indexes_of(array: str) -> Sequence[int]:
    """In order, from what `written` gave."""
    ranges = ranges_in(array)
    return ranges[0] if len(ranges) == 1 else sorted(index for each in ranges for index in each)


def ranges_in(text: str) -> list[range]:
    ranges = []
    for part in re.sub(r"\s*(,|-|:|\.\.)\s*", r"\1", text.strip()).split(","):
        if not (match := _PART.fullmatch(part)):
            raise ValueError(f"{quote(text)} is not {_FORMS}")
        low, high, step = map(parse_count, (match[1], match[2] or match[1], match[3] or 1))
        if low > high:
            raise ValueError(f"{quote(part)} runs backwards; write {high}..{low}")
        if not step:
            raise ValueError(f"the step of {quote(part)} must be at least 1")
        ranges.append(range(low, high + 1, step))
    return ranges
