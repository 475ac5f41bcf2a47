"""Configuration that a platform holds, as Kubernetes does in ConfigMaps."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True, frozen=True)
class Source:
    """One set of configuration files, such as a ConfigMap."""

    title: str  # As a message names it.
    uid: str  # One that is deleted and made anew is another source.
    files: dict[str, bytes]  # YAML, by the name that an error gives its file.


class Sources(Protocol):
    """All the configuration that a platform holds."""

    changed: asyncio.Event  # Whoever reads them clears it.

    def read(self) -> list[Source]: ...

    def report(self, source: Source, is_applied: bool, message: str) -> None:
        """Show on the platform what became of that content."""

    def hold_back(self, namespaces: Collection[str] | None) -> None:
        """Take in no work from those that no tenant lists yet. None means every namespace."""
