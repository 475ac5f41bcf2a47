"""The lines of a file with a header, within limits, and where among them that header is."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from tidecell.specs import InputError
from tidecell.specs.reading.texts import ENCODINGS, TextFile

MAX_TABLE_BYTES = 512 * 2**20
MAX_ROWS = 5_000_000
MAX_COLUMNS = 1_000
MAX_LINE = 2**20
MAX_CELL = csv.field_size_limit()
MAX_TITLE_LINES = 50

_SEPARATORS = ",;\t|"
_FENCE = ["```"]  # It ends a table that was copied from a page.

Cells = list[str]


class Sheet:
    """Its header is the first line with the most of the `wanted` columns, if any has one."""

    def __init__(
        self, path: Path, wanted: Collection[str], encodings: tuple[str, ...] = ENCODINGS
    ) -> None:
        self.path = path
        self._file = TextFile(path, MAX_TABLE_BYTES, encodings)
        if self._file.line_count > MAX_ROWS + 1:
            raise InputError(f"{path}: a table has at most {MAX_ROWS:,} rows")
        if not any(map(str.strip, self._lines())):
            raise InputError(f"{path}: the file is empty; it needs a header row")
        self.header: Cells = []
        self.header_line, self.separator, most = 0, "|", 0
        self._top = [line[:MAX_CELL] for line in islice(self._lines(), MAX_TITLE_LINES + 1)]
        for number, line in enumerate(self._top, 1):
            for separator in _SEPARATORS:
                cells = _split(line, separator)
                if (found := len(set(map(column_name, cells)).intersection(wanted))) > most:
                    most, self.header = found, cells
                    self.header_line, self.separator = number, separator
        while self.header and not self.header[-1]:
            self.header.pop()
        if len(self.header) > MAX_COLUMNS:
            raise self.fault(self.header_line, f"a table has at most {MAX_COLUMNS:,} columns")

    @property
    def header_text(self) -> str:
        return self._top[self.header_line - 1].strip() if self.header else ""

    def has_over(self, rows: int) -> bool:
        return self._file.line_count > rows and any(islice(self.rows(), rows, None))

    def widest(self) -> tuple[int, Cells]:
        """The first of its top lines with the most cells: what it has in place of a header."""
        numbered = enumerate(self._top, 1)
        found = ((n, [*filter(None, _split(line, s))]) for n, line in numbered for s in _SEPARATORS)
        return max(found, key=lambda each: len(each[1]))

    def above(self) -> Iterator[tuple[int, Cells]]:
        """The lines before the header that hold anything."""
        for number, line in enumerate(self._top[: max(0, self.header_line - 1)], 1):
            if any(cells := _split(line, self.separator)):
                yield number, cells

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those after the header, with their numbers."""
        return islice(enumerate(self._lines(), 1), self.header_line, None)

    def rows(self) -> Iterator[tuple[int, Cells]]:
        """Those lines as CSV, less empty rows, each with the line where it begins."""
        line, length = self.header_line + 1, 0

        def lines() -> Iterator[str]:
            nonlocal length
            for _, text in self.lines():
                if (length := length + len(text)) > MAX_LINE:
                    raise csv.Error(f"a row has at most {MAX_LINE:,} characters")
                yield text

        reader = csv.reader(lines(), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]) and stripped != _FENCE:
                    yield line, stripped
                line, length = self.header_line + reader.line_num + 1, 0
        except csv.Error as error:
            problem = f"not valid CSV: {error}"
            if "limit" in problem:
                problem = f"a cell has at most {MAX_CELL:,} characters"
            raise self.fault(line, f"{problem}; is a quote left open?") from None

    def notes(self) -> list[str]:
        if not any(self.above()):
            return []
        return [f"{self.path}: what is above the header on line {self.header_line} is not read"]

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}:{line}: {message}")

    def _lines(self) -> Iterator[str]:
        return self._file.lines(MAX_LINE)


def column_name(written: str) -> str:
    return "_".join(written.lower().replace("-", " ").split())


def _split(line: str, separator: str) -> Cells:
    [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]
