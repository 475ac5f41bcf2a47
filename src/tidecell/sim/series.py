"""Reading a service's load over time: traffic to simulate, or history to import."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tidecell.sim import memory
from tidecell.sim.tables import Place, Table
from tidecell.sim.timeline import Time, Timeline
from tidecell.specs import InputError
from tidecell.specs.errors import quote
from tidecell.specs.quantities import MAX_LOAD

Series = list[tuple[float, float]]  # Times in order, each with the load until the next.

_COLUMNS = ("timestamp", "value")
_LEAST_STEP = 0.1


@dataclass(slots=True)
class Reading:
    """A series whose times are known only once every table of the timeline has been read."""

    timeline: Timeline
    rows: list[tuple[Place, Time, float]]
    notes: list[str]

    def series(self) -> Series:
        loads: dict[float, tuple[Place, float]] = {}
        for place, time, load in self.rows:
            other, known = loads.setdefault(self.timeline.seconds(time), (place, load))
            if known != load:
                are_adjacent = place.line == other.line + 1
                hint = "" if are_adjacent else "; if the clocks went back, give times in UTC"
                raise place.fault(f"line {other.line} has another value for this time{hint}")
        series = sorted((time, load) for time, (_, load) in loads.items())
        if series[-1][0] - series[0][0] < _LEAST_STEP * (len(series) - 1):
            hint = "if these are a spreadsheet's day numbers, format them as dates"
            raise self.rows[0][0].fault(f"its rows are less than {_LEAST_STEP}s apart; {hint}")
        return series


def read_series(path: Path, timeline: Timeline) -> Reading:
    table = Table(path, _COLUMNS, (), numbers=_COLUMNS)
    table.check_room("samples", memory.SAMPLE)
    rows = [(row.place, timeline.read(row, "timestamp"), row.read("value", _load)) for row in table]
    if len(rows) < 2:
        raise InputError(f"{path}: a series needs at least two rows")
    return Reading(timeline, rows, table.notes())


def _load(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (load := float(text)) <= MAX_LOAD:
            return load
    raise ValueError(f"{quote(text)} is not a load such as 1200 or 0.5")
