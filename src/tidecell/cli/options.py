"""What many commands share: their arguments, and the way to the server."""

import logging
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from tidecell.specs.errors import InputError, quote

if TYPE_CHECKING:
    from tidecell.client.client import Client

_T = TypeVar("_T")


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
    str, typer.Argument(help="An id, or the NAME or TENANT/NAME of a job, array or service.")
]
JobsArgument = Annotated[list[str], typer.Argument(help="Ids, or names of jobs or arrays.")]


def connect(state: Path | None) -> "Client":
    from tidecell.client.client import Client

    logging.basicConfig(format="tidecell: %(message)s")
    return Client(state=state)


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
