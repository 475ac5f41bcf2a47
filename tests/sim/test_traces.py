import re

import pytest

from tests.sim.replays import inputs_of
from tidecell.sim.sheets import MAX_TABLE_BYTES, Sheet
from tidecell.specs import InputError

CLEAN = "job,submit,duration,gpu\na,0,90,1\nb,3600,60,\n"
HEADER = "job,submit,duration"


def read(folder, trace, **others):
    arrivals = inputs_of(folder, trace, **others)[1].arrivals
    return [(a.job.name, a.submit, a.duration, a.job.resources.gpu) for a in arrivals]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        f"{HEADER},gpu\na,2027/1/8 8:00,90,1\nb,2027/01/08 09:00:00,60,\n",
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\n") + ",,,,,\n\n",
        CLEAN.replace("\n", "\r"),
        f"Jobs of May\nExported,2027-06-01\n\n{CLEAN}",
        f"```csv\n{CLEAN}```\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\nb", f"\n{HEADER},gpu\nb"),
        "job;submit;duration;gpu\na;0;90,0;1\nb;3.600;0:01:00;\n",
        "job;submit;duration;gpu\na;0;1,5m;1\nb;3\xa0600;60;\n",
        f'{HEADER},gpu\na,0,90.0,1\nb,"3,600",60,\n',
        f"{HEADER},gpu\na,12.01.2027 23:30,90,1\nb,13.01.2027 00:30,60,\n",
        f"{HEADER},gpu\na,1/12/2027 11:30 PM,90,1\nb,1/13/2027 12:30 AM,60,\n",
        'GPU, Job, Duration, Submit\n, "b", 1m, 1h\n1.0, a, 1m30s, 0\n',
        f"{HEADER},gpu\na,2027-01-08 23:30:00,90,1\nb,2027-01-09T00:30,60,\n",
        f"{HEADER},gpu\na,2027-01-08T08:00+08:00,90,1\nb,2027-01-08T01:00Z,60,\n",
    ],
)
def test_a_trace_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == [("a", 0, 90, 1), ("b", 3600, 60, 0)]


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        ("", "the file is empty"),
        ("a,0,90\n", ":1: it needs a header with job, submit, duration, but its columns are 'a'"),
        ("Jobs\nid;when;secs\n1;0;9\n", ":2: it needs a header with job, submit, duration, but"),
        ("id,when,secs\n1,0,9\n", "its columns are 'id', 'when', 'secs'"),
        ("job,when,secs\n1,0,9\n", "lacks submit, duration; it has 'job', 'when', 'secs'"),
        (f"a,0,90\n{HEADER}\n", ":1: this row is above the header; move line 2 to the top"),
        (f"{CLEAN}Total,3600,150,1\n", ":4: 'Total' looks like a row of totals"),
        (
            "job;submit;duration\na;0;1.234\n",
            ":2: duration: '1.234' may be 1234 or a little over 1",
        ),
        (f'{HEADER}\na,0,"1,234"\n', "write 1234 or 1.2340"),
        (f"{HEADER}\na,0,1,234\n", "quote numbers that hold a comma"),
        (f"{HEADER}\na,0,1:30\n", ":2: duration: '1:30' may be 1h30m or 1m30s"),
        (f"{HEADER}\na,20:00:00,1\n", ":2: submit: '20:00:00' is not seconds from 0, or a date"),
        (f"{HEADER}\na,46395.8333333333,1\n", ":2: submit: 46395.8333333333 is a spreadsheet's"),
        (f"{HEADER}\na,46395.375,1\nb,46396,1\n", "put an s after it if it is seconds"),
        (f"{HEADER}\na,1701121200000,1\n", "if it is in milliseconds"),
        (f"{HEADER}\na,1/8/27 9:00,1\n", "does not show which number is the year"),
        (
            f"{HEADER}\na,13/1/2027,1\nb,1/13/2027,1\nc,1/2/2027,1\n",
            ":4: submit: '1/2/2027' may be",
        ),
        (f"{HEADER},tenant\na,0,1,Default\n", ":2: tenant: there is no 'Default'; did you mean"),
        ("job,submit\n", ":1: the header needs job, submit, duration, and lacks duration"),
        (f"{HEADER},gpus\n", ":1: unknown column 'gpus'; did you mean 'gpu'?"),
        (f"{HEADER},gpu,GPU\n", ":1: column 'gpu' is given twice"),
        (f"{HEADER}\na,0\n", ":2: this row has 2 cells, and the header 3"),
        (f"{HEADER}\na,0,\n", ":2: duration is empty"),
        (f"{HEADER}\na,0,-1\n", ":2: duration: '-1' is negative"),
        (
            f"{HEADER}\na,01/02/2027,1\n",
            ":2: submit: '01/02/2027' may be 2027-02-01 or 2027-01-02; write the year first",
        ),
        (f"{HEADER}\na,5,1\nb,2027-01-08,1\n", ":3: submit: '2027-01-08' is a date with no time"),
        (f"{HEADER}\na,0,1\n\na,5,1\n", ":4: job a is on line 2 too"),
        (f"{HEADER}\n=SUM(A1),0,1\n", ":2: job: '=SUM(A1)' is not a name"),
        (f"{HEADER},memory\na,0,1,32\n", ":2: memory: '32' has no unit"),
        (f"{HEADER},after\na,0,1,b\n", ":2: after: tenant default submits no 'b' before"),
        (f'{HEADER}\n"a,0,1\n', "is a quote left open?"),
    ],
)
def test_a_fault_is_told_with_its_line(tmp_path, trace, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, trace)


@pytest.mark.parametrize(
    ("trace", "note"),
    [
        (f"{HEADER}\na,46395,1\nb,46396,1\n", "look like a spreadsheet's numbers for dates"),
        (f"{HEADER}\na,20270108,1\n", "look like dates without their dashes"),
        (f"Jobs of May\n{CLEAN}", "what is above the header on line 2 is not read"),
    ],
)
def test_what_may_not_be_meant_is_pointed_out(tmp_path, trace, note):
    [given] = inputs_of(tmp_path, trace)[1].notes
    assert note in given


PAST_LIMITS = {
    "at most 5,000,000 rows": CLEAN + "\n" * 5_000_000,
    "at most 1,000 columns": HEADER + ",x" * 1000,
    ":2: a cell has at most 131,072 characters": f"{HEADER}\n{'a' * 200_000},0,1\n",
    ":2: a line has at most 1,048,576 characters": f"{HEADER}\n{'a,' * 2**20}",
    ":2: not valid CSV: a row has at most": f"{HEADER}\n" + '"\n",' * 2**19,
    ":52: with its arrays, a trace has at most 5,000,000 jobs": f"{HEADER},array\n"
    + "".join(f"j{n},0,1,100000\n" for n in range(51)),
}


@pytest.mark.parametrize("message", PAST_LIMITS)
def test_a_trace_past_a_limit_is_refused(tmp_path, message, monkeypatch):
    monkeypatch.setattr("tidecell.sim.memory.room", lambda: 2**40)
    with pytest.raises(InputError, match=message):
        read(tmp_path, PAST_LIMITS[message])


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="larger than 512 MiB"):
        Sheet(tmp_path / "huge.csv", ["job"])


def test_a_job_document_gives_defaults_to_its_row(tmp_path):
    template = "kind: Job\nname: a\npriority: P3\nresources: {gpu: 4, cpu: 2}\n"
    given = inputs_of(tmp_path, f"{HEADER},gpu,ssd,owner\na,0,1,1,1,kim\n", template)[1]
    job = given.arrivals[0].job
    assert (job.priority, job.resources.gpu, job.resources.cpu) == ("P3", 1, 2)
    assert job.resources.custom == {"ssd": 1}
    assert given.notes[0].endswith("these columns are not used: 'owner'")


@pytest.mark.parametrize(
    ("row", "message"),
    [("n3,0,,", "no node 'n3'"), ("n1,5,5,", "later than start"), ("n1,0,,4", "no GPU '4'")],
)
def test_a_failure_must_name_real_hardware_and_times(tmp_path, row, message):
    with pytest.raises(InputError, match=f"failures.csv:2: .*{message}"):
        read(tmp_path, CLEAN, failures=f"node,start,end,gpus\n{row}\n")


def test_failures_past_their_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tidecell.sim.failures.MAX_FAILURES", 3)
    with pytest.raises(InputError, match=":3: there are at most 3 failures"):
        read(tmp_path, CLEAN, failures="node,start\nn[1-2],0\nn[1-2],5\n")
