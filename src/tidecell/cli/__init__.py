"""The command line. Heavy packages are imported only by the commands that need them."""

import gc
import os
import re
import sys
from importlib import import_module
from typing import Annotated

import typer

from tidecell.cli.screen.completion import VARIABLE
from tidecell.cli.screen.help import Command, Group
from tidecell.cli.terminal import note
from tidecell.client.errors import ServerError
from tidecell.specs import InputError

# For each panel of the help: MODULE.FUNCTION, or else MODULE.GROUP=COMMAND.
_COMMANDS = {
    "Start": """
        up.up simulate.simulate imports.importing=import slurm/installing.slurm=slurm
        screen/completion.completion
    """,
    "Jobs": "run.run jobs.why jobs.logs jobs.wait files.cp",
    "Changing jobs": """
        changing.cancel changing.update changing.hold changing.release changing.rerun
    """,
    "Inside a job": "entering.exec entering.port_forward entering.notebook",
    "Services": """
        services.scale sessions.sessions=session services.approve services.review
        colocation.calibrate
    """,
    "Any kind": "cluster.apply get.get describe.describe cluster.delete",
    "Cluster": """
        top.top top.console cluster.cordon cluster.uncordon cluster.drain cluster.mark
        cluster.pause cluster.resume colocation.doctor backups.backup backups.restore
    """,
    "People and bills": """
        users.login users.logout bills.bill bills.report bills.sla
        users.users=user users.tokens=token bills.quota=quota cluster.channels=channel
    """,
    "Machines": "machines.invite machines.join machines.leave",
    "Kubernetes": "node.node export.exporting=export",
}


def make_app(first_word: str = "") -> typer.Typer:
    """With only that command, if it is one, since loading them all is slow."""
    app = typer.Typer(
        cls=Group,
        rich_markup_mode=None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_tidecell)
    every = [(p, *re.split("[.=]", e)) for p, entries in _COMMANDS.items() for e in entries.split()]
    named = first_word.replace("-", "_")
    for panel, module, name, *group in [each for each in every if each[-1] == named] or every:
        command = getattr(import_module(f"{__name__}.{module.replace('/', '.')}"), name)
        if group:
            for each in command.registered_commands:
                each.cls = Command
            app.add_typer(command, cls=Group, name=group[0], rich_help_panel=panel)
        else:
            # What follows the first word of a job's command is its own, even without `--`.
            settings = {"allow_interspersed_args": name != "run"}
            app.command(cls=Command, rich_help_panel=panel, context_settings=settings)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tidecell {version('tidecell')}")
        raise typer.Exit


def _tidecell(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Share GPUs among teams: guarantee each a shape of hardware, and lend what is idle."""


def collect_garbage_seldom() -> None:
    """The core's state is large and long-lived, so frequent collections find nothing."""
    gc.set_threshold(200_000)


def main() -> None:
    collect_garbage_seldom()
    # httpx does without its own command line, which takes longer to load than the rest of it.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if VARIABLE in os.environ:
        import_module("typer.completion").completion_init()
    try:
        make_app("".join(sys.argv[1:2]))()
    except InputError as error:
        note(str(error))
        sys.exit(2)
    except ServerError as error:
        note(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # Python would otherwise walk all objects several times on its way out.
