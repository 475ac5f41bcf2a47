import pytest
from pydantic import ValidationError

from tidecell.specs import Job


@pytest.mark.parametrize(
    ("array", "indexes", "limit"),
    [
        (3, [0, 1, 2], None),
        ("3%2", [0, 1, 2], 2),
        ("1..3", [1, 2, 3], None),
        ("0-99%10", list(range(100)), 10),
        ("7, 1,3-4", [1, 3, 4, 7], None),
        ("0-16:5,2%1", [0, 2, 5, 10, 15], 1),
        ("5-5", [5], None),
        ([5], [5], None),
        ([9, "1-2"], [1, 2, 9], None),
    ],
)
def test_the_forms_of_an_array(array, indexes, limit):
    job = Job(name="a", array=array)
    assert ([index for index, _ in job.members()], job.size) == (indexes, len(indexes))
    assert job.member_names() == [f"a-{index}" for index in indexes]
    assert {member.array_limit for _, member in job.members()} == {limit}
    assert Job.model_validate_json(job.model_dump_json()) == job


@pytest.mark.parametrize(
    ("array", "fault"),
    [
        ("9-1", "runs backwards"),
        ("1-5,3", "the index 3 twice"),
        ("0-9:0", "must be at least 1"),
        ("0-9%0", "greater than or equal to 1"),
        ("0-9%", "whole number"),
        *((text, "array: the limit after %") for text in ("0-9%0", "0-9%x", "0-9%-1")),
        ("0-60000,70000-130000", "from 1 to 100,000 jobs"),
        (0, "from 1 to 100,000 jobs"),
        *((text, "indexes such as 0-99") for text in ("-3", "1,,2", "a", "1 2", "3:2", [])),
    ],
)
def test_a_bad_array_is_refused_with_the_cause(array, fault):
    with pytest.raises(ValidationError, match=fault):
        Job(name="a", array=array)
