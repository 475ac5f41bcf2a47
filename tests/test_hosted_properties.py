"""The random histories of `test_properties`, with all that a platform adds to them.

`Hosted` audits each action against the node constraints, budgets and reports that were in force.
"""

import os
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from tests import test_properties as plain
from tests.hosted import Hosted
from tests.strategies import picks, resources, sometimes, stated
from tidecell.messages import inputs
from tidecell.messages.guests import PriorityClass
from tidecell.messages.reasons import RefusedError

every_plan_is_minimal = plain.every_plan_is_minimal
seeds_alone_decide_the_histories = plain.seeds_alone_decide_the_histories

NODES = ["big0", "big1", "big2", "big3", "small0", "small1", "plain0"]
constraints = st.lists(st.sampled_from(NODES), max_size=5)
gangs = st.fixed_dictionaries(
    {
        "learner": stated(resources=resources),
        "actor": stated(resources=resources, replicas=st.integers(1, 3)),
    }
)
guests = st.one_of(
    stated(resources=resources, replicas=st.sampled_from([1, 1, 2, 3])), stated(roles=gangs)
)
options = plain.options.map(
    lambda all_: {
        key: all_[key]
        for key in all_.keys() & {"tenant", "priority", "online", "within", "strategy"}
    }
)
classes = st.builds(
    PriorityClass, st.sampled_from(["P0", "P2", "P2", "P3"]), st.integers(0, 1), st.booleans()
)
amounts = stated(
    gpus=sometimes(st.sampled_from([1, 2, 8])),
    cpu=st.sampled_from([None, 100, 5000, 30_000]),
    memory=sometimes(st.sampled_from([2**20, 2**34])),
)


class HostedHistories(plain.Histories):
    world_type = Hosted

    @rule(
        fields=options,
        size=guests,
        barred=constraints,
        actors=sometimes(constraints),
        tied=sometimes(st.just(True)),
    )
    def welcome(self, fields, size, barred, actors, tied):
        name = f"g{len(self.world.ids)}"
        self.world.constraint(name, *barred)
        if actors is not None:
            self.world.constraint(name, *actors, role="actor")
        if tied:
            self.world.apart.add(name)
        with suppress(RefusedError):
            self.world.welcome(name, **fields, **size)

    @rule(
        tenant=st.sampled_from(plain.TENANTS),
        pods=st.lists(st.tuples(classes, guests, sometimes(st.just(True))), min_size=2, max_size=6),
    )
    def welcome_pods_of_some_classes(self, tenant, pods):
        for own, size, undisturbed in pods:
            name = f"g{len(self.world.ids)}"
            fields = {"tenant": tenant, "priority": own.priority, "priority_class": own}
            if undisturbed:
                self.world.undisturbed.add(name)
            with suppress(RefusedError):
                self.world.welcome(
                    name, unrecallable="it says so" * bool(undisturbed), **fields, **size
                )

    @rule(
        fields=options,
        asked=resources,
        node=st.sampled_from(NODES),
        gpus=sometimes(st.just((1,)), ()),
    )
    def find_a_pod(self, fields, asked, node, gpus):
        with suppress(RefusedError):
            self.world.welcome(f"g{len(self.world.ids)}", node=node, gpus=gpus, **fields, **asked)

    @rule(
        gpu=st.sampled_from([0, 0.5, 1, 2]),
        node=sometimes(st.sampled_from(NODES)),
        size=st.integers(0, 4),
    )
    def adopt_a_pod(self, gpu, node, size):
        world, fields = self.world, {"tenant": self.homes["bots"], "gpu": gpu}
        with suppress(RefusedError):
            if "lobby" not in self.serving():
                adopt = {"deployment": "moba/lobby", "scale": True}
                world.deploy("lobby", adopt=adopt, tier="silver", **fields)
            world.tell(inputs.Scale(world.service_ids["lobby"], size, found=True))
            name = f"g{len(world.ids)}"
            world.welcome(name, service="lobby", node=node, priority="P1", **fields)

    @precondition(lambda self: self.unfinished())
    @rule(which=picks)
    def disown(self, which):
        if self.world.record(name := self.pick(self.unfinished(), which)).guest:
            self.world.disown(name)

    @rule(which=picks, barred=constraints, role=sometimes(st.just("actor")))
    def move_a_constraint(self, which, barred, role):
        self.world.constraint(
            self.pick(self.unfinished() + plain.SERVICES, which), *barred, role=role
        )
        self.world.tell()

    @rule(which=picks, budget=st.sampled_from(["pdb", "pdb", ""]))
    def change_a_budget(self, which, budget):
        self.world.protect(self.pick(self.unfinished() + plain.SERVICES, which), budget)

    @rule(
        which=picks,
        used=amounts,
        state=sometimes(st.sampled_from(["cordoned", "unready", "lost"]), "ready"),
    )
    def report(self, which, used, state):
        self.world.report(self.pick(self.world.core.nodes(), which).name, state, **used)

    @precondition(lambda self: self.leavers())
    @rule(which=picks, whole=st.booleans())
    def refuse_an_eviction(self, which, whole):
        leavers = self.leavers()
        first = self.pick(leavers, which)
        own = [each for each in leavers if each.workload is first.workload] if whole else [first]
        self.world.refuse([each.attempt for each in own])

    def leavers(self):
        attempts = self.world.core._engine.cluster.attempts
        return [attempts[each] for each in self.world.stopping if each in attempts]

    def has_excuse(self):
        """Outsiders and budgets may break a guarantee, and a pod may be found on loan."""
        world = self.world
        pool = world.core._engine.cluster.pools["default"]
        return bool(pool.shared or world.budgets or world.found)


TestHostedHistories = HostedHistories.TestCase
TestHostedHistories.settings = settings(
    plain.TestHistories.settings,
    max_examples=int(os.environ.get("TIDECELL_TEST_HISTORIES", "25")),
    stateful_step_count=60,
)
