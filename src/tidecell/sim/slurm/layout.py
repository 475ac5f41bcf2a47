"""Which cell is which field. sacct quotes nothing, not even a bar or a line break in a name."""

import re
from collections.abc import Collection
from itertools import groupby

from tidecell.sim.sheets import Cells

FREE_TEXT = {
    *("jobname", "comment", "admincomment", "systemcomment", "constraints", "extra", "wckey"),
    *("workdir", "submitline", "stdin", "stdout", "stderr", "container"),
}
_SHAPES = {  # Loose, since they only tell which cell is which.
    name: re.compile(shape, re.IGNORECASE)
    for shape, names in {
        r"[0-9]+([_+.].*)?": ("jobid", "jobidraw"),
        r"|unknown|none|[^:]*[0-9]:[0-9].*|[0-9]{9,}": ("submit", "eligible", "start", "end"),
        r"|[0-9][0-9:.-]*|unlimited|partition_limit|invalid": ("elapsed", "timelimit", "exitcode"),
        r"|[0-9][0-9.]*[kmgtp]?[nc?]?": ("nnodes", "ncpus", "alloccpus", "reqcpus", "reqmem"),
        r"": ("",),
        r"|[^=]*=.*": ("alloctres", "reqtres"),
        r"[a-z_]+( by [0-9]+)?\+?": ("state",),
    }.items()
    for name in names
}
_MAX_BARS = 200  # In the free text of one record.

_Run = list[tuple[int, str]]  # Neighbouring fields that hold no free text, with their places.


class Layout:
    """A record is read only if the `used` fields can be read in just one way."""

    def __init__(self, fields: list[str], used: Collection[str]) -> None:
        self._fields, self._used = fields, used
        grouped = groupby(enumerate(fields), lambda field: field[1] in FREE_TEXT)
        self._runs = [list(run) for is_free, run in grouped if not is_free]

    def named(self, cells: Cells) -> dict[str, str] | None:
        # Whatever their shapes, so that a bad value is reported as one.
        if len(cells) == len(self._fields):
            return dict(zip(self._fields, cells, strict=True))
        if (shifts := self._shifts(cells)) is None:
            return None
        found: dict[str, str] = {}
        for run, choices in zip(self._runs, shifts, strict=True):
            used = [(index, name) for index, name in run if name in self._used]
            if len({tuple(cells[index + shift] for index, _ in used) for shift in choices}) > 1:
                return None
            found |= {name: cells[index + choices[0]] for index, name in used}
        if "jobname" in self._fields:
            index = self._fields.index("jobname")
            before = sum(run[0][0] < index for run in self._runs)
            first = shifts[before - 1][0] if before else 0
            last = shifts[before][0] if before < len(shifts) else len(cells) - len(self._fields)
            found["jobname"] = "|".join(cells[index + first : index + last + 1])
        return found

    def continues(self, held: Cells, line: Cells) -> bool:
        """Whether the line is more of the record that has these cells so far."""
        fields = self._fields
        if len(held) > len(fields) + _MAX_BARS or not FREE_TEXT.intersection(fields[: len(held)]):
            return False
        if self._shifts(held) is None:
            # After a line break in a first field, the rest looks like a whole record.
            is_whole = fields[0] not in FREE_TEXT and self._shifts(line) is not None
            return len(line) < len(fields) or (len(held) < len(fields) and not is_whole)
        begins = len(line) > 1 and (
            fields[0] in FREE_TEXT or _fits(self._runs[0][: len(line) - 1], line, 0)
        )
        return fields[-1] in FREE_TEXT and len(line) < len(fields) and not begins

    def _shifts(self, cells: Cells) -> list[list[int]] | None:
        """For each run, how far to the right the bars in free text may have pushed it."""
        if not 0 <= (bars := len(cells) - len(self._fields)) <= _MAX_BARS:
            return None
        shifts, least = [], 0
        for run in self._runs:
            lowest = bars if run[-1][0] == len(self._fields) - 1 else least
            highest = bars if run[0][0] else 0
            shifts.append([n for n in range(lowest, highest + 1) if _fits(run, cells, n)])
            if not shifts[-1]:
                return None
            least = shifts[-1][0]
        for position in reversed(range(len(shifts) - 1)):
            shifts[position] = [n for n in shifts[position] if n <= shifts[position + 1][-1]]
        return shifts


def _fits(run: _Run, cells: Cells, shift: int) -> bool:
    return all(_SHAPES[name].fullmatch(cells[i + shift]) for i, name in run if name in _SHAPES)
