import csv
import io
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sim.replays import inputs_of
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
