"""What a machine that joined must not take away with it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tidecell.backends.ray.machines.member import Member
from tidecell.backends.ray.versions import some_of
from tidecell.specs.quantities import plural

_AWAITED = "awaited.json"


def note_awaited(own: Member, jobs: Mapping[Path, str]) -> None:
    """The folders here of the jobs that will start again, each with its job's name."""
    own.write(_AWAITED, json.dumps({str(folder): name for folder, name in jobs.items()}))


def reason_to_stay(own: Member) -> str | None:
    name = own.settings().name
    if count := own.replicas():
        return (
            f"{name} runs {plural(count, 'replica')}. `tidecell drain {name}` lets work save and "
            "move first, and --now kills it"
        )
    if own.running() and (jobs := _with_files(own)):
        return (
            f"{name} has the latest files of {some_of(jobs)}, which must start elsewhere to fetch "
            "them. Wait for that, or give --now to go on without those files"
        )
    return None


def _with_files(own: Member) -> set[str]:
    with suppress(FileNotFoundError):
        awaited: dict[str, str] = json.loads(own.read(_AWAITED))
        return {name for folder, name in awaited.items() if any(Path(folder).glob("*/*"))}
    return set()
