"""The far end of a tunnel: a command in a replica of this machine, or one of its ports."""

from tidecell.messages.tunnels import Destination, Exec, Tunnel, TunnelError
from tidecell.node.runs import Runs
from tidecell.node.tunnels.commands import start_command
from tidecell.node.tunnels.connections import connect


async def open_tunnel(runs: Runs, attempt: str, destination: Destination) -> Tunnel:
    held, supervisor = runs.confinements().get(attempt), runs.supervisor_of(attempt)
    if not (held and supervisor):
        raise TunnelError("it has ended")
    if isinstance(destination, Exec):
        return await start_command(runs.folder_of(attempt), held, destination)
    return await connect(supervisor, destination)
