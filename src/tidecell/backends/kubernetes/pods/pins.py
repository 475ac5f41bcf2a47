"""The digest that each image had when a workload, or a revision of it, first ran."""

import json
from contextlib import suppress
from pathlib import Path

from tidecell.specs.containers import repository_of


def pinned(home: Path, revision: int | None, image: str) -> str:
    digest = _read(home).get(f"{revision or 0} {image}")
    return f"{image}@{digest}" if digest else image


def pin(home: Path, revision: int | None, image: str, image_id: str) -> None:
    """A digest can be pulled only from the repository that the id names.

    An image that was loaded onto the node has none, or one that containerd made up.
    """
    pins, key = _read(home), f"{revision or 0} {image}"
    source, _, digest = image_id.removeprefix("docker-pullable://").partition("@")
    is_from_there = repository_of(source) == repository_of(image)
    if digest and "@" not in image and key not in pins and is_from_there:
        with suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            (home / "images.new").write_text(json.dumps(pins | {key: digest}))
            (home / "images.new").replace(home / "images.json")


def _read(home: Path) -> dict[str, str]:
    try:
        return dict(json.loads((home / "images.json").read_bytes()))
    except (OSError, ValueError):
        return {}
