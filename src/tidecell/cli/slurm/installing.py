"""`tidecell slurm install`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.terminal import say

slurm = typer.Typer(no_args_is_help=True, help="Run Slurm's scripts and launchers unchanged.")


@slurm.command()
def install(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder for them alone.")],
) -> None:
    """Put sbatch, srun, squeue and the rest in a folder, to be added to PATH."""
    from tidecell.slurm.installing import install_commands

    folder = folder.expanduser().absolute()
    say(f"Installed {', '.join(install_commands(folder))}. To use them:")
    print(f'export PATH={shlex.quote(str(folder))}:"$PATH"')
