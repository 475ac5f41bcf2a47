"""The digest that each image had when a workload, or a revision of it, first ran."""

import json
from contextlib import suppress
from pathlib import Path


def pinned(home: Path, revision: int | None, image: str) -> str:
    digest = _read(home).get(f"{revision or 0} {image}")
    return f"{image}@{digest}" if digest else image


def pin(home: Path, revision: int | None, image: str, image_id: str) -> None:
    """An id with no repository before it is of an image that no registry has."""
    pins, key, digest = _read(home), f"{revision or 0} {image}", image_id.partition("@")[2]
    if digest and "@" not in image and key not in pins:
        with suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            (home / "images.new").write_text(json.dumps(pins | {key: digest}))
            (home / "images.new").replace(home / "images.json")


def _read(home: Path) -> dict[str, str]:
    try:
        return dict(json.loads((home / "images.json").read_bytes()))
    except (OSError, ValueError):
        return {}
