"""The lifecycle's tables, and that nothing goes around them."""

import ast
from pathlib import Path

import pytest

import tidecell
from tests.harness import World, nodes
from tidecell.engine.lifecycle import transitions
from tidecell.messages.states import FINISHED, Outcome, Phase, State

SOURCE = Path(tidecell.__file__).parent
LIFECYCLE_FIELDS = {
    *("phase", "outcome", "state", "launched_at", "kill_at", "ends_at", "halted_at"),
    *("started_at", "finished_at", "running_since", "run_time", "waiting_since", "resized_at"),
    *("shrank_at", "shielded_until", "not_before", "starts", "evictions"),
}
EDITS = {"append", "clear", "extend", "pop", "setdefault", "update"}


def edits_outside(*owners):
    """Each attribute that the core's other files assign, delete or edit, and where."""
    for path in (*SOURCE.glob("engine/**/*.py"), *SOURCE.glob("control/*.py")):
        for node in () if path.name in owners else ast.walk(ast.parse(path.read_text())):
            is_written = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            is_edited = isinstance(node, ast.Attribute) and node.attr in EDITS
            if is_edited or (is_written and isinstance(node, ast.Subscript)):
                node = node.value
            if (is_written or is_edited) and isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value).rpartition(".")[2]
                yield owner, node.attr, f"{path.name}:{node.lineno}"


def test_only_transitions_sets_phases_outcomes_states_and_the_times_of_a_run():
    edits = edits_outside("transitions.py")
    assert [at for owner, name, at in edits if name in LIFECYCLE_FIELDS and owner != "self"] == []


def test_work_is_marked_only_by_a_transition_or_by_a_method_of_dirty_or_the_outbox():
    edits = edits_outside("transitions.py", "dirty.py", "outbox.py")
    told = {"actions", "events", "now"}
    assert [at for of, name, at in edits if of in ("dirty", "outbox") and name not in told] == []


def test_the_tables_cover_every_phase_and_every_unfinished_state():
    assert (set(transitions.PHASES), set(transitions.STATES)) == (set(Phase), set(State) - FINISHED)


def test_a_move_that_is_not_in_the_tables_fails():
    world = World(nodes(1, gpu=1))
    world.submit("runs", gpu=1)
    world.submit("waits", gpu=1)
    engine = world.core._engine
    runs, waits = engine.cluster.workloads.values()
    with pytest.raises(AssertionError, match="is running, so cannot quarantine"):
        transitions.quarantine(*runs.replicas)
    transitions.conclude(engine, waits, Outcome.SUCCEEDED, None)
    with pytest.raises(AssertionError, match="succeeded is final"):
        transitions.revoke_outcome(engine, waits)
    with pytest.raises(AssertionError, match="waiting to succeeded"):
        transitions.finish(engine, waits)
