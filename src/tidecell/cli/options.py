"""What many commands share: their arguments, and the way to the server."""

import logging
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from tidecell.cli.screen.completion import workload_names
from tidecell.messages.states import FINISHED, State
from tidecell.specs.errors import InputError, quote, suggest

if TYPE_CHECKING:
    from tidecell.client.client import Client

_T = TypeVar("_T")

STATUSES = {state.value: [state] for state in State} | {
    "unfinished": [state for state in State if state not in FINISHED],
    "finished": [state for state in State if state in FINISHED],
}
# What other schedulers call them.
_SYNONYMS = {
    **dict.fromkeys(("pending", "queued"), "waiting"),
    **dict.fromkeys(("completed", "done"), "succeeded"),
    "canceled": "cancelled",
}


class Format(StrEnum):
    """How a command prints its answer."""

    TEXT = "text"
    JSON = "json"


StateOption = Annotated[
    Path | None,
    typer.Option(
        "--state",
        metavar="DIR",
        help="The server's state folder. By default TIDECELL_STATE, else your state directory.",
    ),
]
OutputOption = Annotated[Format, typer.Option("--output", "-o", help="How to print it.")]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Show what would start, move and stop; change nothing.")
]
JobArgument = Annotated[
    str,
    typer.Argument(
        help="An id, or the NAME or TENANT/NAME of a job, array or service.",
        autocompletion=workload_names,
    ),
]
JobsArgument = Annotated[
    list[str],
    typer.Argument(help="Ids, or names of jobs or arrays.", autocompletion=workload_names),
]


def connect(state: Path | None) -> "Client":
    from tidecell.client.client import Client

    words = str(state).lower().split(",")
    if (
        state
        and all(each in STATUSES or each in _SYNONYMS for each in words)
        and not state.exists()
    ):
        meant = ",".join(_SYNONYMS.get(each, each) for each in words)
        raise InputError(f"--state is the server's state folder; did you mean --status {meant}?")
    logging.basicConfig(format="tidecell: %(message)s")
    return Client(state=state)


def statuses(given: Sequence[str]) -> list[State]:
    """The states that the values of `--status` stand for."""
    words = [word.strip().lower() for each in given for word in each.split(",")]
    for word in (each for each in words if each not in STATUSES):
        hint = f"; did you mean {quote(_SYNONYMS[word])}?" if word in _SYNONYMS else ""
        if word == "held":
            hint = "; a held job is 'waiting', and is listed as 'waiting (held)'"
        hint = hint or suggest(word, STATUSES)
        raise InputError(f"--status: there is no status {quote(word)}{hint}")
    return [state for word in words for state in STATUSES[word]]


def pairs(flag: str, items: Sequence[str], form: str = "NAME=VALUE") -> list[tuple[str, str]]:
    for item in items:
        if "=" not in item:
            raise InputError(f"--{flag}: {quote(item)} is not {form}")
    return [item.partition("=")[::2] for item in items]


def parsed(flag: str, parse: Callable[[str], _T], text: str) -> _T:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"--{flag}: {error}") from None
