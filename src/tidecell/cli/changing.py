"""`tidecell update`, `hold`, `release`, `rerun` and `cancel`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from tidecell.cli.options import StateOption, connect, statuses
from tidecell.cli.run import fields_in, run
from tidecell.cli.screen.completion import workload_names
from tidecell.cli.terminal import Data, note, say, title
from tidecell.messages.changeable import CHANGEABLE
from tidecell.specs import InputError
from tidecell.specs.errors import quote, suggest
from tidecell.specs.quantities import plural

if TYPE_CHECKING:
    from tidecell.client.client import Client

_Command = TypeVar("_Command", bound=Callable[..., None])
_MOST_NAMED = 10
_WHICH = "Which jobs"

Jobs = Annotated[
    list[str] | None,
    typer.Argument(
        help="Ids, names of jobs or arrays, or patterns such as 'sweep-*'.",
        autocompletion=workload_names,
    ),
]
Status = Annotated[
    list[str] | None,
    typer.Option(metavar="STATUS", help="Only those that are so.", rich_help_panel=_WHICH),
]
All = Annotated[bool, typer.Option("--all", help="All of your own.", rich_help_panel=_WHICH)]
Whose = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="That user's, for an admin.", rich_help_panel=_WHICH),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen; change nothing.")]
Role = Annotated[
    str | None, typer.Option(metavar="NAME", help="Whose replicas or resources change.")
]
Unset = Annotated[
    list[str] | None, typer.Option(metavar="KEY", help="Give it its default, as in time_limit.")
]


def _with_fields(command: _Command) -> _Command:
    """In place of `**`, give it those of `run`'s options that can be changed."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    fields = [p for p in inspect.signature(run).parameters.values() if p.name in CHANGEABLE]
    command.__signature__ = signature.replace(parameters=own + fields)  # type: ignore[attr-defined]
    command.__annotations__ |= {p.name: p.annotation for p in fields}
    return command


@_with_fields
def update(
    jobs: Jobs = None,
    role: Role = None,
    unset: Unset = None,
    status: Status = None,
    all_: All = False,
    user: Whose = None,
    dry_run: DryRun = False,
    state: StateOption = None,
    **fields: Any,
) -> None:
    """Change waiting or running jobs in place."""
    named, which = _selection(jobs, status, all_, user, dry_run)
    if not (changes := _changes(fields, unset)):
        raise InputError("say what to change, such as --time-limit 8h or --priority P1")
    client = connect(state)
    answer = client.update(*named, role=role, **which, **changes)
    _print(client, answer, "updated", "nothing differs")


def hold(
    jobs: Jobs = None,
    status: Status = None,
    all_: All = False,
    user: Whose = None,
    dry_run: DryRun = False,
    state: StateOption = None,
) -> None:
    """Keep jobs waiting until they are released. One that runs is first stopped with its grace."""
    client, (named, which) = connect(state), _selection(jobs, status, all_, user, dry_run)
    _print(client, client.hold(*named, **which), "held", "none is left to hold")


def release(
    jobs: Jobs = None,
    status: Status = None,
    all_: All = False,
    user: Whose = None,
    dry_run: DryRun = False,
    state: StateOption = None,
) -> None:
    """Let held jobs into the queue again."""
    client, (named, which) = connect(state), _selection(jobs, status, all_, user, dry_run)
    _print(client, client.release(*named, **which), "released", "none is held")


@_with_fields
def rerun(
    jobs: Jobs = None,
    failed: Annotated[
        bool,
        typer.Option(
            "--failed", help="Only those that failed or timed out.", rich_help_panel=_WHICH
        ),
    ] = False,
    held: Annotated[bool, typer.Option("--hold", help="Hold them until released.")] = False,
    role: Role = None,
    unset: Unset = None,
    status: Status = None,
    user: Whose = None,
    dry_run: DryRun = False,
    state: StateOption = None,
    **fields: Any,
) -> None:
    """Queue finished jobs again, with the same id, log and checkpoint folder."""
    if not jobs:
        raise InputError("name the jobs to run again")
    states = [*(status or ()), *["failed"] * failed]
    named, which = _selection(jobs, states, False, user, dry_run)
    client = connect(state)
    answer = client.rerun(*named, role=role, hold=held, **which, **_changes(fields, unset))
    otherwise = f"none has the status {' or '.join(states)}" if states else "none has finished"
    _print(client, answer, "queued again", otherwise)


def cancel(
    jobs: Jobs = None,
    status: Status = None,
    all_: All = False,
    user: Whose = None,
    dry_run: DryRun = False,
    state: StateOption = None,
) -> None:
    """Cancel jobs. Their replicas get SIGTERM, and SIGKILL after their grace."""
    client, (named, which) = connect(state), _selection(jobs, status, all_, user, dry_run)
    if status or user or dry_run or not set("*?[").isdisjoint("".join(named)):
        answer = {"jobs": client.cancel(*named, **which), "dry_run": dry_run, "warnings": []}
        _print(client, answer, "cancelled", "none is left to cancel")
        return
    # All are looked up first, so that one bad name cancels nothing.
    looked_up = [(job, client.job(job)) for job in named]
    # Waiting jobs go first, or they would start in the room that the others leave.
    for job, found in sorted(looked_up, key=lambda each: each[1]["state"] != "waiting"):
        cancelled = client.cancel(job)
        if not cancelled:
            say(f"{job} has already finished")
        elif cancelled == [found["id"]]:
            say(f"{title(found)} is cancelled")
        else:
            say(f"{plural(len(cancelled), 'job')} of {job} cancelled")


def _selection(
    jobs: list[str] | None, status: list[str] | None, all_: bool, user: str | None, dry_run: bool
) -> tuple[list[str], Data]:
    states = statuses(status or ())
    if jobs and all_:
        raise InputError("give either jobs or --all")
    if not (jobs or all_ or states or user):
        raise InputError("name some jobs, or give --status or --all for your own")
    return jobs or ["*"], {"states": states, "user": user, "dry_run": dry_run}


def _changes(fields: Data, unset: list[str] | None) -> Data:
    changes = fields_in(fields)
    for word in ",".join(unset).split(",") if unset else ():
        key = word.replace("-", "_")
        if key not in CHANGEABLE:
            raise InputError(f"--unset: {quote(word)} cannot be changed{suggest(key, CHANGEABLE)}")
        if key in changes:
            raise InputError(f"{word} is both set and unset")
        changes[key] = None
    return changes


def _print(client: "Client", answer: Data, done: str, otherwise: str) -> None:
    ids, is_dry = answer["jobs"], answer["dry_run"]
    if not ids:
        say(f"No job {'would be' if is_dry else 'was'} {done}: {otherwise}.")
    elif len(ids) > _MOST_NAMED:
        say(f"{plural(len(ids), 'job')} {'would be' if is_dry else 'are'} {done}")
    else:
        for id_ in ids:
            say(f"{title(client.job(id_))} {'would be' if is_dry else 'is'} {done}")
    for warning in answer["warnings"]:
        note(f"warning: {warning['message']}")
    if is_dry:
        say("This was a dry run: nothing was changed.")
