"""Which of a job's files are asked for."""

from dataclasses import dataclass

from tidecell.specs.errors import InputError


@dataclass(slots=True, frozen=True)
class Selection:
    """A path in a job's folder or among its checkpoints."""

    path: str  # Relative, with no `..`. The whole folder is ".".
    checkpoint: bool = False  # In the checkpoint folder, and not in the job's own.
    role: str | None = None  # With `replica`, whose folder it is where each replica has one.
    replica: int | None = None


class NoSuchFileError(InputError):
    """The folder has nothing at that path. The message, which may be empty, adds why."""
