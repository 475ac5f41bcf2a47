"""Who may delete a job or a service, and what goes with it."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from tidecell.backends.protocol import Backend
from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import ForbiddenError
from tidecell.specs import Job, Runnable


class Deletion(BaseModel):
    """What a deletion removes."""

    jobs: list[int] = Field(description="The ids of what is deleted.")
    removes: list[str] = Field(description="What goes with it for good, in words.")


def deletion_of(work: Sequence[tuple[int, Runnable]], user: User, backend: Backend) -> Deletion:
    """Of a service, a job or an array's jobs, each with its id. Raises ForbiddenError."""
    for id_, each in work:
        if each.owner != user.name and not user.is_at_least(UserRole.TENANT_ADMIN):
            whose = f"{each.owner}'s" if each.owner else "an admin's"
            rule = f"{user.name} is a member, and may delete only their own work"
            raise ForbiddenError(f"{each.name} ({id_}) is {whose}; {rule}")
    removes = []
    for id_, each in work[:1]:
        removes = ["its log", f"its checkpoints in {backend.checkpoint_dir(id_, each.account)}"]
        if isinstance(each, Job) and (each.archive or "working_dir" in each.runtime_env):
            removes.append("all that it wrote in its folder on the nodes")
    if len(work) > 1:
        removes.append(f"the same of the other {len(work) - 1:,} in the array")
    return Deletion(jobs=[id_ for id_, _ in work], removes=removes)
