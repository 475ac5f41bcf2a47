"""Reading a CSV file by its header, with the line of every fault."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from tidecell.sim import memory
from tidecell.sim.numbers import plain_number, shown_mark
from tidecell.sim.sheets import Sheet, column_name
from tidecell.specs import InputError
from tidecell.specs.errors import quote
from tidecell.specs.quantities import plural
from tidecell.specs.times.dates import shows_day_first

_T = TypeVar("_T")

_MAX_LISTED = 20
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


@dataclass(slots=True)
class Place:
    """A line of a file."""

    path: Path
    line: int

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {message}")


@dataclass(slots=True)
class Row:
    """One row, whose cells are read by their column's name."""

    table: "Table"
    place: Place
    cells: dict[str, str]  # Empty ones are left out.

    def read(self, column: str, parse: Callable[[str], _T]) -> _T:
        """A cell that must be there. `parse` raises ValueError."""
        if column not in self.cells:
            raise self.place.fault(f"{column} is empty")
        try:
            return parse(self.cells[column])
        except ValueError as error:
            raise self.place.fault(f"{column}: {error}") from None


class Table:
    """Iterating gives the rows. The columns in `numbers` hold numbers or times, and not names."""

    def __init__(
        self,
        path: Path | Sheet,
        required: Sequence[str],
        optional: Sequence[str],
        numbers: Collection[str],
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        """`renamed` are columns of the file, each with the name by which it is read."""
        self._sheet = sheet = path if isinstance(path, Sheet) else Sheet(path, required)
        known = {column_name(name): name for name in (*optional, *required)} | dict(renamed or {})
        self._columns = [known.get(column_name(name), "") for name in sheet.header]
        self._ignored = [name for name in sheet.header if name and column_name(name) not in known]
        self._numeric = [index for index, name in enumerate(self._columns) if name in numbers]
        self._check_header(required, known)
        needed = [index for index in self._numeric if self._columns[index] in required]
        for line, cells in sheet.above():
            if all(index < len(cells) and cells[index][:1].isdigit() for index in needed):
                message = f"this row is above the header; move line {sheet.header_line} to the top"
                raise sheet.fault(line, message)

    def __iter__(self) -> Iterator[Row]:
        sheet, columns, width = self._sheet, self._columns, len(self._columns)
        rows = sheet.rows()
        following = next(rows, None)
        while following:
            (line, cells), following = following, next(rows, None)
            if not following and any(_TOTAL.fullmatch(cell) for cell in cells[:1]):
                raise sheet.fault(line, f"{quote(cells[0])} looks like a row of totals; remove it")
            if len(cells) < width or any(cells[width:]):
                count = plural(len(cells), "cell")
                hint = "; quote numbers that hold a comma" * (
                    len(cells) > width and sheet.separator == ","
                )
                raise sheet.fault(line, f"this row has {count}, and the header {width}{hint}")
            # Exports that were joined end to end repeat the header.
            if cells[:width] == sheet.header:
                continue
            for index in self._numeric:
                if not cells[index].isdigit():
                    cells[index] = self._plain(line, columns[index], cells[index])
            values = {
                name: cell for name, cell in zip(columns, cells, strict=False) if name and cell
            }
            yield Row(self, Place(sheet.path, line), values)

    def check_room(self, things: str, each: int) -> None:
        """Refuses it at once if its rows, at `each` bytes, would not fit in memory."""
        if self._sheet.has_over(memory.room() // each):
            raise InputError(f"{self._sheet.path}: {memory.too_many(things, each)}")

    def notes(self) -> list[str]:
        unused = ", ".join(map(quote, self._ignored))
        about = f"{self._sheet.path}: these columns are not used: {unused}"
        return self._sheet.notes() + [about] * bool(unused)

    @cached_property
    def day_first(self) -> bool | None:
        """The order of all the table's dates that show theirs, as 31/01/2027 does."""
        return shows_day_first(self._numbers())

    @cached_property
    def _decimal_mark(self) -> str | None:
        shown = set(map(shown_mark, self._numbers())) - {None}
        return shown.pop() if len(shown) == 1 else "" if shown else None

    def _plain(self, line: int, column: str, cell: str) -> str:
        try:
            return plain_number(cell)
        except ValueError:
            mark = self._decimal_mark
        # Programs write commas between cells and a point in numbers, whatever the country.
        if mark is None and self._sheet.separator == "," and "," not in cell:
            mark = "."
        try:
            return plain_number(cell, mark)
        except ValueError as error:
            raise self._sheet.fault(line, f"{column}: {error}") from None

    def _numbers(self) -> Iterator[str]:
        for _, cells in self._sheet.rows():
            yield from (cells[index] for index in self._numeric if index < len(cells))

    def _check_header(self, required: Sequence[str], known: dict[str, str]) -> None:
        sheet, needs = self._sheet, ", ".join(required)
        if not sheet.header:
            line, cells = sheet.widest()
            found = _listed(cells)
            raise sheet.fault(line, f"it needs a header with {needs}, but its columns are {found}")
        for name in self._ignored:
            near = get_close_matches(column_name(name), known, n=1, cutoff=0.8)
            if near and known[near[0]] not in self._columns:
                message = f"unknown column {quote(name)}; did you mean {known[near[0]]!r}?"
                raise sheet.fault(sheet.header_line, message)
        for name in dict.fromkeys(known.values()):
            if self._columns.count(name) > 1:
                raise sheet.fault(sheet.header_line, f"column {name!r} is given twice")
        if lacks := ", ".join(name for name in required if name not in self._columns):
            message = f"the header needs {needs}, and lacks {lacks}; it has {_listed(sheet.header)}"
            raise sheet.fault(sheet.header_line, message)


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(quote, columns[:_MAX_LISTED])) + ", ..." * (len(columns) > _MAX_LISTED)
