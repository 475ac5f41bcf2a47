"""Finding the job, or the array of jobs, that a user means."""

import re

from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs.errors import quote, suggest
from tidecell.store import JobFilter, Store

_ID = re.compile("[0-9]{1,18}")
_NAMES_TO_SUGGEST_FROM = 500


def find_jobs(store: Store, reference: str, home: str | None = None, scope: str = "") -> JobFilter:
    """By id, `NAME` or `TENANT/NAME`. A name means its latest use, in tenant `home` if any.

    Jobs outside the subtree `scope` are as if they were not there.
    """
    if _ID.fullmatch(reference) and store.jobs(by_id := JobFilter(id=int(reference), tenant=scope)):
        return by_id
    tenant, _, name = reference.rpartition("/")
    found = store.latest_named(name, scope)
    if (tenant or home) in found:
        return found[tenant or home or ""]
    candidates = ", ".join(f"{each}/{name}" for each in sorted(found))
    if tenant or not found:
        names = set() if _ID.fullmatch(name) else store.recent_names(_NAMES_TO_SUGGEST_FROM, scope)
        hint = f"; did you mean {candidates}?" if found else suggest(name, names) if names else ""
        raise RefusedError(Reason("not_found", f"there is no job {quote(reference)}{hint}"))
    if len(found) > 1:
        message = f"{quote(reference)} could be any of {candidates}"
        raise RefusedError(Reason("ambiguous", message, {"candidates": len(found)}))
    return found.popitem()[1]
