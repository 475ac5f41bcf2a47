import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sim.slurm.exports import RECORD, export, history_of
from tidecell.sim.slurm.history import read_history
from tidecell.specs import InputError

TWO = export({}, {"Account": "speech"})
NO_HEADER = TWO.partition("\n")[2]


def facts(history):
    return [(job.id, job.account, job.wait, job.duration, job.held.gpu) for job in history.jobs]


def skipped(history):
    return {reason: each.count for reason, each in history.skipped.items()}


@pytest.mark.parametrize(
    "saved",
    [
        TWO,
        TWO.replace("\n", "|\n"),
        TWO.replace("g1\n", "g1|\n"),
        "\ufeff" + TWO.lower().replace("\n", "\r\n\r\n"),
        f"$ sacct -P\n{TWO}",
        TWO.replace("|", " | "),
        TWO.replace("|", ";"),
        TWO.replace("JobID", "Job ID").replace("vision", "VISION"),
        TWO.replace("2027-01-08T", "8 Jan 2027 "),
        TWO.replace("2027-01-08T09:00:00", "1799398800"),
        "\n".join(TWO.splitlines()[i] for i in (0, 2, 0, 1)),
    ],
)
def test_an_export_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    history = history_of(tmp_path, saved)
    assert facts(history) == [("1", "vision", 300, 3600, 2), ("2", "speech", 300, 3600, 2)]
    assert not history.skipped


@pytest.mark.parametrize("end", ["\n", "|\n"])
def test_the_fields_may_be_given_in_place_of_a_header(tmp_path, end):
    fields = ",".join(RECORD).replace("JobName", "jobname%30")
    history = history_of(tmp_path, NO_HEADER.replace("\n", end), fields)
    assert facts(history) == facts(history_of(tmp_path, TWO))


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        (NO_HEADER, None, "no header with JobID; name its 11 fields with --fields"),
        (NO_HEADER, "JobID,Submit,Start,End,NCPUS", "--fields: it names 5, but"),
        ("JobID    JobName\n-----    -------\n", None, "run sacct with -P"),
        ("JobID|JobName|AllocCPUS\n1|a|2\n", None, ":1: it lacks Submit, Start, Elapsed; export"),
        (export({"Cluster": "a"}, {"Cluster": "b"}), None, "clusters 'a, b'; export one"),
        (export({"Submit": "01/02/2027 09:00"}, {}), None, ":2: Submit: '01/02/2027 09:00' may be"),
        pytest.param(TWO + "x" * 2**21, None, ":4: a line has at most", id="long line"),
    ],
)
def test_an_export_that_cannot_be_used_says_what_is_needed(tmp_path, text, fields, message):
    with pytest.raises(InputError, match=re.escape(message)):
        history_of(tmp_path, text, fields)


def test_every_record_that_is_left_out_is_counted_with_its_reason(tmp_path):
    text = export(
        {},
        {"JobID": "1.batch"},
        {"JobID": "7_1.extern"},
        {"JobID": "1"},
        {"JobID": "7_[2-9%2]", "Start": "Unknown"},
        {"Start": "None"},
        {"NodeList": "None assigned"},
        {"Elapsed": "00:00:00"},
        {"Submit": "Ystday 09:00"},
    )
    history = history_of(tmp_path, text + "10|cut|vis")
    assert [job.id for job in history.jobs] == ["1"]
    assert skipped(history) == {
        "steps, which are parts of their jobs": 2,
        "repeats of an earlier record": 1,
        "jobs that never started": 3,
        "jobs that ran for less than a second": 1,
        "unreadable": 2,
    }
    first = history.skipped["unreadable"]
    assert (first.line, first.detail[:29]) == (10, "Submit: 'Ystday 09:00' is not")


def test_a_job_waits_from_when_it_became_eligible_and_may_still_be_running(tmp_path):
    history = history_of(tmp_path, export({"Eligible": "2027-01-08T09:04:00", "End": "Unknown"}))
    assert facts(history) == [("1", "vision", 60, 3600, 2)]
    assert list(history.caveats.values()) == [1, 1]


def test_an_older_export_has_its_resources_in_other_fields(tmp_path):
    older = {"NNodes": "2", "NCPUS": "8", "ReqMem": "1Gc", "ReqGRES": "gpu:v100:2"}
    [job] = history_of(tmp_path, export(older | {"AllocTRES": None, "Elapsed": None})).jobs
    assert (job.held.nodes, job.held.cpu, job.held.memory, job.held.gpu) == (2, 8, 2**33, 4)
    assert (job.duration, job.asked_models) == (3600, ["v100"])


def test_bars_that_could_belong_to_either_of_two_fields_are_not_guessed_at(tmp_path):
    fields = ["JobID", "JobName", "Account", "Comment", "Submit", "Start", "End", "AllocTRES"]
    history = history_of(tmp_path, export({}, {"JobName": "a|b"}, fields=fields))
    assert (len(history.jobs), skipped(history)) == (1, {"unreadable": 1})


@pytest.mark.parametrize("form", ["{}/01/2027", "01/{}/2027", "{}.01.2027"])
def test_the_order_of_day_and_month_is_decided_over_the_whole_export(tmp_path, form):
    times = {"Submit": "09:00", "Start": "09:05", "End": "10:05"}
    days = [{k: f"{form.format(day)} {v}" for k, v in times.items()} for day in ("08", "09", "13")]
    jobs = history_of(tmp_path, export(*days)).jobs
    assert [(job.start.month, job.start.day) for job in jobs] == [(1, 8), (1, 9), (1, 13)]


def test_missing_gpus_are_taken_from_the_request_or_pointed_out(tmp_path):
    bare = {"AllocTRES": "cpu=8,mem=32G,node=1"}
    [note] = history_of(tmp_path, export(bare, bare)).notes
    assert "no job in it has GPUs" in note
    asked = history_of(tmp_path, export(bare | {"ReqTRES": "cpu=8,gres/gpu=2"}))
    assert (asked.jobs[0].held.gpu, asked.notes) == (2, [])


def test_each_run_of_a_requeued_job_waits_from_the_end_of_the_one_before(tmp_path):
    again = {"JobID": "1", "Start": "2027-01-08T10:07:00", "End": "2027-01-08T11:07:00"}
    history = history_of(tmp_path, export(again, {"JobID": "1", "State": "REQUEUED"}))
    assert [job.wait for job in history.jobs] == [300, 120]
    assert [count for text, count in history.caveats.items() if "requeue" in text] == [1]


@pytest.mark.parametrize("others", [1, 3000])
@pytest.mark.parametrize("odd", [b"caf\xe9", b"\xe8\xae", b"\x81", b"\xff\xfe"])
@pytest.mark.parametrize("account", ["vision", "视觉"])
def test_an_odd_byte_in_a_name_spoils_nothing_else(tmp_path, others, odd, account):
    text = export(*[{"Account": account}] * others, {"JobName": "ODD"})
    (tmp_path / "odd").write_bytes(text.encode().replace(b"ODD", odd))
    assert facts(read_history(tmp_path / "odd")) == facts(history_of(tmp_path, text))


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_an_export_that_went_through_windows_keeps_its_accounts(tmp_path, encoding):
    (tmp_path / "saved").write_bytes(export({"Account": "视觉"}).encode(encoding))
    assert [job.account for job in read_history(tmp_path / "saved").jobs] == ["视觉"]


FREE_TEXT = st.text("ab |\n\"'", max_size=8)


@settings(max_examples=300, deadline=None)
@given(
    texts=st.lists(st.tuples(FREE_TEXT, FREE_TEXT), min_size=1, max_size=3),
    place=st.integers(0, 4),
    end=st.sampled_from(["", "|"]),
)
def test_bars_and_line_breaks_in_free_text_shift_nothing(tmp_path_factory, texts, place, end):
    fields = [*(field for field in RECORD if field != "JobName"), "SubmitLine"]
    fields.insert(place, "JobName")
    changes = [{"JobName": name, "SubmitLine": f"srun {line}"} for name, line in texts]
    history = history_of(tmp_path_factory.getbasetemp(), export(*changes, fields=fields, end=end))
    assert facts(history) == [(str(n + 1), "vision", 300, 3600, 2) for n in range(len(texts))]
    assert {job.hosts for job in history.jobs} == {"g1"}
