"""The records of an export, with or without a header."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from tidecell.sim.sheets import MAX_CELL, MAX_COLUMNS, Cells, Sheet, column_name
from tidecell.sim.slurm.layout import FREE_TEXT, Layout
from tidecell.specs import InputError
from tidecell.specs.times.dates import shows_day_first

# Names hold whatever bytes their users typed. So cp1252, which takes any byte, would spoil the rest
# for one odd name, and GBK could take the bar after such a byte for half of a character.
_ENCODINGS = ("utf_8", "utf_16", "utf_32", "gb2312")
_ADVISED_FIELDS = (
    "JobID,Account,Partition,Submit,Eligible,Start,End,Elapsed,Timelimit,"
    "ReqTRES,AllocTRES,NodeList,JobName"
)

_IDS = ("jobid", "jobidraw")
_TIMES = ("submit", "eligible", "start", "end")
_USED = {
    *_ADVISED_FIELDS.lower().split(","),
    *("jobidraw", "cluster", "state", "elapsedraw", "timelimitraw", "nnodes", "allocnodes"),
    *("ncpus", "alloccpus", "reqcpus", "reqmem", "allocgres", "reqgres"),
}
_NEEDS = {  # Each is met by any one of its fields.
    "JobID": _IDS,
    "Submit": ("submit",),
    "Start": ("start",),
    "Elapsed": ("elapsed", "elapsedraw", "end"),
    "AllocTRES": ("alloctres", "reqtres", "alloccpus", "ncpus", "reqcpus"),
}
_SAMPLE_LINES = 100


class Export:
    """Iterating gives each record's line, and its cells by field if they can be told apart.

    `fields` stands in for a header. Fields are named in small letters.
    """

    def __init__(self, path: Path, fields: str | None = None) -> None:
        self._sheet = sheet = Sheet(path, (*_IDS, "job_id", "job_id_raw"), _ENCODINGS)
        header = sheet.header or re.split(r"[\s,|]+", (fields or "").strip(" ,|"))
        self.fields = [column_name(name).replace("_", "").partition("%")[0] for name in header]
        self.notes = sheet.notes()
        if sheet.header and fields:
            self.notes.append(f"{path}: it has a header, so --fields is not used")
        filled = (line.strip() for _, line in sheet.lines() if line.strip())
        sample = list(islice(filled, _SAMPLE_LINES))
        if not sheet.header:
            self._check_without_header(sample, bool(fields))
        if lacks := [name for name, any_of in _NEEDS.items() if not set(any_of) & set(self.fields)]:
            where = f"{path}:{sheet.header_line}" if sheet.header else "--fields"
            raise InputError(
                f"{where}: it lacks {', '.join(lacks)}; export with --format={_ADVISED_FIELDS}"
            )
        # `sacct -p` ends each line with a bar, which is as one more field that is always empty.
        self._layout = Layout(self.fields + [""] * self._has_last_bar(sample), _USED)

    def __iter__(self) -> Iterator[tuple[int, dict[str, str] | None]]:
        sheet, width = self._sheet, len(self.fields)
        if sheet.separator == "|" and not sheet.header_text.startswith('"'):
            yield from ((line, self._layout.named(cells)) for line, cells in self._records())
            return
        # It has been through a spreadsheet.
        for line, cells in sheet.rows():
            fits = len(cells) >= width and not any(cells[width:])
            if cells[:width] != sheet.header:
                yield line, dict(zip(self.fields, cells, strict=False)) if fits else None

    @cached_property
    def day_first(self) -> bool | None:
        """The order of all its dates that show theirs, as 31/01/2027 does."""
        return shows_day_first(cells.get(name, "") for _, cells in self if cells for name in _TIMES)

    def _records(self) -> Iterator[tuple[int, Cells]]:
        start, held, header = 0, Cells(), self._sheet.header
        for number, line in self._sheet.lines():
            cells = [cell.strip() for cell in line.split("|")]
            if header and cells[: len(header)] == header:
                continue
            if held and self._layout.continues(held, cells):
                held[-1:] = [f"{held[-1]} {cells[0]}"[:MAX_CELL].strip(), *cells[1:]]
            elif any(cells):
                if held:
                    yield start, held
                start, held = number, cells
        if held:
            yield start, held

    def _has_last_bar(self, sample: list[str]) -> bool:
        if self.fields[-1] in FREE_TEXT:  # Which takes in any bar.
            return False
        bars = len(self.fields)
        whole = (line for line in sample if line.count("|") >= bars - 1)
        ends = {line.endswith("|") and line.count("|") >= bars for line in whole}
        return ends == {True} or self._sheet.header_text.endswith("|")

    def _check_without_header(self, sample: list[str], has_fields: bool) -> None:
        path = self._sheet.path
        counts = Counter(line.count("|") + 1 for line in sample if "|" in line)
        if not counts:
            raise InputError(f"{path}: there are no bars between its fields; run sacct with -P")
        usual = counts.most_common(1)[0][0]
        if not has_fields:
            raise InputError(
                f"{path}: there is no header with JobID; name its {usual} fields with --fields, "
                "as they were given to sacct --format, or export it again without -n"
            )
        if not 0 <= usual - len(self.fields) <= any(line.endswith("|") for line in sample):
            raise InputError(f"--fields: it names {len(self.fields)}, but {path} has {usual}")
        if usual > MAX_COLUMNS:
            raise InputError(f"{path}: a table has at most {MAX_COLUMNS:,} columns")
