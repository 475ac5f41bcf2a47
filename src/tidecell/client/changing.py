"""The client's calls that change, hold, release and rerun jobs."""

from collections.abc import Iterable
from typing import Any

from tidecell.client.connection import Connection
from tidecell.client.governing import Data
from tidecell.client.requests import body_of, references, selection_of
from tidecell.client.workloads import Reference


class Changing:
    """Each call takes ids, names and patterns, and acts on all of their jobs or on none.

    `states` narrows those, and `user` says whose jobs a pattern matches. The answer has the ids of
    the `jobs` that were acted on, and any `warnings`.
    """

    _server: Connection

    def update(
        self,
        *jobs: Reference,
        role: str | None = None,
        states: Iterable[str] = (),
        user: str | None = None,
        dry_run: bool = False,
        **changes: Any,
    ) -> Data:
        """Change waiting or running jobs in place. None gives a key its default."""
        body = selection_of(jobs, states, user, dry_run) | _stated(changes, role)
        return self._server.request("POST", "/jobs/update", body)

    def hold(
        self,
        *jobs: Reference,
        states: Iterable[str] = (),
        user: str | None = None,
        dry_run: bool = False,
    ) -> Data:
        """Keep jobs out of the queue. Those that run are first stopped with their grace."""
        return self._server.request("POST", "/jobs/hold", selection_of(jobs, states, user, dry_run))

    def release(
        self,
        *jobs: Reference,
        states: Iterable[str] = (),
        user: str | None = None,
        dry_run: bool = False,
    ) -> Data:
        body = selection_of(jobs, states, user, dry_run)
        return self._server.request("POST", "/jobs/release", body)

    def requeue(
        self,
        *jobs: Reference,
        states: Iterable[str] = (),
        user: str | None = None,
        dry_run: bool = False,
    ) -> Data:
        """Stop jobs that run with their grace, and queue them again."""
        body = selection_of(jobs, states, user, dry_run)
        return self._server.request("POST", "/jobs/requeue", body)

    def rerun(
        self,
        *jobs: Reference,
        role: str | None = None,
        hold: bool = False,
        states: Iterable[str] = (),
        user: str | None = None,
        dry_run: bool = False,
        **changes: Any,
    ) -> Data:
        """Queue finished jobs again, each with its id, its log and its checkpoint folder."""
        body = body_of(hold=hold) | selection_of(jobs, states, user, dry_run)
        return self._server.request("POST", "/jobs/rerun", body | _stated(changes, role))


def _stated(changes: dict[str, Any], role: str | None) -> Data:
    named = {key for key, value in changes.items() if key.startswith("after") and value is not None}
    return {"changes": changes | {key: references(changes[key]) for key in named}, "role": role}
