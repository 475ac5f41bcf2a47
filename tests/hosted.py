"""A core driven as the Kubernetes back end drives it, with every action audited."""

from collections import Counter
from dataclasses import replace
from itertools import count

from tests.harness import World, job
from tidecell.messages import inputs
from tidecell.messages.actions import Launch, Stop
from tidecell.messages.guests import PodName
from tidecell.messages.inputs import NodeConstraint
from tidecell.messages.reasons import Reason
from tidecell.messages.states import FINISHED, Outcome


class Hosted(World):
    """Node constraints and budgets are by name, so a service's members share theirs."""

    def __init__(self, *declarations, **options):
        self.constraints = {}  # By name and role; a role of None is every other.
        self.quotas = {}  # By name and role, and then by node.
        self.gpu_sets = {}  # By name, and then by node.
        self.beside = {}  # By name, the work that it must be near.
        self.budgets = {}
        self.undisturbed = set()  # They ask not to be disrupted.
        self.apart = set()  # Their replicas keep off each other's nodes.
        self.reports = {}
        self.found = set()  # Pods that were welcomed where they ran.
        self.pauses = 0
        self._numbers, self._told, self._terms, self._uids = {}, {}, {}, count()
        super().__init__(*declarations, **options)

    def constraint(self, name, *barred, role=None):
        """It is told with the next decision."""
        self.constraints[name, role] = frozenset(barred)

    def protect(self, name, budget="pdb"):
        self.budgets[name] = budget
        self.tell()

    def report(self, node, state="ready", gpus=0, **amounts):
        self.reports[node] = inputs.NodeReport(node, state, gpus, amounts)
        self.tell(self.reports[node])

    def welcome(self, name, online=False, service=None, node=None, gpus=(), since=None, **fields):
        stated = {
            key: fields.pop(key) for key in ("priority_class", "unrecallable") if key in fields
        }
        spec, id_ = job(name, **fields), next(self._next_id)
        guest = {
            key: tuple(self._pod(f"{name}-{key}-{i}") for i in range(role.replicas.low))
            for key, role in spec.all_roles().items()
        }
        since = self.now if since is None else since
        owner = self.service_ids[service] if service else None
        welcome = inputs.Welcome(spec, guest, online or bool(owner), since, owner, node, gpus, id_)
        self.core.accept(replace(welcome, **stated), self.now)
        self.ids[name] = next(r.id for r in self.core.lacking_terms() if r.guest is guest)
        if node:
            self.found.update(*guest.values())
        self.tell()

    def disown(self, name):
        for replica in self.replicas(name):
            self.alive.pop(replica.attempt, None)
        self.tell(inputs.Disown(self.ids[name], Reason("disowned", "it is let go")))

    def spare(self, name, *indexes):
        """Refuse the evictions of its replicas, or of some."""
        launches = ((attempt, self.alive[attempt]) for attempt in self.stopping)
        own = [(attempt, launch) for attempt, launch in launches if launch.job.name == name]
        self.refuse([a for a, launch in own if not indexes or launch.replica in indexes])

    def refuse(self, attempts):
        self.core.accept(inputs.Spared(tuple(attempts), "pdb"), self.now)
        for attempt in attempts:
            if not self.core._engine.cluster.attempts[attempt].outcome:
                del self.stopping[attempt]
                self.budgets[self.alive[attempt].job.name] = "pdb"
        self.tell()

    def attempts(self, name):
        return [replica.attempt for replica in self.replicas(name)]

    def restart(self, twin=False):
        """It keeps no twin, since terms are told only to the core that asks for them."""
        self._told.clear()
        self._terms.clear()
        super().restart()

    def _pod(self, name):
        return PodName("default", name, str(next(self._uids)))

    def _constraint_of(self, name, role):
        barred = self.constraints.get((name, role), self.constraints.get((name, None), frozenset()))
        if name in self.apart:
            going = (r for r in self.records.values() if r.job.name in self.apart)
            barred |= {replica.node for record in going for replica in record.replicas}
        quotas = self.quotas.get((name, role), {})
        spared = frozenset(self.ids[each] for each in self.beside.get(name, ()))
        tied = name in self.apart
        more = {"spared": spared, "gpu_sets": self.gpu_sets.get(name, {})}
        return NodeConstraint(barred, "they are tainted", tied, quotas, **more)

    def _tell_terms(self):
        told, lacking = inputs.SetTerms(), {r.id: r for r in self.core.lacking_terms()}
        known = {id_: r for id_, r in self.records.items() if r.state not in FINISHED}
        for id_, record in (known | lacking).items():
            keys = [(record.job.name, role) for role in record.job.all_roles()]
            numbers = tuple(self._numbers.setdefault(key, len(self._numbers)) for key in keys)
            for key, number in zip(keys, numbers, strict=True):
                if self._told.get(number) != (constraint := self._constraint_of(*key)):
                    self._told[number] = told.constraints[number] = constraint
            terms = inputs.Terms(numbers, self.budgets.get(record.job.name, ""))
            terms.do_not_disrupt = record.job.name in self.undisturbed
            if id_ in lacking or self._terms.get(id_) != terms:
                self._terms[id_] = told.workloads[id_] = terms
        self.core.accept(told, self.now)

    def _decide(self):
        cluster = self.core._engine.cluster
        protected = {a for a, r in cluster.attempts.items() if not r.outcome}
        self._tell_terms()
        actions, events = super()._decide()
        self.pauses += cluster.constraints.are_stale
        for action in actions:
            replica = cluster.attempts.get(getattr(action, "attempt", None))
            if replica and isinstance(action, Launch) and action.pod not in self.found:
                self._audit_launch(action, replica)
            elif replica and isinstance(action, Stop) and action.attempt in protected:
                evicted = replica.outcome in (Outcome.PREEMPTED, Outcome.SHRUNK)
                assert not (evicted and self.budgets.get(replica.workload.record.job.name))
                if evicted and replica.workload.class_order and replica.workload.record.outcome:
                    self._audit_classes(replica.workload, cluster.workloads)
        return actions, events

    def _audit_classes(self, victim, workloads):
        """Among one tenant's guests, no order of classes is inverted and `Never` holds."""
        reason = victim.record.reason
        claimant = workloads.get(reason.facts.get("claimant"))
        if claimant and claimant.class_order and claimant.queue is victim.queue:
            assert claimant.preempts, reason
            assert victim.class_order >= claimant.class_order, reason
            assert victim.class_order > claimant.class_order or reason.code != "priority", reason

    def _audit_launch(self, launch, replica):
        name, node = launch.job.name, replica.node
        stated = self.constraints.get((name, launch.role), self.constraints.get((name, None), ()))
        assert node.name not in stated or name in self.apart, f"{name} is barred from {node.name}"
        assert bool(launch.pod) == bool(replica.workload.record.guest)
        report = self.reports.get(node.name, inputs.NodeReport(node.name))
        assert report.state == "ready"
        running = [each for each in node.replicas() if each.attempt]
        used = Counter(report.amounts)
        for each in (*running, *node.leaving):
            used.update(each.usage())
        for resource, lent in zip(("cpu", "memory"), node.condition.harvest, strict=True):
            if report.amounts.get(resource) and replica.usage()[resource]:
                assert used[resource] <= node.model.capacity[resource] + lent, resource
        if launch.gpus:
            cards = {card for each in running for card in each.cards}
            assert len(cards) + report.gpus <= node.model.gpus
