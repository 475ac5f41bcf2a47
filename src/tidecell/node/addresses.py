"""The file in which a gang's replicas find each other's present addresses."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

FILE = "addresses.json"

Addresses = Mapping[str, Sequence[str | None]]  # By role and index. None is one that does not run.


def write_addresses(file: Path, addresses: Addresses) -> None:
    """A reader never sees half of it. On a full disk it stays as it was."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_suffix(".new")).write_text(json.dumps(addresses))
        draft.chmod(0o644)
        draft.replace(file)
