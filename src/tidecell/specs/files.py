"""Reading YAML files into documents, with the file and line of every fault."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tidecell.specs.calendar import Event
from tidecell.specs.configuration import AnyDocument, Declaration, Runnable
from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.faults import Location, first_fault
from tidecell.specs.jobs import Job
from tidecell.specs.services import Function, Service

MAX_FILE_BYTES = 8 * 2**20
MAX_VALUES = 1_000_000
MAX_DEPTH = 20

KINDS: dict[str, type[AnyDocument]] = {model.__name__: model for model in get_args(AnyDocument)}


@dataclass(slots=True)
class Documents:
    """The documents of some files, in order, and where each was written."""

    items: list[AnyDocument] = field(default_factory=list)
    origins: dict[tuple[str, str], str] = field(default_factory=dict)

    @property
    def declarations(self) -> list[Declaration]:
        return [item for item in self.items if isinstance(item, Declaration)]

    @property
    def jobs(self) -> list[Job]:
        return [item for item in self.items if isinstance(item, Job)]

    @property
    def services(self) -> list[Service | Function]:
        return [item for item in self.items if isinstance(item, Service | Function)]

    @property
    def events(self) -> list[Event]:
        return [item for item in self.items if isinstance(item, Event)]

    def locate(self, error: InputError) -> InputError:
        """The error with the file and line of the document that it is about, if known."""
        origin = self.origins.get(error.subject) if error.subject else None
        return InputError(f"{origin}: {error}") if origin else error


def read_documents(paths: Iterable[Path]) -> Documents:
    """Read files, and the YAML files directly in folders. A `workdir` becomes absolute."""
    documents = Documents()
    for path in paths:
        files = [path]
        if path.is_dir():
            found = sorted(path.iterdir())
            files = [f for f in found if f.suffix.lower() in (".yaml", ".yml") and f.name[0] != "."]
            if not files:
                raise InputError(f"{path}: this folder has no .yaml file")
        for file in files:
            read = parse_documents(read_text(file, MAX_FILE_BYTES), str(file))
            documents.items += [_anchored(item, file.parent) for item in read.items]
            documents.origins |= read.origins
    return documents


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise InputError(f"{path}: the file is larger than {max_bytes // 2**20} MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None


def parse_documents(text: str, source: str = "<text>") -> Documents:
    documents, reader = Documents(), _Reader(source)
    for node in _compose(text, source):
        reader.lines = {}
        data = reader.value(node, ())
        if data is not None:
            document = reader.document(data)
            documents.items.append(document)
            documents.origins[document.kind, document.name] = reader.where(())
    if not documents.items:
        raise InputError(f"{source}: there are no documents in it")
    return documents


def _anchored(document: AnyDocument, folder: Path) -> AnyDocument:
    # With an image, it is a folder of that.
    if not isinstance(document, Runnable) or document.has_image:
        return document
    workdir = Path(document.workdir or ".")
    if workdir.parts[:1] == ("~",):
        workdir = workdir.expanduser()
    return document.model_copy(update={"workdir": str((folder / workdir).resolve())})


def _is_typed(place: Location) -> bool:
    keys = [key for key in place if key != "<<" and isinstance(key, str)]
    return (
        keys[:1] == ["pod"]
        or keys[:2] in (["runtime_env", "config"], ["defaults", "pod"])
        or keys[:3:2] == ["roles", "pod"]
    )


def _compose(text: str, source: str) -> Iterator[Any]:
    try:
        yield from YAML(typ="safe", pure=True).compose_all(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem or error.context)
        if "\\t" in problem:
            problem = "there is a tab; YAML is indented with spaces"
        raise InputError(f"{source}:{mark.line + 1}: not valid YAML: {problem}") from None
    except YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{source}: it nests deeper than {MAX_DEPTH} levels") from None


class _Reader:
    """Turns YAML nodes into data. Scalars stay text, so `007` and `1.10` keep their digits."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: dict[Location, int] = {}
        self.values = 0

    def where(self, place: Location) -> str:
        while place not in self.lines:
            place = place[:-1]
        return f"{self.source}:{self.lines[place]}"

    def fault(self, place: Location, message: str) -> InputError:
        return InputError(f"{self.where(place)}: {message}")

    def document(self, data: Any) -> AnyDocument:
        if not isinstance(data, dict):
            raise self.fault((), "a document is a mapping that starts with `kind:`")
        if "kind" not in data:
            raise self.fault((), f"'kind' is required{suggest('', KINDS)}")
        kind = next((k for k in KINDS if k.lower() == str(data["kind"]).lower()), None)
        if kind is None:
            hint = suggest(str(data["kind"]), KINDS)
            raise self.fault(("kind",), f"unknown kind {quote(data['kind'])}{hint}")
        try:
            return KINDS[kind].model_validate(data | {"kind": kind})
        except ValidationError as error:
            raise self.fault(*first_fault(error, data)) from None

    def value(self, node: Any, place: Location) -> Any:
        self.lines.setdefault(place, node.start_mark.line + 1)
        self.values += 1
        if self.values > MAX_VALUES:
            raise self.fault((), f"with its aliases the file has over {MAX_VALUES:,} values")
        if len(place) > MAX_DEPTH:
            raise self.fault(place, f"it nests deeper than {MAX_DEPTH} levels")
        if isinstance(node, SequenceNode):
            return [self.value(item, (*place, i)) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self.mapping(node, place)
        kind = str(node.tag).rpartition(":")[2]
        if _is_typed(place):
            # Kubernetes tells 80 from "80", and reads 0644 as octal.
            if kind == "bool":
                return node.value.lower() == "true"
            if kind == "int" and re.fullmatch(
                r"0[0-7]{1,18}|[-+]?(0|[1-9][0-9]{0,18})", node.value
            ):
                return int(node.value, 8 if node.value[0] == "0" else 10)
        return None if kind == "null" else node.value

    def mapping(self, node: MappingNode, place: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self.fault(place, "a key must be plain text; quote values that hold { or [")
            inner = (*place, key.value)
            self.lines[inner] = key.start_mark.line + 1
            if key.value in own:
                hint = "; is a --- missing between documents?" if inner == ("kind",) else ""
                raise self.fault(inner, f"key {key.value!r} is given twice{hint}")
            own[key.value] = self.value(value, inner)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self.fault((*place, "<<"), "only a mapping can be merged with <<")
            merged = base | merged
        # A key with nothing after it takes its default, but an event's service is more than that.
        keeps = place == ("services",)
        return {key: value for key, value in (merged | own).items() if keeps or value is not None}
