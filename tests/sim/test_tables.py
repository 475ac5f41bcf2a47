import csv
import gzip
import io
import os
import resource
import subprocess
import tracemalloc
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.live import TIDECELL
from tests.sim.replays import CLUSTER, inputs_of
from tidecell.sim.tables import Table
from tidecell.specs import InputError

NUMBERS = st.decimals(0, 10**7, places=3) | st.decimals(0, 10**4, places=1) | st.integers(0, 10**5)
NAMES = st.text('ab ,;|"\t\u00e9\u5316', min_size=1).map(str.strip).filter(bool)


@settings(max_examples=300, deadline=None)
@given(
    rows=st.lists(st.tuples(NAMES, NUMBERS), min_size=1, max_size=4),
    style=st.sampled_from([",.", ",.,", ";.", ";.,", ";,", ";,.", ";,\xa0", "\t.", "\t,."]),
    top=st.sampled_from(["", "\ufeff", "Load, by name; May\n\n"]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_a_saved_table_reads_back_or_is_called_ambiguous(
    tmp_path_factory, rows, style, top, ending
):
    marks = str.maketrans({".": style[1], ",": style[2:]})
    text = io.StringIO()
    writer = csv.writer(text, delimiter=style[0], lineterminator=ending)
    writer.writerows([(" NAME", "Value "), *((n, f"{v:,}".translate(marks)) for n, v in rows)])
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes((top + text.getvalue()).encode())
    try:
        table = Table(path, ("name", "value"), (), ["value"])
        outcome = [(row.cells["name"], Decimal(row.cells["value"])) for row in table]
    except InputError as error:
        outcome = str(error)
    assert outcome == rows or (style != ",." and "may be" in outcome)


CELLS = [
    "a",
    "n1",
    "0",
    "1.234",
    "1,5",
    "1/2/2027",
    "2027-01-08",
    "1e99",
    "nan",
    "1..2",
    "\0",
    '"',
    "\n",
]
ROWS = st.lists(st.lists(st.sampled_from(["", *CELLS]), min_size=2, max_size=4), max_size=3)
HEADERS = {
    "trace": ["job", "submit", "duration", "array"],
    "failures": ["node", "start", "end", "gpus"],
    "traffic": ["timestamp", "value"],
}


@settings(max_examples=300, deadline=None)
@given(kind=st.sampled_from(sorted(HEADERS)), rows=ROWS, separator=st.sampled_from(",;"))
def test_any_table_is_read_or_refused_by_name(tmp_path_factory, kind, rows, separator):
    folder = tmp_path_factory.getbasetemp()
    text = "\n".join(map(separator.join, [HEADERS[kind], *rows]))
    try:
        outcome = inputs_of(folder, more="kind: Service\nname: bots", **{kind: text})[1].start
    except InputError as error:
        outcome = str(error)
    assert outcome.startswith(str(folder)) if isinstance(outcome, str) else outcome >= 0


def names_in(path):
    return [row.cells["name"] for row in Table(path, ("name", "value"), (), ["value"])]


SAVED = {
    "cp1252": ["café", "Müller", "Größe", "São João", "año", "€5", "équipe été"],
    "gbk": ["北京", "张", "视觉组", "上海 机房A"],
    "utf-16": ["a", "上海"],
    "utf-8": ["é", "Ã©", "§¶", "北京", "🙂", "Привет"],
}


@pytest.mark.parametrize("others", [0, 1000])
@pytest.mark.parametrize(("encoding", "name"), [(e, n) for e in SAVED for n in SAVED[e]])
def test_a_table_is_read_in_the_encoding_that_excel_saved(tmp_path, encoding, name, others):
    names = [*["plain"] * others, name]
    text = "name,value\r\n" + "".join(f"{each},1\r\n" for each in names)
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert names_in(tmp_path / "t.csv") == names


@given(st.text(st.characters(min_codepoint=0x80, categories=["L", "M", "P", "S"]), min_size=1))
@settings(deadline=None)
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "utf8.csv"
    path.write_bytes(f"name,value\n{name},1\n".encode())
    assert names_in(path) == [name]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
@pytest.mark.parametrize("shift", ["", "a", "aa"])
def test_a_long_table_is_read_right_wherever_its_sample_ends(tmp_path, encoding, shift):
    names = [f"{shift}上", *["上海机房" * 50] * 700]
    text = "name,value\n" + "".join(f"{each},1\n" for each in names)
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert names_in(tmp_path / "t.csv") == names


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "équipe"), ("gbk", "视觉组"), ("utf-8", "视觉组")]
)
@pytest.mark.parametrize("before", [300_000, 2**20 - 1, 2**21 + 5])
def test_the_first_letter_outside_ascii_may_come_late(tmp_path, encoding, name, before):
    rows, rest = divmod(before - len("name,value\n"), 1000)
    names = [*["a" * 997] * rows, "b" * rest + name]
    text = "name,value\n" + "".join(f"{each},1\n" for each in names)
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert names_in(tmp_path / "t.csv")[-1] == names[-1]


def test_a_rare_character_may_come_late_in_gbk(tmp_path):
    names = [*["上海机房" * 50] * 700, "王喆"]
    text = "name,value\n" + "".join(f"{each},1\n" for each in names)
    (tmp_path / "t.csv").write_bytes(text.encode("gbk"))
    assert names_in(tmp_path / "t.csv")[-1] == "王喆"


def test_a_table_may_come_through_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"name,value\na,1\n")
    os.close(writer)
    assert names_in(tmp_path / f"/dev/fd/{reader}") == ["a"]
    os.close(reader)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_a_table_is_never_in_memory_whole(tmp_path, name):
    data = b"name,value,remark\n" + b"a,1,%s\n" % (b"x" * 10_000) * 4000
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    tracemalloc.start()
    try:
        assert len(names_in(tmp_path / name)) == 4000
        assert tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


def test_more_jobs_than_fit_in_memory_are_refused_with_the_most_that_do(tmp_path):
    (tmp_path / "c.yaml").write_text(CLUSTER)
    (tmp_path / "t.csv").write_text("job,submit,duration\n" + "a,0,1\n" * 262_145)
    result = subprocess.run(
        [TIDECELL, "simulate", "c.yaml", "--trace", "t.csv", "--out", "out"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)),
    )
    assert result.returncode == 2
    assert "t.csv: at most 262,144 jobs fit in the 2.0 GiB of memory" in result.stderr
