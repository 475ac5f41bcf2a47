"""`tidecell node`."""

import logging
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.terminal import note
from tidecell.messages.agents import AGENT_PORT
from tidecell.specs import InputError


def node(
    name: Annotated[str, typer.Option(help="The node's name.")],
    token_file: Annotated[
        Path,
        typer.Option(metavar="FILE", help="Holds the server's token. It may come or change later."),
    ],
    cgroup_root: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the node's /sys/fs/cgroup is mounted.")
    ],
    checkpoints: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the node's folder of checkpoints is mounted."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = AGENT_PORT,
) -> None:
    """Run the agent that measures a Kubernetes node's pods and holds back its batch work."""
    if sys.platform != "linux":
        raise InputError("the agent runs on Linux only")
    if not cgroup_root.is_dir():
        raise InputError(f"--cgroup-root: {cgroup_root} is not a folder")
    if checkpoints:
        try:
            checkpoints.chmod(0o700)  # What is inside is open to any user that its job runs as.
        except OSError as error:
            raise InputError(f"--checkpoints: {checkpoints}: {error.strerror}") from None
    # First, so that a second agent at this address ends before it lifts what the first one holds.
    with _listen(host, port) as listener:
        import asyncio

        from tidecell.node.agent.agent import Agent
        from tidecell.node.agent.server import serve
        from tidecell.node.gpus import find_gpus
        from tidecell.node.measuring.counters import allow_open_files

        logging.basicConfig(format="tidecell: %(message)s")
        allow_open_files()
        agent = Agent(name, cgroup_root, find_gpus(), checkpoints=checkpoints)
        port = listener.getsockname()[1]
        greeting = f"the agent of {name} is listening on {host} port {port}"
        asyncio.run(serve(agent, listener, token_file, checkpoints, lambda: note(greeting)))


def _listen(host: str, port: int) -> socket.socket:
    # An unset variable in a manifest would otherwise mean every address.
    if not host:
        raise InputError("--host is empty")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(f"cannot listen on {host} port {port}: {cause}") from None
