"""Turning what a caller wrote into what the API takes. Models load only when they are needed."""

import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote as escape

from tidecell.client.slurm_traces import without_slurm
from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.inheritance import own_environment

if TYPE_CHECKING:
    from tidecell.specs import Job

_SECRETS = ("TIDECELL_TOKEN", "TIDECELL_DATABASE", "TIDECELL_JOB_TOKEN")


def job_of(command: Any, fields: dict[str, Any]) -> "Job":
    """A job in the caller's folder, or in its image. Resources may be beside the other fields."""
    from pydantic import ValidationError

    from tidecell.specs import Job, Resources
    from tidecell.specs.jobs import DEPENDENCY_KEYS
    from tidecell.specs.reading.faults import first_fault

    fields = {name: value for name, value in fields.items() if value is not None}
    resources = {name: fields.pop(name) for name in Resources.model_fields if name in fields}
    data = {"name": _name_for(command), "command": command} | fields
    try:
        if "image" not in fields:
            data["workdir"] = str(Path(fields.get("workdir", ".")).absolute())
        elif "workdir" in fields:
            data["workdir"] = str(fields["workdir"])
        if "folder" in fields or ("image" in fields and command and "workdir" not in fields):
            data["folder"] = str(Path(fields.get("folder", ".")).absolute())
    except FileNotFoundError:
        raise InputError("the current folder no longer exists") from None
    if resources:
        data["resources"] = _as_mapping(data.get("resources", {})) | resources
    data |= {key: references(data[key]) for key in DEPENDENCY_KEYS if key in data}
    try:
        return Job.model_validate(data)
    except ValidationError as error:
        raise InputError(first_fault(error, data)[1]) from None


def selection_of(
    jobs: Iterable[object], states: Iterable[str], user: str | None, dry_run: bool
) -> dict[str, Any]:
    if not (named := [str(each) for each in jobs]):
        raise InputError('name some jobs, or "*" for all of your own')
    wanted = [states] if isinstance(states, str) else list(states)
    return {"jobs": named, "states": wanted, "user": user, "dry_run": dry_run}


def references(jobs: Any) -> list[str] | str:
    """One or several jobs as text, since some may be given by their ids."""
    return [str(each) for each in jobs] if isinstance(jobs, list | tuple) else str(jobs)


def body_of(*, dry_run: bool = False, **documents: Any) -> dict[str, Any]:
    """For native work."""
    return documents | {"environment": without_slurm(environment_to_send()), "dry_run": dry_run}


def environment_to_send() -> dict[str, str]:
    """The caller's, less Tidecell's own secrets."""
    return {k: v for k, v in own_environment().items() if k and k not in _SECRETS}


def as_data(document: Any) -> dict[str, Any]:
    """Only what was stated, so that the server can tell what it should fill in."""
    try:
        return {"kind": document.kind, **document.model_dump(mode="json", exclude_unset=True)}
    except ValueError:
        raise InputError(f"{document.name} has text that is not valid UTF-8") from None


def kind_of(word: str) -> str:
    """`Tenant` for `tenant`, `tenants` or `Tenant`."""
    from tidecell.specs.files import KINDS

    for kind in KINDS:
        if kind.lower().removesuffix("s") == word.lower().replace("-", "").removesuffix("s"):
            return kind
    raise InputError(f"unknown kind {quote(word)}{suggest(word, map(str.lower, KINDS))}")


def segment(name: str) -> str:
    """A name as one part of a path. Dots are escaped too, or `..` would climb it."""
    if not name:
        raise InputError("a name cannot be empty")
    return escape(name, safe="", errors="replace").replace(".", "%2E")


def _as_mapping(resources: Any) -> dict[str, Any]:
    from tidecell.specs.jobs import size_named

    if not isinstance(resources, str):
        return dict(resources)
    if not (size := size_named(resources)):
        raise InputError(f"{quote(resources)} is not a size such as C4-8-100")
    return dict(size)


def _name_for(command: Any) -> str:
    words = command.split() if isinstance(command, str) else [str(w) for w in command or ()]
    scripts = [word for word in words if word.endswith((".py", ".sh"))]
    stem = Path([*scripts, *words, "job"][0]).stem
    return f"{re.sub('[^A-Za-z0-9]+', '-', stem).strip('-')[:40] or 'job'}-{secrets.token_hex(3)}"
