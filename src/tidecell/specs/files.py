"""Reading YAML files into documents, with the file and line of every fault."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from tidecell.specs.calendar import Event
from tidecell.specs.configuration import AnyDocument, Declaration, Runnable
from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.hardware import Dataset, Nodes
from tidecell.specs.hostlists import count_hosts
from tidecell.specs.jobs import Job
from tidecell.specs.reading.blanks import without_blanks
from tidecell.specs.reading.faults import first_fault
from tidecell.specs.reading.texts import read_chunks
from tidecell.specs.reading.yaml_data import Written, parse_yaml
from tidecell.specs.services import Function, Service
from tidecell.specs.tenants import Tenant

MAX_FILE_BYTES = 8 * 2**20
MAX_EXPANDED = 1_000_000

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
            read = parse_documents(b"".join(read_chunks(file, MAX_FILE_BYTES)), str(file))
            documents.items += [_anchored(item, file.parent) for item in read.items]
            documents.origins |= read.origins
    return documents


def parse_documents(text: bytes | str, source: str = "<text>") -> Documents:
    documents, expanded = Documents(), 0
    for written in parse_yaml(text, source):
        document = _document(written)
        if (expanded := expanded + _expansion(document)) > MAX_EXPANDED:
            message = f"a file's host lists and arrays name at most {MAX_EXPANDED:,} nodes and jobs"
            raise written.fault((), message)
        documents.items.append(document)
        documents.origins[document.kind, document.name] = written.where()
    if not documents.items:
        raise InputError(f"{source}: there are no documents in it")
    return documents


def _anchored(document: AnyDocument, folder: Path) -> AnyDocument:
    if not isinstance(document, Runnable) or not (key := _folder_key(document)):
        return document
    own = Path(getattr(document, key) or ".")
    if own.parts[:1] == ("~",):
        own = own.expanduser()
    return document.model_copy(update={key: str((folder / own).resolve())})


def _folder_key(document: Runnable) -> str | None:
    """The key that names the user's folder, which is where the user is unless it is stated.

    With an image, `workdir` is a folder of that. Work that states one, or that runs its image's own
    command, has no need of the user's.
    """
    if not document.has_image:
        return "workdir"
    parts = (document, *getattr(document, "roles", {}).values())
    has_command = any(getattr(each, "command", True) for each in parts)
    return "folder" if document.folder or (has_command and not document.workdir) else None


def _document(written: Written) -> AnyDocument:
    data = without_blanks(written)
    if not isinstance(data, dict):
        raise written.fault((), "a document is a mapping that starts with `kind:`")
    stated = next((key for key in data if key.lower() == "kind"), None)
    if stated != "kind":
        hint = (
            f", and keys are in small letters, unlike {stated!r}" if stated else suggest("", KINDS)
        )
        raise written.fault((), f"'kind' is required{hint}")
    kind = next((name for name in KINDS if name.lower() == str(data["kind"]).lower()), None)
    if kind is None:
        hint = suggest(str(data["kind"]), KINDS)
        raise written.fault(("kind",), f"unknown kind {quote(data['kind'])}{hint}")
    try:
        return KINDS[kind].model_validate(data | {"kind": kind})
    except ValidationError as error:
        raise written.fault(*first_fault(error, data)) from None


def _expansion(document: AnyDocument) -> int:
    """How many nodes or jobs its host list or array stands for."""
    match document:
        case Nodes(names=str(hosts)) | Dataset(nodes=str(hosts)) | Tenant(pinned=str(hosts)):
            return count_hosts(hosts)
        case Job():
            return document.size
    return 0
