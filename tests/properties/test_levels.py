"""The random histories again, on random trees of levels, with segments and domains guaranteed."""

import os
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from tests import test_properties as plain
from tests.harness import Dataset, Nodes, Pool, Settings, Tenant
from tests.strategies import SERVICES, TENANTS, TYPES, services, sometimes, stated
from tests.test_properties import every_plan_is_minimal, seeds_alone_decide_the_histories
from tidecell.engine.placement.admission import admit
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.state.plan import Plan
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Topology

__all__ = ["every_plan_is_minimal", "seeds_alone_decide_the_histories"]

LEVELS = ["spine", "block", "rack"]
levels = st.sampled_from(LEVELS)
# A node is its type and its domain at each level. A few have none at some level.
names = st.sampled_from(["x", "x", "x", "x", "y", "y", "y", ""])
machines = st.tuples(st.sampled_from(["big", "big", "big", "small"]), names, names, names)
guarantees = st.one_of(
    stated(cell=levels, within=sometimes(levels), count=st.sampled_from([1, 1, 2])),
    stated(cell=st.just("node"), within=levels, count=st.integers(1, 3)),
    stated(cell=st.sampled_from(["node", "numa"]), count=st.integers(1, 3)),
).map(lambda guarantee: guarantee | {"type": "big"})
owners = st.builds(
    Tenant,
    name=st.sampled_from(TENANTS),
    guarantee=st.lists(guarantees, min_size=1, max_size=2),
    limit=sometimes(st.just({"gpu": 40}), {}),
)
layouts = stated(
    tenant=st.sampled_from(TENANTS),
    priority=st.sampled_from(["P2", "P2", "P2", "P3", "P1"]),
    resumable=st.just(True),
    time_limit=sometimes(st.just(3000)),
    strategy=sometimes(st.sampled_from(["spread", "strict_spread"])),
    within=st.one_of(st.none(), levels),
    segment=st.sampled_from([None, 1, 2, 2, 3]),
)
gangs = stated(
    gpu=st.sampled_from([8, 8, 4, 2, 0.5]),
    replicas=st.sampled_from(["2", "3", "4", "5", "6", "2..4", "2..6", "3..6"]),
)


class LevelHistories(plain.Histories):
    """`validate()` checks that each gang and each segment keeps to one domain."""

    measure_a_node = None

    @initialize(
        used=st.sets(levels, min_size=1),
        hardware=st.lists(machines, min_size=4, max_size=12),
        declared=st.lists(owners, max_size=6),
        lending=sometimes(st.just(False), True),
        prompt_exits=st.booleans(),
    )
    def build(self, used, hardware, declared, lending, prompt_exits):
        topology = Topology(levels={level: level for level in LEVELS if level in used})
        nodes = [
            Nodes(names=f"big{i}", type=kind, labels={k: v for k, v in zip(LEVELS, path) if v})  # noqa: B905
            for i, (kind, *path) in enumerate(hardware)
        ]
        data = Dataset(name="replays", size="1Gi", nodes="big0", fetch="true")
        declarations = TYPES, topology, nodes, data, Pool(name="default"), Settings(lending=lending)
        self.world = self.world_type(*declarations, prompt_exits=prompt_exits)
        for tenant in declared:
            self.declare(tenant)
        self.seen = 0
        self.homes = dict(zip(SERVICES, TENANTS, strict=False))
        self.world.mute_versions.add("mute")

    @rule(tenant=owners)
    def guarantee_a_domain(self, tenant):
        self.declare(tenant)

    @rule(
        jobs=st.lists(st.tuples(layouts, gangs), min_size=1, max_size=4),
        level=sometimes(st.sampled_from([*LEVELS, "node"])),
    )
    def submit_gangs(self, jobs, level):
        for layout, size in jobs:
            fields = layout | ({"segment_within": level} if "segment" in layout else {})
            # An elastic size that is no multiple of the segment is refused as it is read.
            with suppress(ValueError):
                self.submit([(fields, size, 1)], after=None)

    @rule(fields=services, level=levels)
    def spread_a_service(self, fields, level):
        self.deploy(fields | {"spread_over": level})

    @invariant()
    def a_free_guaranteed_domain_can_be_had(self):
        core = self.world.core
        cluster = core._engine.cluster
        if core.paused or cluster.pools["default"].online:
            return
        for owner, nodes in cluster.allotment.nodes.items():
            cells = [node.fixed_cell for node in nodes if node.fixed_cell]
            free = [
                cell.node
                for cell in cells
                if cell.commons.owner is owner and cell.room is cell.kind.empty
            ]
            for level in () if any(t.cap for t in owner.lineage) else LEVELS:
                for domain in {node.domains.get(level) for node in free} - {None}:
                    count = sum(domain.has(node) and node.model.gpus == 8 for node in free)
                    assert not count or self.can_seat(owner.name, count, level), f"{owner}: {level}"

    def can_seat(self, tenant, replicas, level):
        world, cluster = self.world, self.world.core._engine.cluster
        fields = {"tenant": tenant, "priority": "P3", "gpu": 8, "replicas": replicas}
        for layout in ({"within": level}, {"segment": replicas, "segment_within": level}):
            try:
                (probe,) = admit(
                    cluster, [world.submission("probe", **fields, **layout)], world.now
                )
            except RefusedError:
                # A replacement can give it a shape that its own nodes do not have.
                return any(stock.replaced for stock in cluster.pools["default"].stocks.values())
            allocation = Allocation(cluster, probe, probe.shape.minimum, Plan(world.now), True)
            made = allocation.make(evicting=False)
            allocation.plan.roll_back()
            if not made:
                return False
        return True


TestLevelHistories = LevelHistories.TestCase
TestLevelHistories.settings = settings(
    plain.TestHistories.settings, max_examples=int(os.environ.get("TIDECELL_TEST_HISTORIES", "80"))
)


class RestartedLevelHistories(LevelHistories, plain.RestartedHistories):
    """The core is rebuilt after every step, beside a twin that never is."""


TestRestartedLevelHistories = RestartedLevelHistories.TestCase
TestRestartedLevelHistories.settings = settings(
    TestLevelHistories.settings, max_examples=int(os.environ.get("TIDECELL_TEST_HISTORIES", "30"))
)
