"""`tidecell completion`, and the names that Tab offers."""

import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.client.errors import ServerError
from tidecell.messages.states import FINISHED, State
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.client import Client

VARIABLE = "_TIDECELL_COMPLETE"  # The shell sets it when it asks for completions.
_PATIENCE = 3  # Seconds for which a server may keep the shell waiting.
_RECENT = 100


class Shell(StrEnum):
    """Those for which there is a script."""

    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


def completion(shell: Annotated[Shell, typer.Argument(help="Your shell.")]) -> None:
    """Print a script with which Tab completes commands, options and names.

    For bash, add this line to ~/.bashrc: eval "$(tidecell completion bash)"
    """
    from typer.completion import get_completion_script  # type: ignore[attr-defined]

    print(get_completion_script(prog_name="tidecell", complete_var=VARIABLE, shell=shell))


def kinds() -> list[str]:
    from tidecell.cli.columns import COLUMNS

    return list(COLUMNS)


def workload_names(context: typer.Context) -> list[str]:
    return _asked(context, _workloads)


def node_names(context: typer.Context) -> list[str]:
    return _asked(context, lambda client: (each["name"] for each in client.nodes()))


def kinds_and_workloads(context: typer.Context) -> list[str]:
    return [*kinds(), *workload_names(context)]


def names_of_kind(context: typer.Context) -> list[str]:
    from tidecell.cli.get import fetch, plural_kind

    def names(client: "Client") -> Iterable[str]:
        kind = plural_kind(context.params["kind"])
        if kind in ("jobs", "decisions", "hosts", "endpoints", "signals"):
            return _workloads(client)
        return (each.get("name") or each["user"] for each in fetch(client, kind, None))

    return _asked(context, names)


def _workloads(client: "Client") -> Iterable[str]:
    unfinished = client.jobs(states=[each for each in State if each not in FINISHED])
    found = (*client.services(), *unfinished, *client.jobs(recent=_RECENT))
    return (each.get("array") or each["name"] for each in found)


def _asked(context: typer.Context, ask: Callable[["Client"], Iterable[str]]) -> list[str]:
    """Nothing if the server is away or slow, since an error would garble the line being typed."""
    from tidecell.client.client import Client

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_PATIENCE)
    with (
        suppress(InputError, ServerError, KeyboardInterrupt),
        Client(state=context.params.get("state")) as client,
    ):
        return sorted(set(ask(client)))
    return []
