"""Placement groups that outlive the server. Every call blocks."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from tidecell.backends.ray.protocol import NODE_ID


def create(name: str, bundles: Sequence[Mapping[str, float]], node_ids: Sequence[str]) -> Any:
    return ray.util.placement_group(
        [dict(bundle) for bundle in bundles],
        name=name,
        lifetime="detached",
        bundle_label_selector=[{NODE_ID: node_id} for node_id in node_ids],
    )


def keep_ready(groups: list[Any], patience: float) -> list[Any]:
    """Returns those that Ray has placed in time, and removes the rest."""
    until, ready = time.monotonic() + patience, []
    for group in groups:
        with suppress(Exception):  # Ray raises no narrower kind for one that was removed.
            ready += [group] if group.wait(max(0.01, until - time.monotonic())) else []
    remove(group for group in groups if group not in ready)
    return ready


def remove(groups: Iterable[Any]) -> None:
    for group in groups:
        ray.util.remove_placement_group(group)


def is_placed(group: Any) -> bool:
    return bool((ray.util.placement_group_table(group) or {}).get("state") == "CREATED")


def named(prefix: str) -> Iterator[tuple[list[str], Any, dict[str, Any]]]:
    """The words after the prefix, the handle and the row of each that has not been removed."""
    for id_, row in ray.util.placement_group_table().items():
        if row["name"].startswith(f"{prefix} ") and row["state"] != "REMOVED":
            handle = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(id_)))
            yield row["name"].removeprefix(prefix).split(), handle, row
