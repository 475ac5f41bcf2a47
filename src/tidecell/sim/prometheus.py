"""Reading the answer to a Prometheus range query, as its API or `promtool -o json` gives it."""

import json
from collections import Counter
from datetime import UTC, datetime
from math import isnan
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tidecell.specs import InputError
from tidecell.specs.quantities import MAX_LOAD

MAX_BYTES = 64 * 2**20
_COUNTERS = ("_total", "_count", "_sum", "_bucket")


class _Series(BaseModel):
    metric: dict[str, str]
    values: list[tuple[Annotated[float, Field(ge=0, le=2**33)], float]]


def read_range(path: Path) -> tuple[list[tuple[datetime, float]], int]:
    """The sum of its series at each time, and how many series there are."""
    every, loads = _series_in(path), Counter[float]()
    names = sorted({each.metric.get("__name__", "") for each in every})
    if len(names) > 1:
        raise InputError(f"{path}: it has several metrics, {names[0]} and {names[1]}; query one")
    if names and names[0].endswith(_COUNTERS):
        raise InputError(f"{path}: {names[0]} is a counter; query sum(rate({names[0]}[5m]))")
    for time, load in (pair for each in every for pair in each.values if not isnan(pair[1])):
        if not 0 <= load <= MAX_LOAD:
            raise InputError(f"{path}: {load:g}, at {time:.0f}, is not a load such as 1200 or 0.5")
        loads.update({time: load})
    return [(datetime.fromtimestamp(time, UTC), load) for time, load in loads.items()], len(every)


def _series_in(path: Path) -> list[_Series]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: an answer of Prometheus has at most {MAX_BYTES >> 20} MiB")
        match json.loads(path.read_bytes()):
            case {"status": "error", "error": error}:
                raise InputError(f"{path}: the query failed: {error}")
            case {"data": {"result": found}} | found:
                return TypeAdapter(list[_Series]).validate_python(found)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValidationError, RecursionError):
        raise InputError(f"{path}: it is not the answer to a range query of Prometheus") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"{path}: it is not valid JSON: {error}") from None
