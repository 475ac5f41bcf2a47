"""The stretches of time that bills and reports cover: whole days, in UTC."""

import re
from datetime import UTC, date, datetime, timedelta

from tidecell.specs import InputError
from tidecell.specs.errors import quote
from tidecell.specs.times.dates import parse_date

DAY, WEEK = 86400, 7 * 86400


def month_of(time: float) -> tuple[float, float]:
    first = datetime.fromtimestamp(time, UTC).date().replace(day=1)
    return _midnight(first), _midnight((first + timedelta(32)).replace(day=1))


def parse_period(text: str | None, now: float) -> tuple[float, float]:
    """A month, a day, or FIRST..LAST of either. By default, this month."""
    if not text:
        return month_of(now)
    first, _, last = text.partition("..")
    start, end = _span(first)[0], _span(last or first)[1]
    if end <= start:
        raise InputError(f"the period {quote(text)} runs backwards")
    return start, end


def day_of(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d")


def _span(text: str) -> tuple[float, float]:
    is_month = re.fullmatch(r"\d{4}[-/]\d{1,2}", text := text.strip())
    try:
        found = parse_date(f"{text}-01" if is_month else text)
    except ValueError:
        found = None
    if not found or len(text) > 10:
        raise InputError(
            f"{quote(text)} is not a month such as 2027-01, or a day such as 2027-01-08"
        )
    start = _midnight(found.date())
    return month_of(start) if is_month else (start, start + DAY)


def _midnight(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()
