"""YAML text as plain data, within limits, with the line of every value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from tidecell.specs.errors import InputError, quote
from tidecell.specs.reading.faults import Location

MAX_DEPTH = 20
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 32 * 2**20

_INTEGER = re.compile(r"0[0-7]{1,18}|[-+]?(0|[1-9][0-9]{0,18})")
_KINDS = {  # Of plain scalars, as in YAML 1.2.
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), "null"),
    **dict.fromkeys(("true", "True", "TRUE", "false", "False", "FALSE"), "bool"),
}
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


def parse_yaml(data: bytes | str, source: str) -> list[Written]:
    """The documents that are not empty. The parser itself makes text of bytes."""
    raw = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    # Parsing that many could take a minute, so what separates them is counted first.
    if max(raw.count(b"\n"), raw.count(b"\r")) + raw.count(b",") > MAX_VALUES:
        raise InputError(f"{source}: the file has over {MAX_VALUES:,} lines and commas")
    try:
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        return _Reader(source, yaml.parse(raw, loader)).documents()
    except (yaml.YAMLError, ValueError, OverflowError):
        # libyaml is the quick parser, but knows only YAML 1.1, which forbids `[--bind, :80]`.
        return _Reader(source, _events_of_yaml_1_2(raw, source)).documents()


def _events_of_yaml_1_2(raw: bytes, source: str) -> Iterator[Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError
    from ruamel.yaml.reader import ReaderError

    try:
        yield from YAML(typ="safe", pure=True).parse(raw)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        text = raw.decode(errors="replace")
        raise _invalid(text, source, line, str(error.problem or error.context)) from None
    except ReaderError as error:
        if error.encoding != "unicode":
            line = raw.count(b"\n", 0, error.position) + 1
            raise InputError(f"{source}:{line}: this is not UTF-8 text; save it as UTF-8") from None
        text = raw.decode(errors="replace")
        line = text.count("\n", 0, error.position) + 1
        raise _invalid(text, source, line, "there is a control character") from None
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


class _Node(NamedTuple):
    kind: str  # A scalar's tag, or else "seq" or "map".
    value: Any  # A scalar's text, or else a list of nodes. A mapping's keys and values alternate.
    line: int
    is_quoted: bool = False


class _Reader:
    """Turns either parser's events for one file into data, and counts what aliases expand to."""

    def __init__(self, source: str, events: Iterator[Any]) -> None:
        self._written = Written(source)
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._values = self._characters = 0

    def documents(self) -> list[Written]:
        documents = []
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                self._written, self._anchors = Written(self._written.source), {}
                self._written.data = self._value(self._node(next(self._events), 0), ())
                documents += [self._written] * (self._written.data is not None)
        return documents

    def _node(self, event: Any, depth: int) -> _Node:
        """The libraries' own composers recurse without a limit."""
        name, line = type(event).__name__, event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise self._fault(line, f"it nests deeper than {MAX_DEPTH} levels")
        if name == "AliasEvent":
            if event.anchor not in self._anchors:
                raise self._fault(line, f"not valid YAML: undefined alias {quote(event.anchor)}")
            return self._anchors[event.anchor]
        if name == "ScalarEvent":
            kind = "str" if event.style else _KINDS.get(event.value, "plain")
            kind = str(event.tag).rpartition(":")[2] if event.tag else kind
            node = _Node(kind, event.value, line, bool(event.style))
        else:
            node = _Node("map" if name == "MappingStartEvent" else "seq", [], line)
        if event.anchor:
            self._anchors[event.anchor] = node
        if name != "ScalarEvent":
            while not type(event := next(self._events)).__name__.endswith("EndEvent"):
                node.value.append(self._node(event, depth + 1))
        return node

    def _fault(self, line: int, message: str) -> InputError:
        return InputError(f"{self._written.source}:{line}: {message}")

    def _value(self, node: _Node, place: Location) -> Any:
        self._written.lines.setdefault(place, node.line)
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._written.fault(
                (), f"with its aliases the file has over {MAX_VALUES:,} values"
            )
        if len(place) > MAX_DEPTH:
            raise self._written.fault(place, f"it nests deeper than {MAX_DEPTH} levels")
        if not isinstance(node.value, str):
            if node.kind == "map":
                return self._mapping(node, place)
            return [self._value(item, (*place, i)) for i, item in enumerate(node.value)]
        text = self._text(node)
        # Kubernetes tells 80 from "80", and reads 0644 as octal.
        if node.kind == "bool" and _is_typed(place):
            return text.lower() == "true"
        if node.kind in ("plain", "int") and _INTEGER.fullmatch(text) and _is_typed(place):
            return int(text, 8 if text[0] == "0" else 10)
        return None if node.kind == "null" else text

    def _text(self, node: _Node) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            most = f"{MAX_CHARACTERS // 2**20} MiB"
            raise self._written.fault((), f"with its aliases the file has over {most} of text")
        return str(node.value)

    def _mapping(self, node: _Node, place: Location) -> dict[str, Any]:
        fault = self._written.fault
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value in zip(node.value[::2], node.value[1::2], strict=True):
            if not isinstance(key_node.value, str):
                raise fault(place, "a key must be plain text; quote values that hold { or [")
            key = self._text(key_node)
            inner = (*place, key)
            self._written.lines[inner] = key_node.line
            if "\xa0" in key and not key_node.is_quoted:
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
        return merged | own
