"""What a replica's supervisor is told to run."""

import json
import sys
from importlib.resources import files

from tidecell.messages.actions import Launch
from tidecell.node import watcher
from tidecell.specs.base import Command, argv_of

_PRIVATE_RAY = str(files("tidecell.node") / "private_ray.py")
_OBJECT_STORE = 0.3  # Of its memory, as in Ray.
_LEAST_STORE, _USUAL_STORE = 80 * 2**20, 2**30


def command_of(launch: Launch, addresses: dict[str, list[str]]) -> Command:
    if launch.adopt:
        return (sys.executable, "-I", "-S", watcher.__file__, *launch.adopt.target())
    command = launch.job.all_roles()[launch.role].command or launch.job.command
    assert command or launch.job.runtime
    if not command:
        return ()  # Its image has one.
    return _in_private_ray(launch, addresses, command) if launch.job.ray else command


def _in_private_ray(launch: Launch, addresses: dict[str, list[str]], command: Command) -> Command:
    roles = launch.job.roles
    head = next(name for name, role in roles.items() if role.leader)
    store = max(_LEAST_STORE, int(launch.memory * _OBJECT_STORE)) if launch.memory else _USUAL_STORE
    node = {
        "num_cpus": max(launch.cpu // 1000, int(launch.cpu > 0)),
        "num_gpus": len(launch.gpus),
        "memory": launch.memory - store if launch.memory > store else None,
        "object_store_memory": store,
        "resources": roles[launch.role].resources.custom,
    }
    nodes = sum(role.replicas.low for role in roles.values())
    options = json.dumps({"head": addresses[head][0], "nodes": nodes, "node": node})
    return ("python3", _PRIVATE_RAY, options, *(argv_of(command) if launch.role == head else ()))
