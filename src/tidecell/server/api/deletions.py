"""Who may delete a job or a service, and what goes with it."""

from pydantic import BaseModel, Field

from tidecell.backends.protocol import Backend
from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import ForbiddenError
from tidecell.specs import Job, Runnable


class Deletion(BaseModel):
    """What a deletion removes."""

    jobs: list[int] = Field(description="The ids of what is deleted.")
    removes: list[str] = Field(description="What goes with it for good, in words.")


def deletion_of(ids: list[int], first: Runnable, user: User, backend: Backend) -> Deletion:
    """Of a service, a job or an array's jobs. Raises ForbiddenError."""
    if first.owner != user.name and not user.is_at_least(UserRole.TENANT_ADMIN):
        whose = f"{first.owner}'s" if first.owner else "an admin's"
        rule = f"{user.name} is a member, and may delete only their own work"
        raise ForbiddenError(f"{first.name} ({ids[0]}) is {whose}; {rule}")
    removes = ["its log", f"its checkpoints in {backend.checkpoint_dir(ids[0], first.account)}"]
    if isinstance(first, Job) and (first.archive or "working_dir" in first.runtime_env):
        removes.append("all that it wrote in its folder on the nodes")
    if len(ids) > 1:
        removes.append(f"the same of the other {len(ids) - 1:,} in the array")
    return Deletion(jobs=ids, removes=removes)
