"""The token that a job with `own_token` gets, which stands for its submitter during one start.

It is signed and not stored, so there is nothing to revoke when the job ends.
"""

import hmac
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property

from tidecell.messages.access import OWNER, Access, User, UserRole
from tidecell.messages.actions import Launch
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Phase
from tidecell.specs import Job
from tidecell.store import Store

# Whether the request that is being answered came with such a token.
BY_A_JOB = ContextVar("by_a_job", default=False)

_VARIABLE = "TIDECELL_JOB_TOKEN"
_TOKEN = re.compile(r"tcj_([0-9]{1,18})_([0-9]{1,9})_[0-9a-f]{64}")


class JobTokens:
    """Makes them, and tells whose they are."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def given_to(self, launch: Launch) -> Launch:
        """The same launch, with the token in a copy of its job that is never stored or shown."""
        if not launch.job.own_token:
            return launch
        env = launch.job.env | {_VARIABLE: self._token(launch.workload, launch.restarts)}
        return replace(launch, job=launch.job.model_copy(update={"env": env}))

    def job_of(
        self, token: str, unfinished: Callable[[int], WorkloadRecord | None]
    ) -> WorkloadRecord | None:
        """None unless the start that was given it still has a process."""
        if not (match := _TOKEN.fullmatch(token)):
            return None
        id_, restarts = int(match[1]), int(match[2])
        if not hmac.compare_digest(token, self._token(id_, restarts)):
            return None
        record = unfinished(id_)
        if not record or record.starts != restarts + 1:
            return None
        return record if any(each.phase is not Phase.PLACED for each in record.replicas) else None

    def _token(self, id_: int, restarts: int) -> str:
        head = f"tcj_{id_}_{restarts}"
        return f"{head}_{hmac.digest(self._key, head.encode(), 'sha256').hex()}"

    @cached_property
    def _key(self) -> bytes:
        return self._store.job_key().encode()


def submitter_of(job: Job, access: Access, now: float) -> User | None:
    """As they are now, and only if they could still submit it. A new user may have their name."""
    if job.owner is None:
        return OWNER
    user = access.users.get(job.owner)
    if not (user and user.is_at_least(UserRole.MEMBER) and user.covers(job.tenant)):
        return None
    has_lapsed = user.identity is not None and user.identity.expires_at <= now
    return None if has_lapsed or job.account not in (None, user.account) else user
