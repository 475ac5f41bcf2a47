from pathlib import Path

import pytest

from tidecell.messages.actions import Launch
from tidecell.node.disks import over_their_disk, with_disk_limit
from tidecell.node.isolation import Confinement
from tidecell.specs import Job


def held_by(role="main", copy=None, checkpoint=Path("/saved"), **fields):
    job = Job(name="j", command="true", **fields)
    launch = Launch("1.1", 1, job, role, 0, "local", (), 0, 0, 0, None, {})
    return with_disk_limit(Confinement(), launch, copy, checkpoint)


@pytest.mark.parametrize(("copy", "saved", "is_over"), [(60, 40, False), (60, 41, True)])
def test_its_copy_and_its_checkpoints_count_together(copy, saved, is_over):
    held = {"a": held_by(copy="/copy", resources={"disk": "100B"})}
    assert over_their_disk(held, {"/copy": copy, "/saved": saved}) == ["a"] * is_over


def test_no_stated_disk_and_checkpoints_on_shared_storage_are_unlimited():
    held = {"a": held_by(), "b": held_by(checkpoint=None, resources={"disk": "100B"})}
    assert over_their_disk(held, {"/saved": 2**40}) == []


def test_a_gangs_checkpoints_may_fill_the_disk_of_all_its_replicas():
    held = {"a": held_by(replicas="2..4", resources={"disk": "100B"})}
    assert [over_their_disk(held, {"/saved": size}) for size in (400, 401)] == [[], ["a"]]


def test_so_may_those_of_a_services_replicas_on_one_node():
    held = {name: held_by(resources={"disk": "100B"}) for name in "ab"}
    assert [over_their_disk(held, {"/saved": size}) for size in (200, 201)] == [[], ["a", "b"]]


def test_a_role_is_not_blamed_for_the_checkpoints_of_one_that_states_no_disk():
    roles = {"learner": {}, "actor": {"resources": {"disk": "100B"}}}
    assert over_their_disk({"a": held_by("actor", roles=roles)}, {"/saved": 2**40}) == []
