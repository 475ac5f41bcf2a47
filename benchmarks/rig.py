"""A core on eight equal tenants, driven as a server would drive it."""

from itertools import count

from tidecell.control import Core
from tidecell.messages import inputs
from tidecell.messages.actions import Launch, Stop
from tidecell.messages.records import Snapshot
from tidecell.specs import Configuration, Job, Nodes, NodeType, Settings, Tenant

TENANTS = [f"t{number}" for number in range(8)]
SIZES = (1, 2, 4, 8)


class Rig:
    def __init__(self, gpus, lending=True, guarantees=True, declared=()):
        """`declared` are other nodes and tenants, in place of its own."""
        nodes = gpus // 8
        levels = {"switch": 2, "numa": 4}
        guarantee = [{"cell": "node", "count": nodes // len(TENANTS)}] if guarantees else []
        tenants = [Tenant(name=name, guarantee=guarantee) for name in TENANTS]
        declarations = [
            NodeType(name="h", cpu=96, memory="1Ti", gpu=8, gpu_memory="80Gi", levels=levels),
            Settings(lending=lending),
            *(declared or [Nodes(names=f"h-[1-{nodes}]"), *tenants]),
        ]
        self.core = Core(Snapshot(Configuration().applying(declarations)))
        self.now = 0.0
        self._ids = count(1)
        self._templates = {}

    def submission(self, tenant, gpu, cpu=None, **fields):
        """Parsing a job is the API's work, so it is done before any clock starts."""
        key = (tenant, gpu, cpu, *fields.items())
        if key not in self._templates:
            resources = {"gpu": gpu, "cpu": cpu}
            self._templates[key] = Job(name="j", tenant=tenant, resources=resources, **fields)
        id_ = next(self._ids)
        return inputs.Submission(id_, self._templates[key].model_copy(update={"name": f"j{id_}"}))

    def step(self, *messages):
        """Take some inputs and decide, with victims exiting at once. Returns the launches."""
        core, launches = self.core, []
        self.now += 0.001
        while messages:
            for message in messages:
                core.accept(message, self.now)
            messages = []
            for action in core.decide(self.now)[0]:
                if isinstance(action, Launch):
                    launches.append(action)
                elif isinstance(action, Stop):
                    messages.append(inputs.Exited(action.attempt, inputs.Cause.STOPPED, None))
        core.forget_changes()
        return launches
