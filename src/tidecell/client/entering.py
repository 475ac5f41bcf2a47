"""The client's calls that go into a running job. Their modules load only when they are needed."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tidecell.client.governing import Data
from tidecell.client.requests import segment
from tidecell.client.workloads import Reference, Workloads
from tidecell.messages.tunnels import LONGEST_MESSAGE, OWN_PORT
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.channels import Route
    from tidecell.client.forwarding import Forwarding
    from tidecell.client.processes import Process


class Entering(Workloads):
    """A part of `Client`. By default they enter the first replica of the leader or first role."""

    def spawn(
        self,
        job: Reference,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        workdir: str | os.PathLike[str] | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        role: str | None = None,
        replica: int | None = None,
    ) -> "Process":
        """Start a command in a replica's account, environment and limits. Use it in `with`.

        A string runs in a shell. `terminal` gives it one, of so many rows and columns.
        """
        from tidecell.client.processes import Process

        request = {
            "command": command if isinstance(command, str) else list(map(str, command)),
            "env": {name: str(value) for name, value in (env or {}).items()},
            "workdir": workdir and os.fspath(workdir),
            "stdin": stdin,
            "terminal": terminal,
        }
        if len(json.dumps(request)) > LONGEST_MESSAGE:
            raise InputError(f"the command and its variables are over {LONGEST_MESSAGE >> 20}Mi")
        return Process(self._route(job, "exec", role, replica), request)

    def exec(
        self,
        job: Reference,
        command: str | Sequence[str],
        *,
        input: bytes | str | None = None,
        **options: Any,
    ) -> Data:
        """Run a command as `spawn` does, and give its `exit_code`, `stdout` and `stderr`."""

        def feed(data: bytes) -> None:
            process.write(data)
            process.close_input()

        written = {"stdout": bytearray(), "stderr": bytearray()}
        with self.spawn(job, command, stdin=input is not None, **options) as process:
            if input is not None:
                data = input.encode() if isinstance(input, str) else input
                threading.Thread(target=feed, args=[data], daemon=True).start()
            for stream, piece in process:
                written[stream] += piece
        texts = {stream: each.decode(errors="replace") for stream, each in written.items()}
        return {"exit_code": process.exit_code, **texts}

    def port_forward(
        self,
        job: Reference,
        port: int = OWN_PORT,
        local_port: int = 0,
        *,
        address: str = "127.0.0.1",
        role: str | None = None,
        replica: int | None = None,
    ) -> "Forwarding":
        """Carry connections to a port of a replica's, by default its `TIDECELL_PORT`.

        Use it in `with`. Its `port` is the local one, which by default is any that is free.
        """
        from tidecell.client.forwarding import Forwarding, listen

        if not 0 <= port < 2**16:
            raise InputError(f"{port} is not a port; those go up to 65535")
        # By its id from here on, since a later job may take the name.
        id_ = self._route(job, f"ports/{port}", role, replica).ask()["job"]
        route = self._route(id_, f"ports/{port}", role, replica)
        return Forwarding(route, listen(address, local_port), id_)

    def notebook(
        self, job: Reference | None = None, local_port: int = 0, **fields: Any
    ) -> "Forwarding":
        """Submit a Jupyter server with those fields, or find one, and forward a port to it.

        It returns once Jupyter answers, and its `url` is the link. Closing it leaves the job.
        """
        from tidecell.client.forwarding import listen
        from tidecell.client.notebooks import open_notebook, submit_notebook

        if job is not None and fields:
            raise InputError(f"{job} has its settings already, so it takes no {min(fields)}")
        listen("127.0.0.1", local_port).close()  # So that a port in use costs no job.
        if job is not None:
            return open_notebook(self, job, local_port)
        submitted = submit_notebook(self, fields)["id"]
        try:
            return open_notebook(self, submitted, local_port)
        except BaseException:
            self.cancel(submitted)
            raise

    def _route(self, job: Reference, end: str, role: str | None, replica: int | None) -> "Route":
        from tidecell.client.channels import Route

        tenant, _, name = str(job).rpartition("/")
        query = {"tenant": tenant or None, "role": role, "replica": replica}
        return Route(self._server, f"/jobs/{segment(name)}/{end}", query)
