"""Slurm's ways of writing time limits and moments, in both directions."""

import os
import re
import time
from datetime import datetime, timedelta
from math import ceil, inf

from tidecell.slurm.values import parse_duration
from tidecell.specs.errors import quote

_NO_LIMIT = ("-1", "infinite", "unlimited")
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_FROM_NOW = re.compile(r"now(?:([+-][0-9]{1,9})([a-z]*))?")
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")
_DATES_OF_THIS_YEAR = ("%m/%d", "%m.%d", "%m%d")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")


def parse_limit(text: str) -> float:
    """In seconds, where a number alone is minutes. 0 is no limit, which is infinite here."""
    text = text.strip()
    return inf if text.lower() in _NO_LIMIT else parse_duration(text) or inf


def parse_moment(text: str, is_past: bool = False, now: float | None = None) -> float:
    """A time of day alone is its latest occurrence if `is_past`, and else its next."""
    now, word = time.time() if now is None else now, text.strip().lower()
    if match := _FROM_NOW.fullmatch(word):
        units = [size for name, size in _UNITS.items() if name.startswith(match[2] or "s")]
        if units:
            return now + int(match[1] or 0) * units[0]
    today = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if word in ("today", "tomorrow"):
        return (today + timedelta(days=word == "tomorrow")).timestamp()
    clock = today.replace(hour=_HOURS[word]) if word in _HOURS else _read(word, _CLOCKS)
    if clock:
        moment = datetime.combine(today, clock.time())
        days = -(moment.timestamp() > now) if is_past else moment.timestamp() < now
        return (moment + timedelta(days=days)).timestamp()
    for prefix, dates in (("", _DATES), (f"{today.year} ", _DATES_OF_THIS_YEAR)):
        clocks = ("", *(f"{joint}{each}" for joint in "t-" for each in (*_CLOCKS, "%H")))
        forms = tuple(f"{'%Y ' * bool(prefix)}{date}{each}" for date in dates for each in clocks)
        # Four digits are a month and a day, though they would pass for a month, day and year.
        if (prefix or not re.match("[0-9]{4}(-[0-9]+:|$)", word)) and (
            found := _read(prefix + word, forms)
        ):
            return found.timestamp()
    raise ValueError(f"{quote(text)} is not a time such as 2027-01-08T20:00, 20:00 or now+1hour")


def format_duration(seconds: float, is_padded: bool = False) -> str:
    """`squeue` writes 5:07, and the other commands 00:05:07."""
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if is_padded:
        return f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def format_limit(seconds: float | None, is_padded: bool = False) -> str:
    return "UNLIMITED" if seconds is None else format_duration(ceil(seconds), is_padded)


def format_moment(moment: float | None, otherwise: str) -> str:
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    form = form if "%" in form else "%Y-%m-%dT%H:%M:%S"
    return time.strftime(form, time.localtime(moment)) if moment else otherwise


def _read(text: str, forms: tuple[str, ...]) -> datetime | None:
    for form in forms:
        try:
            return datetime.strptime(text, form)
        except ValueError:
            continue
    return None
