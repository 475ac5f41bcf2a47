"""Storing a backlog of pods in instalments, so that some are bound while the rest are written.

The core has decided on all of them at once, so this changes no decision. Only a new guest that
starts at once is put off. No other record rests on its own, and if that is never stored, its pods
are still pending and are taken in again.
"""

from dataclasses import dataclass, field

from tidecell.messages.actions import Action, Launch
from tidecell.messages.events import Notice
from tidecell.messages.states import State
from tidecell.store import Commit

_GUESTS = 200  # In each instalment.


@dataclass(slots=True)
class Instalment:
    """One transaction, and the actions that may be sent once it is stored."""

    commit: Commit = field(default_factory=Commit)
    actions: list[Action] = field(default_factory=list)


def instalments_of(commit: Commit, actions: list[Action]) -> list[Instalment]:
    """The first has that very commit, less what is put off."""
    if len(commit.submitted) <= _GUESTS:
        return [Instalment(commit, actions)]
    new = {id_ for each in commit.submitted for id_ in each.ids}
    starting = {r.id for r in commit.changes.workloads if r.guest and r.state is State.STARTING}
    launched = dict.fromkeys(each.workload for each in actions if isinstance(each, Launch))
    ids = [id_ for id_ in launched if id_ in new and id_ in starting]
    first, later = Instalment(commit), [Instalment() for _ in ids[_GUESTS::_GUESTS]]
    put_off = {id_: later[i // _GUESTS] for i, id_ in enumerate(ids[_GUESTS:])}

    submitted, commit.submitted = commit.submitted, []
    records, commit.changes.workloads = commit.changes.workloads, []
    events, commit.events = commit.events, []
    for each in submitted:
        put_off.get(each.ids.start, first).commit.submitted.append(each)
    for record in records:
        put_off.get(record.id, first).commit.changes.workloads.append(record)
    for event in events:
        own = first if isinstance(event, Notice) else put_off.get(event.workload, first)
        own.commit.events.append(event)
    for action in actions:
        own = put_off.get(action.workload, first) if isinstance(action, Launch) else first
        own.actions.append(action)
    return [first, *later]
