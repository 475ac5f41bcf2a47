"""The bodies of these requests and of their answer."""

from typing import Any

from pydantic import BaseModel, Field

from tidecell.messages.reasons import Reason
from tidecell.messages.states import State
from tidecell.server.api.models import RequestBody, Submitting


class JobSelection(RequestBody):
    """The jobs to act on. It is all of them or, if any is refused, none."""

    jobs: list[str] = Field(
        min_length=1,
        max_length=1000,
        description="Ids, names of jobs or arrays, or patterns with `*`, `?` and `[]`.",
    )
    states: list[State] = Field([], description="Only those of them that are in such a state.")
    user: str | None = Field(
        None, description="Whose the jobs must be. Patterns match the caller's by default."
    )
    dry_run: bool = False


class UpdateRequest(JobSelection):
    """Jobs, and what to change in them."""

    changes: dict[str, Any] = Field(
        {}, description="Keys of a job or of its resources. null gives a key its default."
    )
    role: str | None = Field(None, description="Whose `replicas` and resources change.")


class RerunRequest(UpdateRequest, Submitting):
    """Finished jobs to queue again. `environment` is used only if their own is no longer kept."""

    hold: bool = Field(False, description="Whether they are held until they are released.")


class JobsChanged(BaseModel):
    """The jobs that a request acted on or, in a dry run, would."""

    jobs: list[int]
    warnings: list[Reason] = []
    dry_run: bool = False
