"""Pydantic's errors, in words for whoever wrote the document."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from tidecell.specs.errors import quote

Location = tuple[str | int, ...]


def first_fault(error: ValidationError, data: Any) -> tuple[Location, str]:
    """The place in `data` of the most telling fault, and a sentence about it."""
    faults = [(_existing(fault["loc"], data), fault) for fault in error.errors()]
    # A union reports one fault for each alternative; the deepest is the one that was meant.
    rivals = [each for each in faults if each[0][: len(faults[0][0])] == faults[0][0]]
    place, fault = max(rivals, key=lambda each: (len(each[0]), each[1]["type"] == "unknown_key"))
    prefix = ".".join(map(str, place)) + ": " if place else ""
    if fault["type"] == "unknown_key":
        return (*place, fault["ctx"]["key"]), prefix + fault["msg"]
    if fault["type"] == "missing":
        return place, f"{prefix}{fault['loc'][-1]!r} is required"
    if fault["type"] == "too_long":
        return place, f"{prefix}there are at most {fault['ctx']['max_length']:,}"
    if fault["type"] == "value_error":
        return place, prefix + fault["msg"].removeprefix("Value error, ")
    if fault["input"] is None:
        return place, f"{prefix}it is null; give it a value, or remove it"
    expected = fault["msg"].replace("Input should be", "should be").split(", unable")[0]
    if fault["type"] in ("model_type", "dict_type"):
        expected = "should be a mapping of keys to values"
    return place, f"{prefix}{quote(fault['input'])} {expected.replace('tuple', 'list')}"


def _existing(location: Sequence[str | int], data: Any) -> Location:
    """Drop the parts of pydantic's location that are its own labels, not the user's keys."""
    kept: list[str | int] = []
    for part in location:
        in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if in_list or (isinstance(data, dict) and part in data):
            kept.append(part)
            data = data[part]
    return tuple(kept)
