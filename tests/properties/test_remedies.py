"""The random histories again, with users who follow the remedies that `why` gives them."""

import os

from hypothesis import settings
from hypothesis.stateful import invariant

from tests import test_properties as plain
from tests.test_properties import seeds_alone_decide_the_histories
from tidecell.engine.explain.why import explain
from tidecell.messages.events import Decision

__all__ = ["seeds_alone_decide_the_histories"]


class RemediedHistories(plain.Histories):
    @invariant()
    def a_remedy_starts_its_job(self):
        world = self.world
        world.advance(0)
        self.priorities_are_respected()  # It must see what has happened under the old priority.
        waiting = [n for n in self.own_jobs(finished=False) if world.state(n) == "waiting"]
        if not (name := self.pick(waiting, len(world.events))):
            return
        engine = world.core._engine
        why = explain(engine, engine.workload(world.ids[name]), lambda: True)
        if why.remedy:
            field, value = why.remedy.facts["field"], why.remedy.facts["value"]
            seen = len(world.events)
            world.update(name, **{field: value or None})
            # What it evicts may leave a seat for another, who then calls its loan back at once.
            decisions = (each for each in world.events[seen:] if isinstance(each, Decision))
            was_placed = any(each.name == name and each.nodes for each in decisions)
            if not (was_placed or world.replicas(name)):
                assert world.why(name).reason.code == "fetching", why


TestRemediedHistories = RemediedHistories.TestCase
TestRemediedHistories.settings = settings(
    plain.TestHistories.settings, max_examples=int(os.environ.get("TIDECELL_TEST_HISTORIES", "40"))
)
