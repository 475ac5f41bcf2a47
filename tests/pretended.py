"""`tidecell`, with a back end whose nodes are only declared, and which starts no process."""

from tidecell import InputError
from tidecell.messages.inputs import Cause, Exited, Started
from tidecell.messages.tunnels import TunnelError
from tidecell.node.logs import Excerpt
from tidecell.server import serve
from tidecell.server.platforms import Platform


class Pretended(Platform):
    name, can_switch_accounts, reconciler, archives = "local", None, None, None
    can_extend_time_limits = True
    machines = None

    def connect(self, tell):
        self._tell, self._alive, self.hardware = tell, set(), self
        return self

    def applying(self, configuration, declarations):
        return configuration.applying(declarations)

    def without(self, configuration, kind, name):
        return configuration.without(kind, name)

    def admit(self, document, _):
        return document

    def launch(self, launch, _):
        self._alive.add(launch.attempt)
        self._tell(Started(launch.attempt, launch.job.env.get("PRETENDED_ADDRESS")))

    def stop(self, stop):
        self._tell(Exited(stop.attempt, Cause.STOPPED, None))

    def limit(self, _):
        pass

    announce = public_address = limit

    def survey(self):
        return frozenset(self._alive)

    def release(self, attempt):
        self._alive.discard(attempt)

    def read_log(self, *_):
        return Excerpt([], 0)

    def checkpoint_dir(self, *_):
        return ""

    def read_files(self, *_):
        raise InputError("a pretended job writes nothing")

    async def open_tunnel(self, *_):
        raise TunnelError("a pretended job has no process")

    def checks(self, _):
        return []

    def fetch(self, _):
        pass

    cancel_fetch = discard = fetch

    async def find_checkpoints(self, _):
        return set()

    async def measure(self, set_aside):
        return []

    async def open(self, _):
        pass

    async def close(self, _):
        pass


def pretend():
    serve.platform_for = lambda *_: Pretended()
