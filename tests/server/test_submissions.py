import pytest

from tests.live import until_exists
from tidecell import InputError


def jobs(**afters):
    document = "kind: Job\nname: {0}\nafter: [{1}]\ncommand: echo {0} >> order\n"
    return "---\n".join(document.format(name, after) for name, after in afters.items())


def test_jobs_in_a_file_may_name_each_other_in_any_order(shared):
    shared.apply(jobs(third="second, first", second="first", first=""))
    assert shared.finished("third")["state"] == "succeeded"
    assert (shared.folder / "order").read_text().split() == ["first", "second", "third"]


@pytest.mark.parametrize("afters", [{"x": "y", "y": "z", "z": "x"}, {"x": "x"}])
def test_a_cycle_is_refused_with_its_place(shared, afters):
    with pytest.raises(InputError, match=r"file\.yaml:\d+: these would wait for ever: .*x after"):
        shared.apply(jobs(**afters))


def test_an_arrays_name_stands_for_all_its_jobs(shared):
    command = f"{until_exists('go')}; echo index $TIDECELL_ARRAY_INDEX"
    first = shared.submit("sweep", command, array="3..5")
    shared.submit("report", "true", after="sweep")
    assert shared.client.job("report")["after"] == [first, first + 1, first + 2]
    (shared.folder / "go").touch()
    assert shared.finished("report")["state"] == "succeeded"
    assert [job["name"] for job in shared.client.wait("sweep")] == ["sweep-3", "sweep-4", "sweep-5"]
    assert shared.client.logs("sweep-4") == "index 4\n"


def test_cancelling_an_array_cancels_all_of_it(shared):
    first = shared.submit("doomed", array=4, gpu=1)
    assert shared.client.cancel("doomed") == list(range(first, first + 4))
    assert {job["state"] for job in shared.client.wait("doomed")} == {"cancelled"}


def test_a_dependency_that_has_ended_is_dropped_or_refused(shared):
    good, bad = shared.submit("good", "true"), shared.submit("bad", "false")
    assert [shared.finished(id_)["state"] for id_ in (good, bad)] == ["succeeded", "failed"]
    assert shared.finished(shared.submit("next", "true", after=good))["state"] == "succeeded"
    with pytest.raises(InputError, match="already ended as failed"):
        shared.submit("never", after=["good", "bad"])
    with pytest.raises(InputError, match="after: there is no job 'godo'; did you mean 'good'"):
        shared.submit("never", after="godo")


def test_a_name_means_its_latest_job_and_is_unique_while_unfinished(shared):
    shared.finished(shared.submit("again", "true"))
    latest = shared.submit("again")
    assert shared.client.job("again")["id"] == latest
    with pytest.raises(InputError, match="already has an unfinished job named again"):
        shared.submit("again")


def test_a_name_in_two_tenants_is_refused_with_the_candidates(shared):
    ids = [shared.submit("twin", tenant=tenant) for tenant in ("x/a", "x/b")]
    with pytest.raises(InputError, match="any of x/a/twin, x/b/twin"):
        shared.client.cancel("twin")
    assert shared.client.job("x/b/twin")["id"] == ids[1]
    assert shared.client.job(shared.submit("kin", tenant="x/a", after="twin"))["after"] == ids[:1]


def test_a_file_applied_again_leaves_its_unfinished_jobs_alone(shared):
    text = "kind: Job\nname: steady\narray: 2\ncommand: sleep 600\n"
    created, again = shared.apply(text)["documents"], shared.apply(text)["documents"]
    assert again == [created[0] | {"result": "unchanged"}]
    with pytest.raises(InputError, match=r"file\.yaml:1: .*unfinished job named steady"):
        shared.apply(text.replace("600", "700"))


def test_a_sweep_runs_a_few_at_once_and_is_followed_whatever_its_end(shared):
    script = "mkdir alone || exit 9; sleep 0.1; rmdir alone; [ $TIDECELL_ARRAY_INDEX != 4 ]"
    shared.cli(
        "run", "-d", "--name", "few", "--array", "0-4:2,9%1", "--cpu", 0.01, "sh", "-c", script
    )
    for key in ("after-any", "after-failure"):
        shared.cli("run", "-d", "--name", key, f"--{key}", "few", "--cpu", 0.01, "true")
    codes = {each["name"]: each["exit_code"] for each in shared.client.wait("few")}
    assert codes == {"few-0": 0, "few-2": 0, "few-4": 1, "few-9": 0}
    late = shared.submit("late", "true", after_failure="few", after_any=["few-4", "few-0"])
    for job in ("after-any", "after-failure", late):
        assert shared.finished(job)["state"] == "succeeded"
    with pytest.raises(InputError, match="only after a failure of few-0, which has succeeded"):
        shared.submit("never", after_failure="few-0")
    with pytest.raises(InputError, match="has an array_limit, and is no array"):
        shared.submit("never", array_limit=2)
