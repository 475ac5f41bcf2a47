"""Making a table fit the screen."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

GAP = "  "
EMPTY = "-"
_NARROWEST = 12  # A column is not wrapped to less.
_KEPT = 2  # The first columns name the row, and are never left out.

Rows = list[list[str]]


def screen_width() -> int:
    """That of the terminal, or else 80. `COLUMNS` overrules both."""
    return shutil.get_terminal_size().columns


def without_lesser(rows: Rows, lesser: Sequence[str]) -> Rows:
    """Leave out empty columns, and then the lesser ones in their order, until it fits."""
    header, widths = rows[0], dict(enumerate(_widths(rows)))
    empty = [n for n in widths if n >= _KEPT and all(row[n] == EMPTY for row in rows[1:])]
    for column in (*reversed(empty), *(header.index(name) for name in lesser if name in header)):
        if _total(list(widths.values())) > screen_width():
            widths.pop(column, None)
    return [[row[column] for column in widths] for row in rows]


def lines_of(rows: Rows, indent: str = "") -> Iterator[str]:
    """On a terminal the widest cells are wrapped. A pipe gets each row whole, on one line."""
    widths = _widths(rows)
    room = screen_width() - len(indent)
    while sys.stdout.isatty() and _total(widths) > room and max(widths) > _NARROWEST:
        widest = widths.index(max(widths))
        widths[widest] = min(widths[widest] - 1, room)
    for row in rows:
        for cells in zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            yield indent + GAP.join(map(_padded, cells, widths)).rstrip()


def cell_len(cell: str) -> int:
    if cell.isascii():  # Then the library, which is slow to load, is not needed.
        return len(cell)
    from rich import cells

    return cells.cell_len(cell)


def _wrapped(cell: str, width: int) -> list[str]:
    if cell_len(cell) <= width:
        return [cell]
    # Chinese characters, for one, take two places each.
    return textwrap.wrap(cell, width if cell_len(cell) == len(cell) else width // 2)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - cell_len(cell))


def _widths(rows: Rows) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _total(widths: list[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)
