"""Which keys of a job can be changed after its submission, and the job with such changes."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.jobs import DEPENDENCY_KEYS, Job, Resources, size_named
from tidecell.specs.reading.faults import first_fault

_IN_PLACE = (
    *("priority", "time_limit", "replicas", "retries", "resumable"),
    *("max_wait", "max_silence", "deadline", "array_limit", "notify", "annotations"),
)
# A replica that runs was placed or started by these. The rest, such as the command, decide what
# runs under the owner's account, so nobody changes them.
_WHILE_WAITING = (
    *("pool", "strategy", "within", "segment", "segment_within", "selector", "datasets"),
    *("borrow", "grace", "delay", "resources", *Resources.model_fields, *DEPENDENCY_KEYS),
)
CHANGEABLE = (*_IN_PLACE, *_WHILE_WAITING)
_LONGEST_SHOWN = 100


def is_in_place(key: str) -> bool:
    """Whether it can change while the job runs. `rendezvous` only follows `replicas`."""
    return key in _IN_PLACE or key == "rendezvous"


def check_keys(changes: Mapping[str, Any]) -> None:
    for key in changes:
        if key in Job.model_fields and key not in CHANGEABLE:
            raise InputError(f"a job's {key} cannot be changed; submit a new job")
        if key not in CHANGEABLE:
            raise InputError(f"unknown key {quote(key)}{suggest(key, CHANGEABLE)}")


def changed(job: Job, changes: Mapping[str, Any], role: str | None = None) -> Job:
    """None gives a key its default. `replicas` and resources are those of `role`, if it has any."""
    data = job.model_dump(mode="json", exclude_defaults=True)
    needs = {key: value for key, value in changes.items() if key in Resources.model_fields}
    rest = {key: value for key, value in changes.items() if key not in needs}
    if needs or role or rest.keys() & {"replicas", "resources"}:
        name = _role_meant(job, role) if job.roles or role else None
        own = data["roles"][name] if name else data
        stated = _resources(rest.pop("resources", {}), own.get("resources", {}))
        _set(stated, needs)
        own["resources"] = stated
        if "replicas" in rest:
            _set(own, {"replicas": rest.pop("replicas")})
    if rest.get("segment", True) is None:
        data.pop("segment_within", None)
    _set(data, rest)
    try:
        new = Job.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{job.name}: {first_fault(error, data)[1]}") from None
    # Its ranks have met at a rendezvous, which must stay although its size is now fixed.
    is_pinned = job.needs_rendezvous and not new.needs_rendezvous
    return new.model_copy(update={"rendezvous": True}) if is_pinned else new


def in_words(changes: Mapping[str, Any], role: str | None = None) -> str:
    words = ", ".join(f"no {k}" if v is None else f"{k} {_shown(v)}" for k, v in changes.items())
    return f"{words} (role {role})" if role and words else words


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    text = text.lower() if isinstance(value, bool) else text
    return text if text.isprintable() and len(text) <= _LONGEST_SHOWN else quote(text)


def _role_meant(job: Job, role: str | None) -> str:
    if role in job.roles:
        return role
    if role is None and len(job.roles) == 1:
        return next(iter(job.roles))
    if not job.roles:
        raise InputError(f"{job.name} has no roles")
    fault = f"has no role {quote(role)}" if role else "has roles, so say which"
    raise InputError(f"{job.name} {fault}: {' or '.join(job.roles)}")


def _resources(change: Any, old: dict[str, Any]) -> dict[str, Any]:
    stated = size_named(change) if isinstance(change, str) else change
    if change is not None and not isinstance(stated, dict):
        raise InputError(f"resources: {quote(change)} is neither a mapping nor a size such as C4-8")
    return {} if stated is None else old | stated


def _set(data: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if value is None:
            data.pop(key, None)
        else:
            data[key] = value
