"""Dates and time zones, as people and spreadsheets write them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BeforeValidator

from tidecell.specs.errors import quote, suggest

EXPECTED_DATE = "a date such as 2027-01-08 or 2027-01-08 20:00"

_YEARS = range(1970, 9001)
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NAMED = {
    name[:length]: number for number, name in enumerate(_MONTHS, 1) for length in (3, 4, 9)
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_TIME = (
    r"(?:(?:t|,? )(?P<hour>\d\d|\d(?!\d))(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)"
    r"(?:[.,](?P<fraction>\d{1,9}))?)?)?(?: ?(?P<half>[ap])m)?"
    r" ?(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<hours>\d\d)(?::?(?P<minutes>[0-5]\d))?)?)?"
)
_FORMS = [
    re.compile(_WEEKDAY + day + _TIME, re.ASCII)
    for day in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<one>\d\d?)[-/.](?P<other>\d\d?)[-/.](?P<year>\d{4})",
        r"(?P<day>\d\d?)\.?[- ](?P<month>[a-z]{3,9})[.,]?[- ](?P<year>\d{4})",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    )
]
_YEAR_LAST = _FORMS[1]
_SHORT_YEAR = re.compile(r"\d\d?[-/.](\d\d?|[a-z]{3})[-/.]\d\d( |$)")


class AmbiguousDateError(ValueError):
    """It is a date, but more than one."""


def parse_date(text: str, day_first: bool | None = None) -> datetime:
    """Raises ValueError. `day_first` settles 01/02/2027, which is otherwise refused."""
    plain = _plain(text)
    if match := next(filter(None, (form.fullmatch(plain) for form in _FORMS)), None):
        parts = match.groupdict()
        if match.re is _YEAR_LAST:
            parts["day"], parts["month"] = _day_and_month(text, parts, day_first)
        try:
            return _date(parts)
        except (KeyError, ValueError):
            pass
    elif _SHORT_YEAR.match(plain):
        raise AmbiguousDateError(
            f"{quote(text)} does not show which number is the year; write it as 2027-01-08"
        )
    raise ValueError(f"{quote(text)} is not {EXPECTED_DATE}")


def shows_day_first(texts: Iterable[str]) -> bool | None:
    """True if some are like 31/01/2027, False if like 01/31/2027, and None for neither or both."""
    matches = filter(None, (_YEAR_LAST.fullmatch(_plain(text)) for text in texts))
    shown = {(int(match["one"]) > 12, int(match["other"]) > 12) for match in matches}
    orders = {one for one, other in shown if one != other}
    return orders.pop() if len(orders) == 1 else None


def parse_moment(value: object) -> datetime:
    """In UTC, unless it has an offset."""
    moment = parse_date(value.isoformat() if isinstance(value, datetime) else str(value))
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def zone_named(name: str) -> ZoneInfo:
    """Raises ValueError, with the nearest name, if there is no such zone."""
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
        if name.lower() in zones:
            return ZoneInfo(zones[name.lower()])
        cities = [zone for zone in zones if zone.endswith(f"/{name.lower().replace(' ', '_')}")]
        hint = f"; did you mean {zones[cities[0]]!r}?" if cities else suggest(name, zones.values())
        hint = hint if "did you mean" in hint else ", such as Asia/Shanghai"
        raise ValueError(f"{quote(name)} is not a time zone{hint}") from None


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _day_and_month(text: str, parts: dict[str, str], day_first: bool | None) -> tuple[str, str]:
    one, other, year = int(parts["one"]), int(parts["other"]), parts["year"]
    if max(one, other) > 12 or one == other or not one * other:
        day_first = one > other
    elif day_first is None:
        raise AmbiguousDateError(
            f"{quote(text)} may be {year}-{other:02}-{one:02} or {year}-{one:02}-{other:02}; "
            "write the year first"
        )
    return (str(one), str(other)) if day_first else (str(other), str(one))


def _date(parts: dict[str, str]) -> datetime:
    def number(name: str) -> int:
        return int(parts[name] or 0)

    month = number("month") if parts["month"].isdigit() else _MONTH_NAMED[parts["month"]]
    hour = number("hour")
    if number("year") not in _YEARS or (parts["half"] and not 1 <= hour <= 12):
        raise ValueError
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"] == "p")
    offset = timedelta(hours=number("hours"), minutes=number("minutes"))
    zone = timezone(-offset if parts["sign"] == "-" else offset) if parts["zone"] else None
    micro = int((parts["fraction"] or "").ljust(6, "0")[:6])
    return datetime(
        number("year"), month, number("day"), hour, number("minute"), number("second"), micro, zone
    )


Moment = Annotated[datetime, BeforeValidator(parse_moment)]
