"""Reading a service's load over time: traffic to simulate, or history to import.

A table with no `value` is an export, such as Grafana's, or a log with a row for each request.
Its times tell which: an export has them at even steps.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

from tidecell.sim import memory
from tidecell.sim.prometheus import read_range
from tidecell.sim.sheets import Sheet, column_name
from tidecell.sim.tables import Place, Row, Table
from tidecell.sim.timeline import Time, Timeline
from tidecell.specs import InputError
from tidecell.specs.errors import quote
from tidecell.specs.quantities import MAX_LOAD

Series = list[tuple[float, float]]  # Times in order, each with the load until the next.

_COLUMNS = ("timestamp", "value")
_TIMES = ("timestamp", "time", "datetime", "date", "@timestamp")
_LOADS = ("load", "rate", "requests", "count", "rps", "qps")
_MILLISECONDS = re.compile(r"1\d{12}", re.ASCII)
_COUNTED = "%s: it has no column `value`, so each row counts as one request"
_IF_CLOCKS_WENT_BACK = "if the clocks went back, give times in UTC, or import it with --timezone"
_LEAST_STEP = 0.1
_LEAST_EXPORTED_STEP = 5  # Below it, times that repeat are those of a steady log.
_DISORDER_OF_A_LOG = 600
_DAY = 86400
_LONGEST_BY_MINUTES, _LONGEST_LOG = 180 * _DAY, 1500 * _DAY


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
                hint = "" if are_adjacent else f"; {_IF_CLOCKS_WENT_BACK}"
                raise place.fault(f"line {other.line} has another value for this time{hint}")
        series = sorted((time, load) for time, (_, load) in loads.items())
        if series[-1][0] - series[0][0] < _LEAST_STEP * (len(series) - 1):
            hint = "if these are a spreadsheet's day numbers, format them as dates"
            raise self.rows[0][0].fault(f"its rows are less than {_LEAST_STEP}s apart; {hint}")
        return series


def read_series(path: Path, timeline: Timeline) -> Reading:
    reading = (_read_range if path.suffix.lower() == ".json" else _read_table)(path, timeline)
    if len(reading.rows) < 2:
        raise InputError(f"{path}: a series needs at least two rows")
    return reading


def _read_range(path: Path, timeline: Timeline) -> Reading:
    (loads, count), place = read_range(path), Place(path, 1)
    if loads:
        timeline.include(min(loads)[0], place)
    notes = [f"{path}: its {count:,} series are added up"] * (count > 1)
    return Reading(timeline, [(place, time, load) for time, load in loads], notes)


def _read_table(path: Path, timeline: Timeline) -> Reading:
    sheet = Sheet(path, (*_TIMES, "value"))
    names = {column_name(name): name for name in sheet.header if name}
    time = next((name for name in _TIMES if name in names), "timestamp")
    others, renamed = [name for name in names if name != time], {time: "timestamp"}
    if "value" in others or time not in names:
        return _read_values(Table(sheet, _COLUMNS, (), _COLUMNS, renamed), timeline)
    log = Table(sheet, ("timestamp",), ("value",), ("timestamp",), renamed)
    log.check_room("samples", memory.SAMPLE)
    written = {row.place.line: _time_in(row, timeline) for row in log}
    unfolded = timeline.unfolded(list(written.values()), _DISORDER_OF_A_LOG)
    times = sorted(zip(unfolded, written, strict=True))
    seconds = [timeline.seconds(each) for each, _ in times]
    is_named = len(others) == 1 and others[0] in _LOADS
    if len(times) > 1 and not (is_named or (others and _has_even_steps(seconds))):
        return Reading(timeline, _rates(path, times, seconds), [*sheet.notes(), _COUNTED % path])
    if len(others) != 1:
        message = "it needs one column of load: export one series, or name that column `value`"
        raise sheet.fault(sheet.header_line, message)
    table = Table(sheet, _COLUMNS, (), _COLUMNS, renamed | {others[0]: "value"})
    reading = _read_values(table, timeline, may_lack=True)
    reading.notes.append(f"{path}: column {quote(names[others[0]])} is read as the load")
    return reading


def _read_values(table: Table, timeline: Timeline, may_lack: bool = False) -> Reading:
    """An export leaves a value out, or writes NaN, where nothing was measured."""
    table.check_room("samples", memory.SAMPLE)
    known = (row for row in table if not may_lack or row.cells.get("value", "NaN") != "NaN")
    rows = [(row.place, _time_in(row, timeline), row.read("value", _load)) for row in known]
    times = timeline.unfolded([time for _, time, _ in rows])
    rows = [(place, time, load) for (place, _, load), time in zip(rows, times, strict=True)]
    return Reading(timeline, rows, table.notes())


def _time_in(row: Row, timeline: Timeline) -> Time:
    """Grafana gives times in milliseconds, unless it is asked to format them."""
    if _MILLISECONDS.fullmatch(text := row.cells.get("timestamp", "")):
        row.cells["timestamp"] = datetime.fromtimestamp(int(text) / 1000, UTC).isoformat()
    return timeline.read(row, "timestamp")


def _has_even_steps(seconds: list[float]) -> bool:
    steps = Counter(round(later - earlier, 3) for earlier, later in pairwise(seconds))
    ((usual, count),) = steps.most_common(1)
    # An export repeats times where files were joined, or where the clocks went back.
    return 2 * count > steps.total() and (0 not in steps or usual >= _LEAST_EXPORTED_STEP)


def _rates(
    path: Path, times: list[tuple[Time, int]], seconds: list[float]
) -> list[tuple[Place, Time, float]]:
    """The requests a second in each step, and a last row that ends the last step."""
    (first, line), span = times[0], seconds[-1] - seconds[0]
    if span > _LONGEST_LOG:
        message = f"this is {span / _DAY:,.0f} days before line {times[-1][1]}"
        raise Place(path, line).fault(f"{message}; a log spans at most {_LONGEST_LOG // _DAY:,}")
    step = 60 if span <= _LONGEST_BY_MINUTES else 300
    counts = Counter(int((each - seconds[0]) // step) for each in seconds)

    def time_of(number: int) -> Time:
        after = number * step
        return first + timedelta(seconds=after) if isinstance(first, datetime) else first + after

    return [(Place(path, line), time_of(n), counts[n] / step) for n in range(max(counts) + 2)]


def _load(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (load := float(text)) <= MAX_LOAD:
            return load
    raise ValueError(f"{quote(text)} is not a load such as 1200 or 0.5")
