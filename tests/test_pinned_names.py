"""Names that are stored or public, which renaming a class, a field or a function must not change.

`python -m tests.test_pinned_names` adds today's new names to the files in `pinned`, and removes
none. Run it before each release.
"""

from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic_core import to_json

from tidecell.messages.events import Event, Gauge
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.server.api.app import ROUTERS
from tidecell.specs import Job, Resources, Role
from tidecell.store import events, singletons
from tidecell.store.jobs import RECORD_DEFAULTS

PINNED = Path(__file__).with_name("pinned")


def routes():
    """A route's name is its operation id, its action in the audit log and the key of its rule."""
    return {
        f"{method} {prefix}{route.path}": {route.name, route.operation_id or route.name}
        for router, prefix in ROUTERS
        for route in router.routes
        for method in route.methods
    }


def stored_types():
    """By table, and by key where the table has several."""
    found = {"documents": Job, "workloads": WorkloadRecord, "services": ServiceRecord}
    found |= {f"events/{key}": kind for kind, key in events.KEYS.items()}
    return found | {f"singletons/{key}": kind for kind, key in singletons.KEYS.items()}


@cache
def fields_of(kind):
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if is_dataclass(kind):
        return {each.name: get_type_hints(kind)[each.name] for each in fields(kind)}
    if hasattr(kind, "_fields"):  # A named tuple is stored as a list, so order matters.
        return {f"{n}={name}": hint for n, (name, hint) in enumerate(get_type_hints(kind).items())}
    return {}


def words_in(hint, path, above=()):
    """Each place in its JSON, with the fields there, or the values of an enum or a `Literal`."""
    if get_origin(hint) is Literal:
        yield path, frozenset(map(str, get_args(hint)))
    elif get_origin(hint):
        for part in get_args(hint):
            yield from words_in(part, path, above)
    elif isinstance(hint, type) and issubclass(hint, Enum):
        yield path, frozenset(str(each.value) for each in hint)
    elif isinstance(hint, type) and hint not in above and fields_of(hint):
        yield path, frozenset(fields_of(hint))
        for name, part in fields_of(hint).items():
            yield from words_in(part, f"{path}.{name}", (*above, hint))


def stored(once=False):
    """With `once`, a type that is in several places is listed only at the first."""
    found, seen = {}, set()
    for root, kind in stored_types().items():
        for path, words in words_in(kind, root):
            if not (once and words in seen) or path == root:
                found.setdefault(path, set()).update(words)
            seen.add(words)
    return found


def defaults():
    """Those that a job's document and its record leave out, as words."""
    found = {f"workloads.{name}": value for name, value in RECORD_DEFAULTS.items()}
    for path, kind in (("documents", Job), ("documents.roles", Role), ("resources", Resources)):
        optional = {name: f for name, f in kind.model_fields.items() if not f.is_required()}
        for name, field in optional.items():
            value = field.get_default(call_default_factory=True)
            if not isinstance(value, Resources):
                found[f"{path}.{name}"] = value
    return {path: {to_json(value).decode()} for path, value in found.items()}


def pinned(name):
    lines = (line.split(": ") for line in (PINNED / name).read_text().splitlines())
    return {key: set(words.split()) for key, words in lines}


def test_routes_keep_their_names():
    assert routes() == pinned("routes.txt")


def test_database_keys_stay_and_every_event_has_one():
    assert set(stored_types()) == {path for path in pinned("stored.txt") if "." not in path}
    assert set(events.KEYS) == set(get_args(Event)) - {Gauge}


def test_stored_records_lose_no_field_and_no_value():
    today = stored()
    lost = {path: words - today.get(path, set()) for path, words in pinned("stored.txt").items()}
    assert {path: words for path, words in lost.items() if words} == {}


def test_what_is_stored_by_leaving_it_out_keeps_its_meaning():
    assert defaults() == pinned("defaults.txt")


if __name__ == "__main__":
    files = {"routes.txt": routes(), "stored.txt": stored(once=True), "defaults.txt": defaults()}
    for name, today in files.items():
        before = pinned(name)
        merged = {key: before.get(key, set()) | today.get(key, set()) for key in before | today}
        lines = (f"{key}: {' '.join(sorted(merged[key]))}\n" for key in sorted(merged))
        (PINNED / name).write_text("".join(lines))
