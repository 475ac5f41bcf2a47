"""Random clusters and random histories, with the rules checked after every step."""

import itertools
import os
import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.harness import Dataset, Nodes, Pool, Settings, World
from tests.minimal_plans import Place, could_stay
from tests.properties.guarantees import may_wait, try_a_seat
from tests.strategies import (
    SERVICES,
    TENANTS,
    TYPES,
    changes,
    options,
    picks,
    replicas,
    roles,
    services,
    sizes,
    sometimes,
    tenants,
)
from tidecell.control import Core
from tidecell.engine.explain.why import explain
from tidecell.engine.scheduling import settlement
from tidecell.engine.snapshot import snapshot_of
from tidecell.engine.state.plan import EvictionCause
from tidecell.messages import inputs
from tidecell.messages.events import Decision, StayBegan, StayEnded
from tidecell.messages.health import Verdict
from tidecell.messages.mentions import told
from tidecell.messages.reasons import RefusedError
from tidecell.messages.states import FINISHED
from tidecell.specs import HealthCheck as NodeCheck
from tidecell.specs import InputError, Window
from tidecell.specs.jobs import DEPENDENCY_KEYS


class Histories(RuleBasedStateMachine):
    """`World` calls `validate()` after every decision, and fails if one instant never ends."""

    world_type = World
    has_samples = False

    def __init__(self):
        super().__init__()
        self.sessions, self.serials = {}, itertools.count()
        self.attempts = set()
        # The jobs that were on loan when they were updated, and the attempts that were leaving.
        self.lent, self.leaving = set(), set()

    @initialize(
        big=st.integers(1, 4),
        small=st.integers(0, 2),
        declared=st.lists(tenants, max_size=5),
        lending=sometimes(st.just(False), True),
        ceiling=sometimes(sometimes(st.just(0.75), 1), 1),
        prompt_exits=st.booleans(),
        homes=st.tuples(*[st.sampled_from(TENANTS)] * len(SERVICES)),
    )
    def build(self, big, small, declared, lending, ceiling, prompt_exits, homes):
        counts = {"big": big, "small": small, "plain": 1}
        hardware = [
            Nodes(
                names=f"{kind}{i}",
                type=kind,
                rack=f"r{i // 2}",
                labels={"zone": i % 2, "allow-co-locate": i != 2},
            )
            for kind, count in counts.items()
            for i in range(count)
        ]
        data = Dataset(name="replays", size="1Gi", nodes="big0", fetch="true")
        pool = Pool(name="default", offline_ceiling=ceiling)
        self.world = self.world_type(
            TYPES, hardware, data, pool, Settings(lending=lending), prompt_exits=prompt_exits
        )
        for tenant in declared:
            self.declare(tenant)
        self.seen = 0
        self.homes = dict(zip(SERVICES, homes, strict=True))
        self.world.mute_versions.add("mute")

    @rule(tenant=tenants)
    def declare(self, tenant):
        before = self.world.core.snapshot()
        try:
            self.world.apply(tenant)
        except RefusedError:
            assert self.world.core.snapshot() == before

    @rule(
        jobs=st.lists(st.tuples(options, sizes, st.integers(1, 3)), min_size=1, max_size=4),
        after=sometimes(picks),
    )
    def submit(self, jobs, after):
        for fields, size, copies in jobs:
            earlier = self.pick(self.unfinished(), after) if after else None
            waits = {DEPENDENCY_KEYS[after % 3]: earlier} if earlier else {}
            with suppress(RefusedError):
                self.world.submit_many(
                    f"j{len(self.world.ids)}-", copies, **fields, **size, **waits
                )

    @rule(fields=options, size=sizes, array=st.sampled_from(["3%1", "4%2"]))
    def sweep(self, fields, size, array):
        fields = {key: value for key, value in fields.items() if key != "online"}
        with suppress(RefusedError):
            self.world.submit_array(f"j{len(self.world.ids)}", array, **fields, **size)

    @precondition(lambda self: len(self.unfinished()) < 10)
    @rule(
        tenant=st.sampled_from(TENANTS),
        priority=st.sampled_from(["P2", "P2", "P3"]),
        sizes=st.lists(st.tuples(st.sampled_from([1, 2, 4]), replicas), min_size=2, max_size=3),
    )
    def crowd(self, tenant, priority, sizes):
        """Nobody is evicted until the cluster is full, which single jobs seldom achieve."""
        fields = {"tenant": tenant, "priority": priority}
        self.submit([(fields, {"gpu": gpu, "replicas": n}, 4) for gpu, n in sizes], after=None)

    @rule(fields=services)
    def deploy(self, fields):
        with suppress(RefusedError):
            self.world.deploy(**fields, tenant=self.homes[fields["name"]])

    @precondition(lambda self: self.serving())
    @rule(
        which=picks, size=st.integers(1, 8), how=st.sampled_from(["load", "hand", "event", "end"])
    )
    def resize_a_service(self, which, size, how):
        world, name = self.world, self.pick(self.serving(), which)
        with suppress(RefusedError):
            if how == "load":
                self.drop_the_twin()
                world.load(name, 90 * size, seconds=20)
            elif how == "hand":
                world.scale(name, size)
            elif how == "event":
                when = {"start": "+10m", "duration": "1h", "approved": True}
                world.plan(f"e{which % 3}", **when, services={name: {"replicas": size}})
            elif size == 1:
                world.tell(inputs.DeleteService(world.service_ids[name]))

    @precondition(lambda self: self.serving())
    @rule(which=picks, starts=st.integers(0, 3), ends=st.integers(0, 2))
    def make_matches(self, which, starts, ends):
        world = self.world
        id_ = world.service_ids[self.pick(self.serving(), which)]
        for session in world.core.sessions(id_)[:ends]:
            del self.sessions[id_, session.id]
            world.tell(inputs.EndSession(id_, session.id))
        for name in (f"s{next(self.serials)}" for _ in range(starts)):
            with suppress(RefusedError):
                world.core.accept(inputs.StartSession(id_, name), world.now)
                (self.sessions[id_, name],) = world.core.sessions(id_, name)
                world.tell()

    @invariant()
    def no_session_is_cut_or_shares_a_place(self):
        world = self.world
        ended = {e.attempt: e.outcome for e in world.events if isinstance(e, StayEnded)}
        for (id_, name), session in list(self.sessions.items()):
            if world.core.sessions(id_, name) == [session]:
                assert session.attempt in self.running_attempts()
                continue
            del self.sessions[id_, name]
            if session.ends_at > world.now and not world.services[id_].deleted:
                assert ended.get(session.attempt) not in ("cancelled", "preempted")
        assert max(Counter(s.attempt for s in self.sessions.values()).values(), default=0) <= 2

    @precondition(lambda self: self.world.core.configuration.tenants)
    @rule(minutes=st.sampled_from([0, 10]))
    def open_a_window(self, minutes):
        start = datetime.fromtimestamp(self.world.now + 60 * minutes, UTC).strftime("%F %R")
        limited = (t.name for t in self.world.core.configuration.tenants if t.limit.gpu)
        if limits := {name: {"gpu": 20} for name in limited}:
            with suppress(RefusedError):
                self.world.apply(Window(name="w", start=start, duration="1h", limits=limits))

    @precondition(lambda self: self.serving())
    @rule(
        which=picks,
        busy=st.sampled_from([0.1, 0.1, 3]),
        hurt=st.booleans(),
        disk=sometimes(st.just(1e9)),
    )
    def measure_a_node(self, which, busy, hurt, disk):
        world = self.world
        if hosts := [launch.node for launch in world.alive.values() if launch.revision]:
            uses = {name: {"cpu": 1, "disk": disk} for name in world.ids}
            own = {
                "cpu": busy,
                "memory": int(busy * 2**30),
                "run_queue_delay": 0.9 * hurt,
                "disk": disk,
            }
            uses |= dict.fromkeys(SERVICES, own)
            self.drop_the_twin()
            world.measure(uses, times=12, p99=0.1 if hurt else 0.001, node=self.pick(hosts, which))

    @precondition(lambda self: self.jobs_alive())
    @rule(which=picks, code=sometimes(st.just(1), 0))
    def finish_a_job(self, which, code):
        self.world.finish(self.pick(self.jobs_alive(), which), code=code)

    @precondition(lambda self: self.world.alive)
    @rule(which=picks, cause=st.sampled_from(inputs.Cause))
    def end_one_replica(self, which, cause):
        self.world.exit([self.pick(list(self.world.alive), which)], cause)

    @rule(fields=options, roles=roles)
    def submit_a_gang(self, fields, roles):
        self.submit([(fields, {"roles": roles}, 1)], after=None)

    @precondition(lambda self: any(each.job.roles for each in self.world.alive.values()))
    @rule(which=picks, times=st.sampled_from([1, 2, 9]), is_lost=sometimes(st.just(True), False))
    def crash_a_replica_of_a_role(self, which, times, is_lost):
        def place_of(launch):
            return launch.workload, launch.role, launch.replica

        world, cause = self.world, inputs.Cause.LOST if is_lost else inputs.Cause.EXITED
        place = self.pick(
            [place_of(each) for each in world.alive.values() if each.job.roles], which
        )
        for time in range(times):
            world.advance(40 * (time > 1))
            world.exit([a for a, each in world.alive.items() if place_of(each) == place], cause, 1)

    @precondition(lambda self: self.world.stopping)
    @rule()
    def victims_exit(self):
        self.world.confirm_exits()

    @precondition(lambda self: self.world.fetches)
    @rule(succeeded=sometimes(st.just(False), True))
    def end_a_fetch(self, succeeded):
        self.world.tell(inputs.Fetched(*self.world.fetches.pop(), succeeded))

    @precondition(lambda self: self.unfinished())
    @rule(which=picks)
    def cancel(self, which):
        self.world.cancel(self.pick(self.unfinished(), which))

    @precondition(lambda self: self.own_jobs(finished=False))
    @rule(which=picks, changes=changes)
    def update(self, which, changes):
        world, name = self.world, self.pick(self.own_jobs(finished=False), which)
        record, before = world.record(name), world.core.snapshot().workloads
        if "array_limit" in changes and not record.array:
            return
        try:
            world.update(name, role=self.pick(list(record.job.roles), which), **changes)
        except InputError:
            assert world.core.snapshot().workloads == before
        else:
            # It may have been on loan under its old document, which allowed that.
            if any(not replica.seat for replica in record.replicas):
                self.lent.add(record.id)
            self.leaving |= {replica.attempt for replica in record.replicas if replica.outcome}

    @precondition(lambda self: self.own_jobs(finished=False))
    @rule(which=picks)
    def hold(self, which):
        name = self.pick(self.own_jobs(finished=False), which)
        self.world.hold(name)
        assert not self.world.replicas(name)

    @precondition(lambda self: self.own_jobs(finished=False))
    @rule(which=picks)
    def requeue(self, which):
        self.world.requeue(self.pick(self.own_jobs(finished=False), which))

    @precondition(lambda self: any(record.held for record in self.world.records.values()))
    @rule()
    def release(self):
        for name in self.own_jobs(finished=False):
            if self.world.record(name).held and self.world.state(name) not in FINISHED:
                self.world.release(name)

    @precondition(lambda self: self.own_jobs(finished=True))
    @rule(which=picks, limit=sometimes(st.just(50_000)))
    def rerun(self, which, limit):
        with suppress(RefusedError):
            self.world.rerun(self.pick(self.own_jobs(finished=True), which), time_limit=limit)

    @rule(seconds=st.sampled_from([1, 50, 700, 20_000]))
    def wait(self, seconds):
        self.world.advance(seconds)

    @rule(which=picks, what=st.sampled_from(["node", "gpu", "cordon", "drain", "mend", "mend"]))
    def change_a_node(self, which, what):
        node = self.pick(self.world.core.nodes(), which)
        if what == "mend":
            self.world.tell(inputs.SetHealth(node.name, broken=False), inputs.Uncordon(node.name))
        elif what in ("cordon", "drain"):
            self.world.tell(inputs.Cordon(node.name, drain=what == "drain"))
        else:
            self.world.break_node(
                node.name, *([which % node.gpu] if what == "gpu" and node.gpu else [])
            )

    @rule(which=picks, result=st.sampled_from(["passed", "passed", "failed", "not_run"]))
    def check_a_node(self, which, result):
        world = self.world
        if not world.core.configuration.health_check:
            world.apply(NodeCheck(command="check", selector={"zone": "0"}))
        checked = world.core.checked_nodes()
        if nodes := [node for node in checked if node.state] or checked:
            node = self.pick(nodes, which)
            world.tell(inputs.Checked(node.name, Verdict(result), node.asked))

    @rule(kind=st.sampled_from(TYPES), rack=st.sampled_from(["r0", "r2", None]))
    def join_a_node(self, kind, rack):
        name = f"new{len(self.world.core.configuration.nodes)}"
        with suppress(RefusedError):
            self.world.apply(Nodes(names=name, type=kind.name, rack=rack, labels={"zone": 0}))

    @rule(paused=sometimes(st.just(True), False))
    def brake(self, paused):
        self.world.tell(inputs.SetPaused(paused))

    @rule()
    def a_restart_disturbs_nothing(self):
        self.world.advance(0)
        stored = {r.id: r for r in self.world.records.values() if r.state not in FINISHED}
        assert stored == {record.id: record for record in self.world.core.snapshot().workloads}
        rebuilt = Core(self.world.core.snapshot(), self.world.now)
        assert rebuilt.snapshot().workloads == sorted(stored.values(), key=lambda record: record.id)
        # These only tip close choices, which a short history may never come to.
        assert lessons_of(rebuilt) == lessons_of(self.world.core)
        jobs, attempts, seen = self.unfinished(), self.running_attempts(), len(self.world.events)
        self.world.restart(twin=not self.has_samples)
        # A rebuilt core looks at every queue afresh, and may then evict for one that waits.
        reasons = (getattr(event, "reason", None) for event in self.world.events[seen:])
        if not any(reason and "claimant" in reason.facts for reason in reasons):
            assert self.unfinished() == jobs
            assert self.running_attempts() >= attempts

    @precondition(lambda self: self.unfinished())
    @rule(which=picks)
    def asking_why_changes_nothing(self, which):
        before = self.world.core.snapshot()
        name = self.pick(self.unfinished(), which)
        reason = self.world.why(name).reason
        assert reason.message
        self.check_mentions(name, reason)
        after = self.world.core.snapshot()
        # A trial plan brings the decay of past usage up to date, which changes no share.
        after.learned.usage = before.learned.usage
        assert after == before

    @rule()
    def the_schedule_settles(self):
        world = self.world
        world.prompt_exits, prompt_exits = True, world.prompt_exits
        world.confirm_exits()
        # A replica that never answers is restarted for ever, as it should be. An event may
        # start one in a service that has none now.
        for name in self.serving():
            record = next(r for r in world.core.services() if r.id == world.service_ids[name])
            if any(each.service.version == "mute" for each in record.revisions):
                world.tell(inputs.DeleteService(world.service_ids[name]))
        world.advance(10 * 86400)
        assert world.core.next_timer() is None
        world.prompt_exits = prompt_exits

    @invariant()
    def a_free_guaranteed_cell_can_be_had(self):
        core = self.world.core
        engine = core._engine
        if core.paused or engine.cluster.pools["default"].ceiling or self.has_excuse():
            return
        for commons in engine.cluster.all_commons():
            owner = commons.owner
            for kind in {cell.kind for cell in commons.cells if cell.room is cell.kind.empty}:
                if owner.parent and kind.size and not commons.pool.online:
                    made, probe = try_a_seat(self.world, owner.name, kind)
                    assert made or may_wait(probe, kind), f"{owner}: {kind.name}"

    @invariant()
    def nothing_that_could_start_is_left_waiting(self):
        engine = self.world.core._engine
        for queue in engine.cluster.pools["default"].queues:
            for line in list(queue.waiting.values()):
                for _, _, waiter in line.entries:
                    assert explain(engine, waiter, lambda: False).reason.code != "next", waiter

    @invariant()
    def priorities_are_respected(self):
        world = self.world
        for event in world.events[self.seen :]:
            if getattr(event, "workload", None) not in world.records:
                continue
            if isinstance(event, StayBegan):
                assert event.attempt not in self.attempts
                self.attempts.add(event.attempt)
                job = world.records[event.workload].job
                settings = world.core.configuration.settings
                fits = job.grace <= settings.max_loan_grace or job.priority == "P3"
                assert (
                    not event.on_loan
                    or ((fits if job.borrow is None else job.borrow) and settings.lending)
                    or was_unseated(world, event.workload)
                    or event.workload in self.lent
                    or self.has_excuse()
                )
            elif isinstance(event, StayEnded) and event.outcome in ("preempted", "shrunk"):
                record = world.records[event.workload]
                protected = record.job.priority == "P0" or (
                    record.job.priority == "P1" and event.outcome == "preempted"
                )
                protected &= not record.priority_class  # `Hosted` audits those by their class.
                protected &= (
                    event.attempt not in self.leaving
                )  # It was told under another priority.
                # A lost replica takes its segment with it, at any priority.
                is_segment = record.job.segment and event.outcome == "shrunk"
                protected &= not (is_segment and lost_a_replica(world, event.workload))
                on_loan = record.online or was_unseated(world, event.workload)
                on_loan |= event.workload in self.lent
                assert not protected or on_loan or self.has_excuse()
        assert "unsettled" not in world.alerts()
        self.seen = len(world.events)

    def teardown(self):
        for each in self.world.events if hasattr(self, "world") else ():
            if isinstance(each, Decision) and each.reason:
                self.check_mentions(each.name, each.reason)

    def check_mentions(self, own, reason):
        """A name that is not marked as a mention could not be kept from other tenants."""
        words = set(re.findall(r"[\w-]+", told(f"{reason}", lambda _: False)))
        assert words & {*self.world.ids, *SERVICES} <= {own}, reason

    def drop_the_twin(self):
        """Samples are not stored, so a rebuilt core knows less of them and lends more warily."""
        self.has_samples = True
        self.world.core = getattr(self.world.core, "rebuilt", self.world.core)

    def has_excuse(self):
        return False

    def unfinished(self):
        return [name for name in self.world.ids if self.world.state(name) not in FINISHED]

    def own_jobs(self, finished):
        """Those that users submitted, and so may change."""
        records = {name: self.world.record(name) for name in self.world.ids}
        own = {name: each for name, each in records.items() if not (each.guest or each.online)}
        return [name for name, each in own.items() if (each.state in FINISHED) == finished]

    def running_attempts(self):
        return self.world.alive.keys() - self.world.stopping.keys()

    def jobs_alive(self):
        return [launch.job.name for launch in self.world.alive.values() if not launch.revision]

    def serving(self):
        return [each.document.name for each in self.world.core.services() if not each.deleted]

    @staticmethod
    def pick(choices, which):
        return choices[which % len(choices)] if choices else None


def lessons_of(core):
    """The mixes of requests that score placements, and the past usage that orders queues."""
    learned = core.learned()
    return sorted(map(repr, [*learned.requests, *(each for each in learned.usage if each.share)]))


def was_unseated(world, workload):
    return any(
        isinstance(e, Decision) and e.kind == "unseated" and e.workload == workload
        for e in world.events
    )


def lost_a_replica(world, workload):
    shrinks = (each for each in world.decisions("shrank") if each.workload == workload)
    return any(each.outcome == "lost" for each in shrinks)


@pytest.fixture(autouse=True)
def seeds_alone_decide_the_histories(monkeypatch):
    """Hypothesis also draws numbers from whichever modules the worker happens to have imported."""
    monkeypatch.setattr(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def every_plan_is_minimal(monkeypatch):
    commit = settlement.commit

    def checked(ctx, plan, claimant):
        seated = {replica for replica, cell in plan.reseated if cell}
        snapshot = plan.victims and snapshot_of(ctx.cluster)
        for victim in plan.victims:
            # One that may not borrow stops for its seat alone; test_eviction.py covers those.
            for_hardware = plan.causes[victim] in (EvictionCause.CALL_BACK, EvictionCause.LIMIT)
            if for_hardware or seated.isdisjoint(victim.replicas):
                own = victim.workload.record
                places = [Place(own, r.role.name, r.node.name, r.gpus()) for r in victim.replicas]
                assert not could_stay(places, snapshot, plan.now), f"{own.job.name} could stay"
        commit(ctx, plan, claimant)

    monkeypatch.setattr(settlement, "commit", checked)


class RestartedHistories(Histories):
    """The core is rebuilt after every step, beside a twin that never is."""

    measure_a_node = None

    @invariant()
    def a_rebuilt_core_decides_as_its_twin(self):
        self.a_restart_disturbs_nothing()


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=int(os.environ.get("TIDECELL_TEST_HISTORIES", "150")),
    stateful_step_count=40,
    derandomize="TIDECELL_TEST_HISTORIES" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestRestartedHistories = RestartedHistories.TestCase
TestRestartedHistories.settings = settings(
    TestHistories.settings, max_examples=int(os.environ.get("TIDECELL_TEST_HISTORIES", "50"))
)
