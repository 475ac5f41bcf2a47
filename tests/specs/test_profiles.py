import pytest

from tidecell.specs import InputError, Job, Service
from tidecell.specs.files import parse_documents
from tidecell.specs.profiles import SHIPPED, Profile, with_profile

GI = 2**30


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_profile_is_valid_and_fills_its_kind(name):
    Profile(**dict(SHIPPED[name]))
    kind = Service if "inference" in name else Job
    filled = with_profile(kind(name="w", command="true", profile=name), {})
    assert filled.resources != kind(name="w", command="true").resources


def test_what_a_job_states_goes_over_its_profile():
    job = Job(name="j", profile="rl-training", resources={"cpu": 3}, grace=5)
    filled = with_profile(job, {})
    assert (filled.resources.gpu, filled.resources.cpu) == (1, 3)
    assert (filled.replicas.high, filled.grace) == (8, 5)


@pytest.mark.parametrize("fields", [{"profile": "C4-8-100"}, {"resources": "c4-8-100"}])
def test_a_size_gives_cores_memory_and_disk(fields):
    size = with_profile(Job(name="j", **fields), {}).resources
    assert (size.cpu, size.memory, size.disk) == (4, 8 * GI, 100 * GI)


def test_a_slip_is_named():
    with pytest.raises(InputError, match="did you mean 'rl-training'"):
        with_profile(Job(name="j", profile="rl-trainin"), {})
    with pytest.raises(InputError, match="did you mean 'grace'"):
        parse_documents("{kind: Profile, name: p, defaults: {grase: 1m}}")
