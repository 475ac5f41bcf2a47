from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest

from tests.live import eventually
from tidecell import InputError

ODD = ["two words", "$(touch pwned)", "'; exit 9 #", "", "line\nbreak", "{}", "-n"]


@pytest.mark.parametrize(
    "command", [["printf", "<%s>", "{}"], "printf '<%s>' \"{}\"", "printf '<%s>'"]
)
def test_each_input_stays_one_argument(shared, command):
    results = list(shared.client.map(command, ODD, batch=3, cpu=0.01, workdir=shared.folder))
    assert [each["stdout"] for each in results] == [f"<{text}>" for text in ODD]
    assert [each["input"] for each in results] == ODD
    assert len({each["job"] for each in results}) == 3


def test_a_place_inside_quotes_is_one_argument_too(shared):
    command = """printf '<%s>' "a/{}.txt" 'b {}' "$(printf %s {})" {}"""
    results = shared.client.map(command, [b"x  *"], cpu=0.01)
    assert [each["stdout"] for each in results] == ["<a/x  *.txt><b x  *><x  *><x  *>"]


def test_a_job_that_is_preempted_gives_each_output_once_however_long(live, tmp_path):
    command = f"echo {{}}; [ {{}} = 1 ] && mkdir {tmp_path}/began && sleep 600; seq 500000"
    results = live.up().client.map(command, range(3), batch=3, gpu=2, cpu=0.01)
    with ThreadPoolExecutor() as threads:
        outputs = threads.submit(lambda: [each["stdout"] for each in results])
        eventually((tmp_path / "began").exists)
        live.submit("urgent", "true", gpu=2, priority="P0")
        numbers = "".join(f"{n + 1}\n" for n in range(500000))
        assert outputs.result() == [f"{each}\n{numbers}" for each in range(3)]


def test_an_input_that_fails_spoils_no_other(shared):
    results = shared.client.map("echo noise >&2; exit {}", [0, 3, 0], batch=3, cpu=0.01)
    assert [(each["exit_code"], each["stdout"]) for each in results] == [(0, ""), (3, ""), (0, "")]


def test_inputs_that_a_job_never_reached_have_no_exit_code(shared):
    results = shared.client.map(["sleep"], [0, 600, 0], batch=3, time_limit=1, grace=0, cpu=0.01)
    assert [each["exit_code"] for each in results][::2] == [0, None]


def test_small_inputs_are_batched(shared):
    results = list(shared.client.map(["echo"], range(200), in_flight=2, cpu=0.01))
    assert [int(each["stdout"]) for each in results] == list(range(200))
    assert len({each["job"] for each in results}) < 50


def test_only_so_many_are_in_flight_and_closing_cancels_them(shared):
    def unfinished():
        return shared.client.jobs(states=["waiting", "starting", "running", "stopping"])

    endless = (600 * bool(number) for number in count())
    results = shared.client.map(["sleep"], endless, batch=1, in_flight=3, cpu=0.01)
    assert [each["exit_code"] for each in islice(results, 1)] == [0]
    assert len(unfinished()) == 2
    results.close()
    eventually(lambda: not unfinished())


def test_what_cannot_be_mapped_is_refused(shared):
    with pytest.raises(InputError, match="replicas"):
        shared.client.map("true", [1], replicas=2)
    with pytest.raises(InputError, match="too long"):
        list(shared.client.map("true", ["x" * 200_000]))
    for odd in ("a\0b", b"\xff"):
        with pytest.raises(InputError, match="NUL, or is not UTF-8"):
            list(shared.client.map("true", [odd]))


@pytest.mark.parametrize("waits", ["sleep 600", "trap exit TERM; while :; do sleep 0.1; done"])
def test_a_job_that_resumes_skips_the_inputs_that_it_has_finished(shared, tmp_path, waits):
    command = f"echo {{}} | tee -a ran; if [ {{}} = 2 ] && mkdir began; then {waits}; fi; exit {{}}"
    results = shared.client.map(command, range(4), batch=4, gpu=2, cpu=0.01, workdir=tmp_path)
    with ThreadPoolExecutor() as threads:
        ends = threads.submit(lambda: [(each["exit_code"], each["stdout"]) for each in results])
        eventually((tmp_path / "began").exists)
        shared.submit("urgent", "true", gpu=2, priority="P0")
        assert ends.result() == [(each, f"{each}\n") for each in range(4)]
    assert (tmp_path / "ran").read_text().split() == ["0", "1", "2", "2", "3"]


def test_a_retry_runs_only_the_inputs_that_failed(shared, tmp_path):
    command = "echo {} >> ran; [ {} != b ] || ! mkdir once"
    results = shared.client.map(command, "abc", batch=3, retries=1, cpu=0.01, workdir=tmp_path)
    assert [each["exit_code"] for each in results] == [0, 0, 0]
    assert (tmp_path / "ran").read_text().split() == ["a", "b", "c", "b"]
