"""The command line. Heavy packages are imported only by the commands that need them."""

import gc
import sys
from typing import Annotated

import typer

from tidecell.cli import backups, bills, cluster, colocation, jobs, services, users
from tidecell.cli.describe import describe
from tidecell.cli.export import exporting
from tidecell.cli.get import get
from tidecell.cli.imports import importing
from tidecell.cli.node import node
from tidecell.cli.run import run
from tidecell.cli.simulate import simulate
from tidecell.cli.terminal import note
from tidecell.cli.top import console, top
from tidecell.cli.up import up
from tidecell.client.errors import ServerError
from tidecell.specs import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(rich_help_panel="Start")(up)
app.command(rich_help_panel="Start")(simulate)
# What follows the command's first word is the command's own, even without `--`.
app.command(rich_help_panel="Jobs", context_settings={"allow_interspersed_args": False})(run)
for _command in (jobs.why, jobs.logs, jobs.wait, jobs.cancel):
    app.command(rich_help_panel="Jobs")(_command)
for _service_command in (services.scale, services.approve, services.review, colocation.calibrate):
    app.command(rich_help_panel="Services")(_service_command)
app.add_typer(importing, name="import", rich_help_panel="Start")
for _document_command in (cluster.apply, get, describe, cluster.delete):
    app.command(rich_help_panel="Any kind")(_document_command)
for _admin_command in (
    top,
    console,
    cluster.cordon,
    cluster.uncordon,
    cluster.drain,
    cluster.mark,
    cluster.pause,
    cluster.resume,
    colocation.doctor,
    backups.backup,
    backups.restore,
):
    app.command(rich_help_panel="Cluster")(_admin_command)
for _people_command in (users.login, users.logout, bills.bill, bills.report, bills.sla):
    app.command(rich_help_panel="People and bills")(_people_command)
for _name, _group in (("user", users.users), ("token", users.tokens), ("quota", bills.quota)):
    app.add_typer(_group, name=_name, rich_help_panel="People and bills")
app.command(rich_help_panel="Kubernetes")(node)
app.add_typer(exporting, name="export", rich_help_panel="Kubernetes")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tidecell {version('tidecell')}")
        raise typer.Exit


@app.callback()
def _tidecell(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Share GPUs among teams: guarantee each a shape of hardware, and lend what is idle."""


def collect_garbage_seldom() -> None:
    """The core's books are large and long-lived, so frequent collections find nothing."""
    gc.set_threshold(200_000)


def main() -> None:
    collect_garbage_seldom()
    try:
        app()
    except InputError as error:
        note(str(error))
        sys.exit(2)
    except ServerError as error:
        note(str(error))
        sys.exit(1)
