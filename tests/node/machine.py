"""One supervised command at a time, with no server."""

import os
import sys
from pathlib import Path

from tests.live import output_in, soon
from tidecell.node.runs import Order, Runs


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.open()

    def open(self):
        self.started, self.endings = [], {}
        self.runs = Runs(self.folder / "runs", self.started.append, self._ended)

    def _ended(self, exited):
        self.endings[exited.attempt] = exited

    def start(self, command, workdir=None, **fields):
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        log = self.folder / "log"
        self.runs.start(
            "r", Order(command, str(workdir or self.folder), env, log, "main", **fields)
        )

    async def ending(self):
        exited = await soon(lambda: self.endings.get("r"))
        return exited.cause, exited.code

    def output(self, stream="stdout"):
        return output_in(self.folder / "log", stream)
