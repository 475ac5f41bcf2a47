"""YAML text as plain data, within limits, with the line of every value."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.reader import ReaderError

from tidecell.specs.errors import InputError, quote
from tidecell.specs.faults import Location

MAX_DEPTH = 20
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 32 * 2**20

_INTEGER = re.compile(r"0[0-7]{1,18}|[-+]?(0|[1-9][0-9]{0,18})")
_NO_BREAK_SPACE = re.compile(r"\s*\xa0|[\s\w-]*:\xa0")
_PLAIN_SPACES = "there is a no-break space, as in text copied from a page; type a plain one"
_FENCE = re.compile(r"\s*```")


@dataclass(slots=True)
class Written:
    """One document. Its scalars stay text, so `007` and `1.10` keep their digits."""

    source: str
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def where(self, place: Location = ()) -> str:
        while place not in self.lines:
            place = place[:-1]
        return f"{self.source}:{self.lines[place]}"

    def fault(self, place: Location, message: str) -> InputError:
        return InputError(f"{self.where(place)}: {message}")


def parse_yaml(text: str, source: str) -> Iterator[Written]:
    """The documents that are not empty."""
    # Parsing that many would take a minute, so what separates them is counted first.
    if max(text.count("\n"), text.count("\r")) + text.count(",") > MAX_VALUES:
        raise InputError(f"{source}: the file has over {MAX_VALUES:,} lines and commas")
    reader = _Reader(source)
    for node in _compose(text, source):
        if (written := reader.read(node)).data is not None:
            yield written


def _compose(text: str, source: str) -> Iterator[Any]:
    nodes = YAML(typ="safe", pure=True).compose_all(text)
    try:
        while True:
            with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):
                node = next(nodes, None)
            if node is None:
                return
            yield node
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        raise _invalid(text, source, line, str(error.problem or error.context)) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _invalid(text, source, line, "there is a control character") from None
    except RecursionError:
        raise InputError(f"{source}: it nests deeper than {MAX_DEPTH} levels") from None
    # ruamel lets these out for an unknown %YAML version, and for an escape beyond Unicode.
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"{source}: not valid YAML: {problem}") from None


def _invalid(text: str, source: str, line: int, problem: str) -> InputError:
    if "\\t" in problem:
        problem = "there is a tab; YAML is indented with spaces"
    # What was pasted from a page is often noticed only a line later.
    for number, written in enumerate(text.split("\n")[max(0, line - 2) : line], max(1, line - 1)):
        if _NO_BREAK_SPACE.match(written):
            line, problem = number, _PLAIN_SPACES
        elif _FENCE.match(written):
            line, problem = number, "remove the ``` lines around it"
    return InputError(f"{source}:{line}: not valid YAML: {problem}")


def _is_typed(place: Location) -> bool:
    keys = [key for key in place if key != "<<" and isinstance(key, str)]
    return (
        keys[:1] == ["pod"]
        or keys[:2] in (["runtime_env", "config"], ["defaults", "pod"])
        or keys[:3:2] == ["roles", "pod"]
    )


class _Reader:
    """Turns the nodes of one file into data, and counts what its aliases expand to."""

    def __init__(self, source: str) -> None:
        self._written = Written(source)
        self._values = self._characters = 0

    def read(self, node: Any) -> Written:
        self._written = Written(self._written.source)
        self._written.data = self._value(node, ())
        return self._written

    def _value(self, node: Any, place: Location) -> Any:
        self._written.lines.setdefault(place, node.start_mark.line + 1)
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._written.fault(
                (), f"with its aliases the file has over {MAX_VALUES:,} values"
            )
        if len(place) > MAX_DEPTH:
            raise self._written.fault(place, f"it nests deeper than {MAX_DEPTH} levels")
        if isinstance(node, SequenceNode):
            return [self._value(item, (*place, i)) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, place)
        text, kind = self._text(node), str(node.tag).rpartition(":")[2]
        # Kubernetes tells 80 from "80", and reads 0644 as octal.
        if kind == "bool" and _is_typed(place):
            return text.lower() == "true"
        if kind == "int" and _is_typed(place) and _INTEGER.fullmatch(text):
            return int(text, 8 if text[0] == "0" else 10)
        return None if kind == "null" else text

    def _text(self, node: ScalarNode) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            most = f"{MAX_CHARACTERS // 2**20} MiB"
            raise self._written.fault((), f"with its aliases the file has over {most} of text")
        return str(node.value)

    def _mapping(self, node: MappingNode, place: Location) -> dict[str, Any]:
        fault = self._written.fault
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value in node.value:
            if not isinstance(key_node, ScalarNode):
                raise fault(place, "a key must be plain text; quote values that hold { or [")
            key = self._text(key_node)
            inner = (*place, key)
            self._written.lines[inner] = key_node.start_mark.line + 1
            if "\xa0" in key and not key_node.style:
                raise fault(inner, _PLAIN_SPACES)
            if key in own:
                hint = "; is a --- missing between documents?" if inner == ("kind",) else ""
                raise fault(inner, f"key {quote(key)} is given twice{hint}")
            own[key] = self._value(value, inner)
        bases = own.pop("<<", [])
        for base in reversed(bases) if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise fault((*place, "<<"), "only a mapping can be merged with <<")
            merged |= base
        # A key with nothing after it takes its default, but an event's service is more than that.
        keeps = place == ("services",)
        return {key: value for key, value in (merged | own).items() if keeps or value is not None}
