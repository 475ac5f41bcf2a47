"""The commands that change the cluster."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.answers import print_change, print_event
from tidecell.cli.options import DryRunOption, StateOption, connect
from tidecell.cli.screen.completion import kinds, names_of_kind, node_names
from tidecell.cli.terminal import Data, note, say, title
from tidecell.client.errors import ServerError
from tidecell.specs import InputError

NodeArgument = Annotated[
    str,
    typer.Argument(help="A node's name. On one machine it is `local`.", autocompletion=node_names),
]


class Health(StrEnum):
    """What an admin can say of a node or a GPU."""

    BROKEN = "broken"
    MENDED = "mended"


def apply(
    files: Annotated[
        list[Path], typer.Option("--file", "-f", help="A YAML file, or a folder of them.")
    ],
    dry_run: DryRunOption = False,
    state: StateOption = None,
) -> None:
    """Apply all the documents in some files, or none of them."""
    client = connect(state)
    change = client.apply(*files, dry_run=dry_run)
    print_change(change)
    for each in () if dry_run else change["documents"]:
        if each["kind"] == "Event" and each["result"] != "unchanged":
            print_event(client.event(each["name"]))
        elif each["kind"] in ("Service", "Function") and (url := client.service(each["id"])["url"]):
            say(f"{title(each)} is served at {url}")


def delete(
    kind: Annotated[
        str, typer.Argument(help="job, service, event, tenant, pool...", autocompletion=kinds)
    ],
    name: Annotated[
        str,
        typer.Argument(
            help="Its name, or a job's id. The topology needs none.", autocompletion=names_of_kind
        ),
    ] = "",
    dry_run: DryRunOption = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    state: StateOption = None,
) -> None:
    """Delete a document. A workload is stopped first, and loses its log, checkpoints and files.

    On a terminal it asks before it removes those.
    """
    if not (name := name or "default" * (kind.lower() == "topology")):
        raise InputError(f"give the name of the {kind} to delete")
    client = connect(state)
    if not (dry_run or yes) and sys.stdin and sys.stdin.isatty():
        plan = client.delete(kind, name, dry_run=True)
        if plan.get("removes"):
            _confirm(plan, name)
            # Its name may have passed to a newer job while the question waited.
            name = str(plan["documents"][0]["id"]) if len(plan["documents"]) == 1 else name
    change = client.delete(kind, name, dry_run)
    if removes := change.get("removes"):
        say(f"This {'would remove' if dry_run else 'removed'} {'; '.join(removes)}.")
    print_change(change)


def _confirm(plan: Data, name: str) -> None:
    first, *others = plan["documents"]
    what = f"the {len(others) + 1:,} jobs of {name}" if others else title(first)
    note(f"deleting {what} removes for good:")
    for each in plan["removes"]:
        note(f"  {each}")
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        note("nothing was deleted")
        raise typer.Exit(1)


def cordon(node: NodeArgument, state: StateOption = None) -> None:
    """Start nothing new on a node."""
    _print_node(connect(state).cordon(node))


def uncordon(node: NodeArgument, state: StateOption = None) -> None:
    """End a cordon, a drain or a quarantine."""
    _print_node(connect(state).uncordon(node))


def drain(node: NodeArgument, state: StateOption = None) -> None:
    """Cordon a node, and stop the work on it that may be stopped."""
    _print_node(connect(state).drain(node))


def mark(
    node: NodeArgument,
    health: Health,
    gpu: Annotated[
        list[int] | None, typer.Option(min=0, help="Only this GPU. May be repeated.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Mark a node or its GPUs as broken, which kills the work on them, or as mended."""
    _print_node(connect(state).mark(node, health is Health.BROKEN, gpu or ()))


def pause(state: StateOption = None) -> None:
    """Halt evictions and scale-downs until `resume`. Work that fits still starts."""
    connect(state).pause()
    say("evictions are paused")


def resume(state: StateOption = None) -> None:
    """Allow evictions again."""
    connect(state).resume()
    say("evictions are resumed")


def _print_node(node: Data) -> None:
    broken = ", ".join(map(str, node["broken_gpus"]))
    say(f"{node['name']} is {node['state']}{f', with GPU {broken} broken' if broken else ''}")


channels = typer.Typer(no_args_is_help=True, help="Try a channel. `get channels` lists them.")


@channels.command("test")
def try_channel(
    channel: Annotated[str, typer.Argument(help="Its name.")], state: StateOption = None
) -> None:
    """Send a message to a channel now, and say whether it was accepted."""
    answer = connect(state).test_channel(channel)
    if not answer["delivered"]:
        raise ServerError(f"the message to {channel} was not delivered: {answer['fault']}")
    say(f"{channel} accepted the message")
