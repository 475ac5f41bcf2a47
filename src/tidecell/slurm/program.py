"""What the commands share as programs: their start, their messages and their exit codes."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from tidecell.client.errors import ServerError
from tidecell.specs.errors import InputError

_name = "slurm"


class HelpAskedError(Exception):
    """Its text is all that the command has to print."""


def run(command: str) -> NoReturn:
    global _name
    _name = command
    for name in ("stdin", "stdout", "stderr"):
        # Or a connection would take the number of one that was closed, and get tasks' output.
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        code = import_module(f"tidecell.slurm.commands.{command}").main(sys.argv[1:])
        sys.stdout.flush()
    except HelpAskedError as text:
        print(text, flush=True)
        code = 0
    except (InputError, ServerError) as error:
        say(f"error: {error}")
        code = 1
    except SystemExit as leaving:
        code = leaving.code
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    # Threads may still be reading a terminal, and there is nothing left to flush.
    os._exit(code)


def say(text: str) -> None:
    print(f"{_name}: {text}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")
