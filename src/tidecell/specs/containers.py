"""The parts of documents that say what a pod runs and mounts."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from tidecell.specs.base import Spec, as_list, matching

CONTAINER_FIELDS = ("image", "pull_secrets", "volumes", "pod")

Image = Annotated[str, AfterValidator(matching(r"[!-~]{1,512}", "an image such as python:3.12"))]
ObjectName = Annotated[
    str,
    AfterValidator(
        matching(
            r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?",
            "a Kubernetes name: use small letters, digits, . and -",
        )
    ),
]
AbsolutePath = Annotated[str, AfterValidator(matching(r"/[^\0]*", "an absolute path"))]


class FromSecret(Spec):
    """A variable's value, from a Secret in the pod's namespace."""

    secret: ObjectName
    key: Annotated[str, AfterValidator(matching(r"[A-Za-z0-9._-]{1,253}", "a key of a Secret"))]


class Volume(Spec):
    """What is mounted at one path."""

    claim: ObjectName | None = None
    secret: ObjectName | None = None
    config_map: ObjectName | None = None
    host_path: AbsolutePath | None = None
    read_only: bool = False

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(map(bool, (self.claim, self.secret, self.config_map, self.host_path))) != 1:
            raise ValueError("give one of claim, secret, config_map and host_path")
        return self


def _only_template(pod: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for key, value in pod.items():
        if key not in ("metadata", "spec") or not isinstance(value, dict):
            raise ValueError(f"a pod template has the mappings metadata and spec, and not {key!r}")
    return pod


PullSecrets = Annotated[tuple[ObjectName, ...], BeforeValidator(as_list)]
Volumes = Annotated[dict[AbsolutePath, Volume], Field(max_length=64)]
PodTemplate = Annotated[dict[str, JsonValue], AfterValidator(_only_template)]
