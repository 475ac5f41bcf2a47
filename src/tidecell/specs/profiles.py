"""Named sets of defaults, so that an engineer writes one word in place of ten fields."""

from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, JsonValue, ValidationError, model_validator

from tidecell.specs.base import Name, Spec
from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.jobs import Job, size_named
from tidecell.specs.reading.faults import first_fault
from tidecell.specs.services import Function, Service

T = TypeVar("T", bound=Job | Service | Function)

_EACH_ONES_OWN = {
    "kind",
    "name",
    "tenant",
    "profile",
    "workdir",
    "folder",
    "runtime",
    "archive",
    "driver",
    "adopt",
    "owner",
    "account",
}
_MERGED = ("resources", "env", "selector")


class Profile(Spec):
    """A workload takes those of the `defaults` that its kind has, and that it does not state."""

    kind: Literal["Profile"] = "Profile"
    name: Name
    about: str = ""
    defaults: dict[str, JsonValue]

    @model_validator(mode="after")
    def _check_defaults(self) -> Self:
        known = (Job.model_fields.keys() | Service.model_fields.keys()) - _EACH_ONES_OWN
        for key in self.defaults.keys() - known:
            raise ValueError(f"a profile cannot give {quote(key)}{suggest(key, known)}")
        of_jobs = self.defaults.keys() <= Job.model_fields.keys()
        bare = Job(name="example") if of_jobs else Service(name="example", autoscale=False)
        _filled(bare, self.defaults)
        return self


def with_profile(document: T, declared: Mapping[str, Profile]) -> T:
    if not document.profile:
        return document
    profiles, size = SHIPPED | dict(declared), size_named(document.profile)
    try:
        if document.profile in profiles:
            return _filled(document, profiles[document.profile].defaults)
        if size:
            return _filled(document, {"resources": size})
        raise InputError(
            f"there is no Profile {document.profile!r}{suggest(document.profile, profiles)}"
        )
    except ValueError as error:
        raise InputError(f"{document.name}: {error}", (document.kind, document.name)) from None


def _filled(document: T, defaults: Mapping[str, Any]) -> T:
    kind: type[BaseModel] = type(document)
    own = document.model_dump(mode="json", exclude_unset=True)
    given = {key: value for key, value in defaults.items() if key in kind.model_fields}
    if given.get("image") and not document.has_image and document.workdir:
        given["folder"] = document.workdir  # Its client knew of no image, so that is the user's.
    if isinstance(given.get("resources"), str):
        given["resources"] = size_named(given["resources"]) or given["resources"]
    if roles := own.get("roles"):
        given.pop("replicas", None)
        if isinstance(shared := given.pop("resources", None), dict):
            own["roles"] = {
                n: r | {"resources": shared | r.get("resources", {})} for n, r in roles.items()
            }
    data = given | own
    for key in _MERGED:
        if isinstance(given.get(key), dict) and key in own:
            data[key] = given[key] | own[key]
    try:
        return kind.model_validate(data)  # type: ignore[return-value]
    except ValidationError as error:
        raise ValueError(first_fault(error, data)[1]) from None


def _shipped(name: str, about: str, **defaults: Any) -> tuple[str, Profile]:
    return name, Profile.model_construct(name=name, about=about, defaults=defaults)


SHIPPED = dict(
    [
        _shipped(
            "rl-training",
            "Elastic training on whole GPUs, with time to save",
            replicas="1..8",
            resources={"gpu": 1},
            grace="2m",
            retries=2,
        ),
        _shipped(
            "realtime-inference",
            "A small model that must answer within a frame",
            tier="gold",
            resources={"gpu": 0.25},
            strategy="spread",
            slo={"p99": "20ms"},
            warmup="30s",
        ),
        _shipped(
            "llm-inference",
            "A large model that loads slowly and answers at length",
            tier="silver",
            resources={"gpu": 1},
            scale_on="in_flight",
            capacity=16,
            start_timeout="30m",
            timeout="10m",
            grace="2m",
        ),
        _shipped(
            "behaviour-analysis",
            "Batch scoring on a share of a GPU",
            resources={"gpu": 0.5},
            time_limit="12h",
            retries=1,
        ),
        _shipped(
            "preprocessing",
            "CPU work that may be killed at any time",
            priority="P3",
            resources="C4-8-100",
            time_limit="6h",
        ),
    ]
)
