"""A rebuilt core beside the one that it was rebuilt from. Both must decide alike from then on."""

from dataclasses import asdict

import pytest

from tidecell.messages.reasons import RefusedError


class Twins:
    """It stands in for a core. Both twins take every input, and the rebuilt one answers."""

    def __init__(self, rebuilt, original):
        self.rebuilt = rebuilt
        self.original = original

    def __getattr__(self, name):
        return getattr(self.rebuilt, name)

    def accept(self, message, now):
        try:
            self.rebuilt.accept(message, now)
        except RefusedError:
            with pytest.raises(RefusedError):
                self.original.accept(message, now)
            raise
        try:
            self.original.accept(message, now)
        except RefusedError as error:
            pytest.fail(f"only the core that was not rebuilt refuses: {error}")

    def decide(self, now):
        actions, events = self.rebuilt.decide(now)
        expected, _ = self.original.decide(now)
        self.original.forget_changes()
        assert sorted(map(repr, actions)) == sorted(map(repr, expected))
        ours, theirs = _records(self.rebuilt), _records(self.original)
        assert ours == theirs, _differences(ours, theirs)
        assert self.rebuilt.snapshot().histories == self.original.snapshot().histories
        return actions, events

    def next_timer(self):
        timers = (core.next_timer() for core in (self.rebuilt, self.original))
        return min((timer for timer in timers if timer is not None), default=None)


def _records(core):
    return {record.id: record for record in core.snapshot().workloads}


def _differences(ours, theirs):
    pairs = ((asdict(ours[id_]), asdict(theirs[id_])) for id_ in ours.keys() & theirs.keys())
    return [(a["id"], key, a[key], b[key]) for a, b in pairs for key in a if a[key] != b[key]]
