"""The digest that each image had when a workload, or a revision of it, first ran."""

import json
import re
from contextlib import suppress
from pathlib import Path

_DOCKER_HUB = "docker.io"


def pinned(home: Path, revision: int | None, image: str) -> str:
    digest = _read(home).get(f"{revision or 0} {image}")
    return f"{image}@{digest}" if digest else image


def pin(home: Path, revision: int | None, image: str, image_id: str) -> None:
    """A digest can be pulled only from the repository that the id names.

    An image that was loaded onto the node has none, or one that containerd made up.
    """
    pins, key = _read(home), f"{revision or 0} {image}"
    source, _, digest = image_id.removeprefix("docker-pullable://").partition("@")
    if digest and "@" not in image and key not in pins and _full_name(source) == _full_name(image):
        with suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            (home / "images.new").write_text(json.dumps(pins | {key: digest}))
            (home / "images.new").replace(home / "images.json")


def _full_name(image: str) -> str:
    """Its repository as a runtime names it: `busybox:1` is `docker.io/library/busybox`."""
    path = re.sub(r":[^/]*$", "", image).split("/")
    has_host = len(path) > 1 and (path[0] == "localhost" or re.search("[.:]", path[0]))
    host = path.pop(0).removeprefix("index.") if has_host else _DOCKER_HUB
    if host == _DOCKER_HUB and len(path) == 1:
        path.insert(0, "library")
    return "/".join((host, *path))


def _read(home: Path) -> dict[str, str]:
    try:
        return dict(json.loads((home / "images.json").read_bytes()))
    except (OSError, ValueError):
        return {}
