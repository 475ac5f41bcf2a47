"""The parts of documents that say what a container runs and mounts."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from tidecell.specs.base import Spec, as_list, matching

CONTAINER_FIELDS = ("image", "pull_secrets", "volumes", "pod", "folder", "runtime")

_DOCKER_HUB = "docker.io"

Runtime = Literal["podman"]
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


def repository_of(image: str) -> str:
    """As a runtime names it: that of `busybox:1` is `docker.io/library/busybox`."""
    path = re.sub(r":[^/]*$", "", image.partition("@")[0]).split("/")
    has_host = len(path) > 1 and (path[0] == "localhost" or re.search("[.:]", path[0]))
    host = path.pop(0).removeprefix("index.") if has_host else _DOCKER_HUB
    if host == _DOCKER_HUB and len(path) == 1:
        path.insert(0, "library")
    return "/".join((host, *path))


def version_of(image: str) -> str:
    """Its `@DIGEST` if it has one, and else its `:TAG`."""
    found = re.search("@.*", image) or re.search(":[^/]*$", image)
    return found[0] if found else ":latest"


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
