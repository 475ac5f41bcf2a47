from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from tidecell.messages.changeable import CHANGEABLE, changed, in_words
from tidecell.specs import InputError, Job

PLAIN = Job(name="j", resources={"gpu": 2, "cpu": 3}, env={"A": "1"}, within="rack")
GANG = Job(name="j", roles={"a": {"leader": True}, "b": {"resources": {"gpu": 1}}})
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(max_size=3), scalars)


def test_a_change_leaves_the_rest_as_it_was():
    new = changed(PLAIN, {"resources": "C4-8", "disk": "1Gi", "within": None})
    resources = {"gpu": 2, "cpu": 4, "memory": "8Gi", "disk": "1Gi"}
    assert new == Job(name="j", resources=resources, env={"A": "1"})
    new = changed(GANG, {"replicas": "2..4", "gpu": None, "priority": "p1"}, "b")
    assert new == Job(
        name="j", priority="P1", roles={"a": {"leader": True}, "b": {"replicas": "2..4"}}
    )
    assert GANG.differences(new) == ["priority", "replicas", "resources"]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(
    st.sampled_from([PLAIN, GANG]),
    st.dictionaries(st.sampled_from(CHANGEABLE), values, max_size=2),
    st.sampled_from([None, "b", "c", ""]),
)
def test_any_change_gives_a_job_that_can_be_stored_or_is_refused(job, changes, role):
    assert in_words(changes).isprintable()
    with suppress(InputError):
        new = changed(job, changes, role)
        assert Job.model_validate_json(new.model_dump_json()) == new
