"""When something in the calendar happens: once, or again and again in a time zone."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta, tzinfo
from itertools import islice
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from dateutil.rrule import rrulestr
from pydantic import AfterValidator, Field, model_validator

from tidecell.specs.base import Name, Spec
from tidecell.specs.errors import quote
from tidecell.specs.fields import Seconds
from tidecell.specs.quantities import parse_seconds
from tidecell.specs.times.dates import AmbiguousDateError, parse_date, zone_named

MAX_RULE_LENGTH = 200

_REPEATS = {
    "daily": "FREQ=DAILY",
    "weekdays": "FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR",
    "weekends": "FREQ=WEEKLY;BYDAY=SA,SU",
    "weekly": "FREQ=WEEKLY",
    "monthly": "FREQ=MONTHLY",
    "yearly": "FREQ=YEARLY",
}
_FREQUENCIES = ("DAILY", "WEEKLY", "MONTHLY", "YEARLY")
_CLOCK = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?")
_RULE_PART = re.compile(r"[A-Z]+=[A-Z0-9,+-]+")
_LAST_YEAR = 2300
_CALENDAR_CYCLE = 400  # Years.
_LATE_YEAR = 9959  # With time left for 29 February to fall on each day of the week.


def _start(text: str) -> str:
    if text.startswith("+"):
        parse_seconds(text[1:])
    elif not _CLOCK.fullmatch(text):
        try:
            is_date = parse_date(text).year < _LAST_YEAR
        except AmbiguousDateError:
            raise
        except ValueError:
            is_date = False
        if not is_date:
            forms = "a date such as 2027-01-08 20:00, a time of day, or a delay such as +10m"
            raise ValueError(f"{quote(text)} is not {forms}")
    return text


def _parts(repeat: str) -> dict[str, str]:
    rule = _REPEATS.get(repeat.lower(), repeat).upper().removeprefix("RRULE:")
    return dict(part.strip().partition("=")[::2] for part in rule.split(";") if part.strip())


def _repeat(text: str) -> str:
    if len(text) > MAX_RULE_LENGTH:
        raise ValueError(f"a rule has at most {MAX_RULE_LENGTH} characters")
    parts = _parts(text)
    if "FREQ" not in parts:
        raise ValueError(f"{quote(text)} is not {', '.join(_REPEATS)} or an RRULE")
    for part in map("=".join, parts.items()):
        # After a space, dateutil would begin another rule, which nothing here has checked.
        if not _RULE_PART.fullmatch(part):
            raise ValueError(f"{quote(part)} is not a part of an RRULE, such as BYDAY=MO,FR")
    if "COUNT" in parts and "UNTIL" in parts:
        raise ValueError("a rule ends by COUNT or by UNTIL, and not by both")
    if "BYSETPOS" in parts and parts["FREQ"] not in ("MONTHLY", "YEARLY"):
        raise ValueError("BYSETPOS picks among the days of a MONTHLY or YEARLY rule")
    if parts["FREQ"] not in _FREQUENCIES or "BYSECOND" in parts or "BYMINUTE" in parts:
        raise ValueError("a rule repeats DAILY or less often; BYHOUR gives several times a day")
    if parts.get("INTERVAL", "1").strip("0123456789") or not int(parts.get("INTERVAL", "1") or 0):
        raise ValueError("a rule's INTERVAL is a whole number from 1")
    return text


Timezone = Annotated[str, AfterValidator(lambda name: zone_named(name).key)]


class Schedule(Spec):
    """The start, length and repetition that events and windows share."""

    name: Name
    start: Annotated[str, AfterValidator(_start)]
    duration: Annotated[Seconds, Field(gt=0)]
    timezone: Timezone | None = None
    repeat: Annotated[str, AfterValidator(_repeat)] | None = None

    @property
    def is_relative(self) -> bool:
        return self.start.startswith("+")

    @property
    def repeats(self) -> bool:
        return bool(self.repeat or _CLOCK.fullmatch(self.start))

    def starts(self, since: float, applied_at: float = 0.0) -> Iterator[float]:
        """Each start from `since` on. All are Unix times.

        A local time that is skipped happens as much later as the clocks jump, and one that comes
        twice happens the first time.
        """
        zone = self._zone()
        # Two days early, since local times and real ones are not quite in the same order.
        early = datetime.fromtimestamp(since, UTC).replace(tzinfo=None) - timedelta(days=2)
        first, latest = self._first(early, applied_at), None
        for local in self._local_times(first, early):
            start = local.replace(tzinfo=zone).timestamp()
            if start >= since and start != latest:
                yield (latest := start)

    def _zone(self) -> tzinfo:
        if self.timezone:
            return ZoneInfo(self.timezone)
        is_date = not (self.is_relative or _CLOCK.fullmatch(self.start))
        return (parse_date(self.start).tzinfo if is_date else None) or UTC

    def _first(self, early: datetime, applied_at: float) -> datetime:
        if clock := _CLOCK.fullmatch(self.start):
            hour, minute, second = map(int, clock.groups("0"))
            return datetime.combine(early, time(hour, minute, second))
        if self.is_relative:
            moment = applied_at + parse_seconds(self.start[1:])
            return datetime.fromtimestamp(moment, self._zone()).replace(tzinfo=None)
        date = parse_date(self.start)
        return (date.astimezone(self._zone()) if date.tzinfo else date).replace(tzinfo=None)

    def _local_times(self, first: datetime, early: datetime) -> Iterator[datetime]:
        repeat = self.repeat or ("daily" if _CLOCK.fullmatch(self.start) else None)
        if repeat is None:
            return iter([first])
        parts = _parts(repeat)
        if parts.get("UNTIL", "").endswith("Z"):
            until = datetime.fromisoformat(parts["UNTIL"]).astimezone(self._zone())
            parts["UNTIL"] = f"{until:%Y%m%dT%H%M%S}"
        elif len(parts.get("UNTIL", "")) == len("20270108"):
            parts["UNTIL"] += "T235959"
        rule = rrulestr(";".join(map("=".join, parts.items())), dtstart=first)
        return rule.xafter(early, inc=True)

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.repeat is None:
            return self
        parts = _parts(self.repeat)
        if _CLOCK.fullmatch(self.start):
            names_days = parts["FREQ"] == "DAILY" or parts.keys() & {"BYDAY", "BYMONTHDAY"}
            if not names_days or parts.keys() & {"INTERVAL", "COUNT"}:
                raise ValueError(f"to repeat {self.repeat}, start needs a date as well as a time")
        first = self._first(datetime(2000, 1, 1), 0.0)
        endless = ";".join(f"{key}={value}" for key, value in parts.items() if key != "UNTIL")
        # Tried on the calendar's last cycle, so that seeking a day that never comes is brief.
        late = first.replace(year=_LATE_YEAR - (_LATE_YEAR - first.year) % _CALENDAR_CYCLE)
        try:
            occurs = list(
                islice(self.model_copy(update={"repeat": endless})._local_times(late, late), 1)
            )
            if occurs:
                next(self._local_times(first, first), None)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise ValueError(f"repeat is not a valid RRULE: {error}") from None
        if not occurs:
            raise ValueError(f"no day ever matches {quote(self.repeat)}")
        return self
