"""The commands that go into a running job."""

from tidecell.cli.entering.commands import exec, port_forward
from tidecell.cli.entering.notebooks import notebook

__all__ = ["exec", "notebook", "port_forward"]
