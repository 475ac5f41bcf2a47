"""A core with a back end that does as it is told, so that a test reads like its scenario."""

from datetime import datetime
from itertools import count
from zoneinfo import ZoneInfo

from tests.twins import Twins
from tidecell.control import Core
from tidecell.messages import inputs
from tidecell.messages.actions import CancelFetch, Fetch, Launch, Pull, RemoveImage, Stop, Throttle
from tidecell.messages.changeable import changed
from tidecell.messages.dependencies import Awaited
from tidecell.messages.events import Decision, Notice
from tidecell.messages.inputs import Cause
from tidecell.messages.reasons import Reason
from tidecell.messages.records import Snapshot
from tidecell.messages.signals import NodeSignals, ReplicaSignals
from tidecell.messages.states import FINISHED, Phase
from tidecell.specs import (
    Dataset,
    Event,
    Job,
    Nodes,
    NodeType,
    Pool,
    Resources,
    Service,
    Settings,
    Tenant,
)
from tidecell.specs.jobs import DEPENDENCY_KEYS

__all__ = ["Dataset", "NodeType", "Nodes", "Pool", "Settings", "Tenant", "World", "nodes", "owns"]


SHARED = {"allow-co-locate": "true"}


def at(text, zone="UTC"):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp()


def nodes(count, gpu, name="n", rack=None, labels=None, pool="default", **fields):
    """`count` nodes called n1, n2 and so on, of a type of their own."""
    defaults = {"cpu": 64, "memory": "256Gi", "gpu_memory": "24Gi" if gpu else 0}
    kind = NodeType(name=name, gpu=gpu, **defaults | fields)
    names = f"{name}[1-{count}]"
    return [kind, Nodes(names=names, type=name, rack=rack, labels=labels or {}, pool=pool)]


def owns(name, count, cell="node", type=None, **fields):
    return Tenant(name=name, guarantee=[{"cell": cell, "count": count, "type": type}], **fields)


def service(name, **fields):
    asked = {key: fields.pop(key) for key in Resources.model_fields if key in fields}
    return Service(name=name, resources=asked, **fields)


def job(name, **fields):
    asked = {key: fields.pop(key) for key in Resources.model_fields if key in fields}
    return Job(name=name, **({"resources": asked} if asked else {}), **fields)


class World:
    """Every step validates the core. Victims exit at once, unless `prompt_exits` is off."""

    def __init__(self, *declarations, prompt_exits=True, now=0.0):
        self.core = Core()
        self.now = now
        self.prompt_exits = prompt_exits
        self.failing_nodes = set()
        self.mute_versions = set()  # Their replicas never answer.
        self.address = None  # That each replica reports.
        self.ids = {}
        self.arrays = {}
        self.service_ids = {}
        self.services = {}
        self.records = {}  # As a store would keep them.
        self.stored = Snapshot()
        self.alive = {}
        self.stopping = {}
        self.stop_order = []
        self.fetches = []
        self.pulls = []
        self.removed_images = []
        self.quotas = {}  # By name.
        self.cancelled_fetches = []
        self.events = []
        self._next_id = count(1)
        self.apply(*declarations)

    def tell(self, *messages):
        for message in messages:
            self.core.accept(message, self.now)
        for _ in range(500):
            actions, events = self._decide()
            self.events += events
            self._store()
            self.core.validate()
            answers = [answer for action in actions for answer in self._perform(action)]
            timer = self.core.next_timer()
            if not answers and (timer is None or timer > self.now):
                return
            for answer in answers:
                self.core.accept(answer, self.now)
        raise AssertionError("the schedule does not settle")

    def apply(self, *declarations):
        flat = [d for each in declarations for d in (each if isinstance(each, list) else [each])]
        self.tell(inputs.Apply(configuration=self.core.configuration.applying(flat)))

    def delete(self, kind, name):
        self.tell(inputs.Apply(configuration=self.core.configuration.without(kind, name)))

    def submission(self, name, online=False, **fields):
        spec = job(name, **fields)
        after, expects = self.awaited_by(spec)
        return inputs.Submission(next(self._next_id), spec, after, online=online, expects=expects)

    def awaited_by(self, spec):
        named = (
            (key, self.arrays.get(name) or [self.ids[name]]) for key, name in spec.dependencies
        )
        return Awaited.of(named)

    def submit_array(self, name, array, **fields):
        spec = job(name, array=array, **fields)
        after, expects = self.awaited_by(spec)
        members = [
            inputs.Submission(next(self._next_id), member, after, name, index, expects=expects)
            for index, member in spec.members()
        ]
        self.submit_together(*members)
        self.arrays[name] = [each.id for each in members]

    def submit(self, name, **fields):
        self.submit_together(self.submission(name, **fields))

    def deploy(self, name, **fields):
        known = self.core.service(self.service_ids.get(name, 0))
        id_ = known.record.id if known else next(self._next_id)
        deployment = inputs.Deployment(id_, service(name, **fields))
        self.core.accept(inputs.Apply(deployments=(deployment,)), self.now)
        self.service_ids[name] = id_
        self.tell()

    def plan(self, name, **fields):
        self.tell(inputs.Apply(events=(Event(name=name, **fields),)))

    def scale(self, name, replicas):
        self.tell(inputs.Scale(self.service_ids[name], replicas))

    def sample(self, name, load, p99=None, each=None):
        """`each` gives a ready replica's figures, from its status."""
        ready = self.members(name, "ready") if each else ()
        replicas = tuple(inputs.ReplicaSample(m.attempt, **each(m)) for m in ready)
        self.tell(inputs.Sampled(self.service_ids[name], load, p99, replicas))

    def load(self, name, load, seconds, every=10, **figures):
        for _ in range(seconds // every):
            self.sample(name, load, **figures)
            self.advance(every)

    def measure(self, uses, times=1, p99=None, load=None, node="n1", **signals):
        """Samples of a node, 5 s apart. `uses` has the signals of each workload, by name."""
        for _ in range(times):
            here = {a: launch for a, launch in self.alive.items() if launch.node == node}
            replicas = [ReplicaSignals(a, **uses.get(at.job.name, {})) for a, at in here.items()]
            samples = {
                at.workload: inputs.Sampled(
                    at.workload, load, p99, (inputs.ReplicaSample(a, load),)
                )
                for a, at in here.items()
                if at.revision and (p99 or load)
            }
            self.tell(*samples.values(), NodeSignals(node, replicas=replicas, **signals))
            self.advance(5)

    def members(self, name, *states):
        members = self.core.service(self.service_ids[name]).members
        return [each for each in members if not states or each.state in states]

    def ready(self, name):
        return len(self.members(name, "ready"))

    def wanted(self, name):
        return self.services[self.service_ids[name]].wanted

    def submit_many(self, prefix, number, **fields):
        names = [f"{prefix}{i}" for i in range(number)]
        self.submit_together(*(self.submission(name, **fields) for name in names))
        return names

    def submit_together(self, *submissions):
        self.core.accept(inputs.Apply(submissions), self.now)
        self.ids |= {each.job.name: each.id for each in submissions}
        self.tell()

    def finish(self, *names, code=0):
        ids = {self.ids[name] for name in names}
        self.exit([a for a, launch in self.alive.items() if launch.workload in ids], code=code)

    def exit(self, attempts, cause=Cause.EXITED, code=0):
        attempts = list(attempts)
        for attempt in attempts:
            del self.alive[attempt]
            self.stopping.pop(attempt, None)
        self.tell(*(inputs.Exited(attempt, cause, code) for attempt in attempts))

    def confirm_exits(self):
        self.exit(self.stopping, Cause.STOPPED, None)

    def cancel(self, name):
        self.tell(inputs.Cancel(self.ids[name]))

    def update(self, *names, role=None, **changes):
        """Returns the codes of its warnings."""
        revisions = []
        for record in map(self.record, names):
            new = changed(record.job, changes, role)
            awaited = self.awaited_by(new) if changes.keys() & set(DEPENDENCY_KEYS) else None
            revisions.append(inputs.Revision(record.id, new, awaited))
        message = inputs.Update(tuple(revisions), Reason("updated", "it was changed"))
        warnings = self.core.foresee(message, self.now)
        self.tell(message)
        return [each.code for each in warnings]

    def hold(self, name):
        self.tell(inputs.Hold(self.ids[name]))

    def release(self, name):
        self.tell(inputs.Release(self.ids[name]))

    def requeue(self, name):
        self.tell(inputs.Requeue(self.ids[name]))

    def rerun(self, name, **changes):
        old = self.record(name)
        again = inputs.Submission(old.id, changed(old.job, changes), (), old.array, old.array_index)
        self.tell(inputs.Rerun((again,), (old,)))

    def checkpoint(self, *names):
        self.tell(*(inputs.Checkpointed(self.ids[name]) for name in names))

    def break_node(self, node, *gpus, broken=True):
        self.tell(inputs.SetHealth(node, broken, gpus))

    def advance(self, seconds):
        end = self.now + seconds
        while (timer := self.core.next_timer()) is not None and timer <= end:
            self.now = max(self.now, timer)
            self.tell()
        self.now = end

    def restart(self, twin=False):
        """Rebuild the core from what was stored, as the server does.

        With `twin` the old core goes on beside it, and any difference between them fails the test.
        """
        self.stored.workloads = [r for r in self.records.values() if r.state not in FINISHED]
        self.stored.services = [s for s in self.services.values() if s.finished_at is None]
        self.stored.learned = self.core.learned()
        original, self.core = getattr(self.core, "original", self.core), Core(self.stored, self.now)
        if twin:
            # A rebuild looks at every queue and loan once, and past usage has decayed meanwhile.
            original._engine.advance(self.now)
            original._engine.wake_all()
            for node in original._engine.cluster.nodes.values():
                original._engine.dirty.offer_seats(node)
            self.core = Twins(self.core, original)
        self.tell(inputs.Reconcile(frozenset(self.alive)))

    def record(self, name):
        return self.records[self.ids[name]]

    def state(self, name):
        return self.record(name).state.value

    def replicas(self, name):
        active = (Phase.PLACED, Phase.LAUNCHED, Phase.RUNNING)
        found = [replica for replica in self.record(name).replicas if replica.phase in active]
        return sorted(found, key=lambda replica: (replica.role, replica.index))

    def size(self, name):
        return len(self.replicas(name))

    def nodes_of(self, name):
        return [replica.node for replica in self.replicas(name)]

    def gpus_of(self, name):
        return [gpu for replica in self.replicas(name) for gpu in replica.gpus]

    def loans(self, name):
        return sum(replica.seat is None for replica in self.replicas(name))

    def running(self):
        return {name for name in self.ids if self.state(name) == "running"}

    def decisions(self, *kinds):
        return [e for e in self.events if isinstance(e, Decision) and e.kind in kinds]

    def stopped(self):
        """The jobs that were stopped or killed, in order."""
        ended = self.decisions("stopped", "finished")
        return [event.name for event in ended if event.outcome == "preempted"]

    def alerts(self):
        return [e.reason.code for e in self.events if isinstance(e, Notice) and e.alert]

    def why(self, name):
        explanation = self.core.explain((self.ids | self.service_ids)[name], self.now)
        self.core.validate()
        return explanation

    def node(self, name):
        return next(node for node in self.core.nodes() if node.name == name)

    def tenant(self, name):
        return next(tenant for tenant in self.core.tenants() if tenant.name == name)

    def _decide(self):
        return self.core.decide(self.now)

    def _store(self):
        changes = self.core.take_changes()
        self.records |= {record.id: record for record in changes.workloads}
        self.stored.configuration = changes.configuration or self.stored.configuration
        self.services |= {record.id: record for record in changes.services}
        if changes.calendar is not None:
            self.stored.calendar = changes.calendar
        known = self.stored.histories | changes.histories
        self.stored.histories = {node: each for node, each in known.items() if each}
        self.stored.conditions = changes.conditions or self.stored.conditions

    def _perform(self, action):
        if isinstance(action, Stop) and action.attempt in self.alive:
            self.stop_order.append(self.alive[action.attempt].job.name)
        match action:
            case Launch(node=node) if node in self.failing_nodes:
                yield inputs.Exited(action.attempt, Cause.NODE_FAULT, None)
            case Launch():
                self.alive[action.attempt] = action
                yield inputs.Started(action.attempt, address=self.address)
                version = action.job.env.get("TIDECELL_VERSION")
                if action.revision and version not in self.mute_versions:
                    yield inputs.Probed(action.attempt, answers=True)
            case Stop() if self.prompt_exits or action.attempt not in self.alive:
                self.alive.pop(action.attempt, None)
                yield inputs.Exited(action.attempt, Cause.STOPPED, None)
            case Stop():
                self.stopping[action.attempt] = action
            case Fetch():
                self.fetches.append((action.node, action.dataset.name))
            case Pull():
                self.pulls.append(action)
            case RemoveImage():
                self.removed_images.append((action.node, action.pinned))
            case CancelFetch():
                self.cancelled_fetches.append((action.node, action.dataset))
            case Throttle():
                self.quotas = {self.alive[a].job.name: q for a, q in action.quotas.items()}
