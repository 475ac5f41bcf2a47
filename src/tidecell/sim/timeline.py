"""The one clock that all the tables of a run share."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from math import inf, remainder

from tidecell.sim.tables import Place, Row
from tidecell.specs.errors import quote
from tidecell.specs.quantities import parse_seconds
from tidecell.specs.times.dates import AmbiguousDateError, parse_date

Time = float | datetime

_ZONED, _LOCAL = "a date with a time zone", "a date with no time zone"
# Numbers that were more likely dates of this century, if all of a run's times are among them.
_DAY_NUMBERS = range(40_000, 55_000)
_LIKE_DATES = {
    "a spreadsheet's numbers for dates": _DAY_NUMBERS,
    "dates without their dashes": range(2000_01_01, 2060_01_01),
}


class Timeline:
    """Seconds are used as given; dates become seconds from the earliest. They cannot be mixed."""

    def __init__(self, zone: tzinfo = UTC) -> None:
        self._zone = zone  # Of dates that name none.
        self._style: str | None = None
        self._origin: datetime | None = None
        self._least, self._most = inf, 0.0
        self._are_days = True
        self._day_number: tuple[Place, str] | None = None

    def check(self) -> list[str]:
        """Raises if all its seconds are surely dates, and gives notes if they may be."""
        if self._are_days and self._day_number:
            place, text = self._day_number
            fix = "format it as a date, or put an s after it if it is seconds"
            raise place.fault(f"{text} is a spreadsheet's number for a date; {fix}")
        return [
            f"the times are read as seconds, but look like {what}; write dates as 2027-01-08"
            for what, numbers in _LIKE_DATES.items()
            if numbers.start <= self._least <= self._most < numbers.stop
        ]

    def read(self, row: Row, column: str) -> Time:
        time = row.read(column, lambda text: _parse(text, row))
        if isinstance(time, datetime):
            style = _ZONED if time.tzinfo else _LOCAL
            time = time.replace(tzinfo=time.tzinfo or self._zone).astimezone(UTC)
            self._origin = min(time, self._origin or time)
        else:
            style = "in seconds"
            self._least, self._most = min(self._least, time), max(self._most, time)
            has_unit = row.cells[column][-1].isalpha()
            self._are_days = self._are_days and _is_day_number(time) and not has_unit
            # A fraction that comes to a whole second of the day is seldom an accident.
            if self._are_days and time % 1:
                self._day_number = self._day_number or (row.place, f"{column}: {row.cells[column]}")
        if style != (self._style or style):
            text = quote(row.cells[column])
            raise row.place.fault(
                f"{column}: {text} is {style}, but an earlier time is {self._style}"
            )
        self._style = style
        return time

    def unfolded(self, times: Sequence[Time], disorder: float = 0.0) -> list[Time]:
        """A file's times, with the hour that comes twice told apart by the order of its rows.

        A time that is at least `disorder` seconds behind the last shows that the clocks went back.
        """
        dates = [each for each in times if isinstance(each, datetime)]
        if self._style != _LOCAL or not dates:
            return list(times)
        order = 1 if dates[0] <= dates[-1] else -1
        found: list[Time] = []
        last = None
        for time in dates[::order]:
            is_behind = last is not None and (last - time).total_seconds() >= disorder
            last = (
                time.astimezone(self._zone).replace(fold=1).astimezone(UTC) if is_behind else time
            )
            found.append(last)
        return found[::order]

    def include(self, time: datetime, place: Place) -> None:
        """Take in the earliest time of a file that is not a table."""
        if self._style not in (None, _ZONED):
            raise place.fault(f"each of its times is {_ZONED}, but an earlier one is {self._style}")
        self._style, self._origin = _ZONED, min(time, self._origin or time)

    @property
    def epoch(self) -> float:
        """The Unix time of time 0."""
        return self._origin.timestamp() if self._origin else 0.0

    def seconds(self, time: Time) -> float:
        """Call this only once every time has been read."""
        if isinstance(time, datetime):
            return (time - (self._origin or time)).total_seconds()
        return time


def _is_day_number(number: float) -> bool:
    return int(number) in _DAY_NUMBERS and abs(remainder(number * 86400, 1)) < 0.001


def _parse(text: str, row: Row) -> Time:
    # 20:00:00 is a time of day here, and says nothing of which day.
    if ":" not in text:
        with suppress(ValueError):
            return parse_seconds(text)
    try:
        return parse_date(text)
    except AmbiguousDateError:
        return parse_date(text, row.table.day_first)
    except ValueError:
        hint = "; if it is in milliseconds, divide by 1,000" * (text.isdigit() and len(text) == 13)
        raise ValueError(
            f"{quote(text)} is not seconds from 0, or a date such as 2027-01-08 20:00:00{hint}"
        ) from None
