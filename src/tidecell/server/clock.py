"""Noticing that the clock has jumped, and moving the stored times so that no time has passed."""

import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from tidecell.messages.events import Notice
from tidecell.messages.metering import Use
from tidecell.messages.reasons import Reason
from tidecell.messages.records import Changes, Snapshot
from tidecell.specs.quantities import format_seconds
from tidecell.store import ClockSetting, Commit, Store

_LEAST_JUMP = 5.0
_AN_INSTANT = 0.1
_DOUBTED_FOR = 86400.0
_OF_A_WORKLOAD = (
    *("submitted_at", "started_at", "running_since", "resized_at"),
    "blocked_since",
    "turn_from",
    *("waiting_since", "first_since", "served_at", "shielded_until", "alerted_for", "not_before"),
)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def read_clock() -> tuple[float, ClockSetting]:
    while True:
        steady, now = time.monotonic(), time.time()
        if time.monotonic() < steady + _AN_INSTANT:  # Else it was stalled between the two.
            return now, ClockSetting(boot_id(), now - steady)


class Clock:
    """The time that the core is given."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._setting = read_clock()[1]
        self._jumps: list[tuple[float, float]] = []  # When on the monotonic clock, and how far.

    def now(self) -> float | None:
        """None if it has jumped since the stored times were aligned."""
        now, setting = read_clock()
        return now if abs(setting.booted_at - self._setting.booted_at) < _LEAST_JUMP else None

    def lead(self) -> float:
        """How far it may be ahead, since a jump could yet be undone."""
        lately = time.monotonic() - _DOUBTED_FOR
        return max(0.0, sum(jump for at, jump in self._jumps if at > lately))

    def align(self, snapshot: Snapshot) -> list[Notice]:
        """Put the snapshot and the store on the clock as it is now. Returns what to tell."""
        store, (now, setting) = self._store, read_clock()
        stored = store.clock()
        if stored and stored.boot == setting.boot:
            jump = setting.booted_at - stored.booted_at
        else:
            # A jump forwards cannot be told from the time that no server ran.
            jump = min(0.0, now - (store.last_event_time() or now))
        notices = []
        if abs(jump) >= _LEAST_JUMP:
            _shift(snapshot, jump)
            notices.append(Notice(now, _reason(jump), alert=True))
            changes = Changes(snapshot.workloads, services=snapshot.services)
            changes.histories |= snapshot.histories
            uses = _split(store.unfinished_uses(), now - jump, now)
            store.commit(
                Commit(changes, [*notices], learned=snapshot.learned, clock=setting, uses=uses)
            )
            self._jumps.append((time.monotonic(), jump))
        elif stored and stored.boot == setting.boot:
            setting = stored
        else:
            store.commit(Commit(clock=setting))
        self._setting = setting
        return notices


def _reason(jump: float) -> Reason:
    message = (
        f"the clock jumped {'forward' if jump > 0 else 'back'} by "
        f"{format_seconds(round(abs(jump)))}; time limits, timeouts and bills do not count that"
    )
    return Reason("clock_jumped", message, {"seconds": round(jump)})


def _shift(snapshot: Snapshot, jump: float) -> None:
    def move(thing: object, *names: str) -> None:
        for name in names if thing else ():
            if when := getattr(thing, name):
                setattr(thing, name, when + jump)

    for record in snapshot.workloads:
        move(record, *_OF_A_WORKLOAD)
        move(record.member, "not_before", "silent_since")
        if member := record.member:
            member.sessions = {id_: until + jump for id_, until in member.sessions.items()}
        record.kept_off = tuple((node, until + jump) for node, until in record.kept_off)
        record.shrank_at = tuple((role, when + jump) for role, when in record.shrank_at)
        for replica in record.replicas:
            move(replica, "launched_at", "kill_at")
    for service in snapshot.services:
        move(service, "submitted_at")
        move(service.rollout, "reached_at")
        for revision in service.revisions:
            move(revision, "crashed_at")
    for node, history in snapshot.histories.items():
        if history.risk_at is not None:
            snapshot.histories[node] = replace(history, risk_at=history.risk_at + jump)
    for usage in snapshot.learned.usage:
        move(usage, "time", "served_at")


def _split(uses: list[Use], before: float, after: float) -> list[Use]:
    """What is held ends on the old clock, and goes on from that instant on the new."""
    held = [use for use in uses if use.end is None]
    ended = [replace(use, end=max(use.start, before)) for use in held]
    return ended + [replace(use, start=round(after, 3)) for use in held]
