"""Sizes, rates, times, counts and ranges, as users write and read them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from tidecell.specs.errors import quote

MAX_AMOUNT = 10**9
MAX_LOAD = 10**15
MAX_BYTES = 2**60
MAX_SECONDS = 100 * 365 * 86400

_NUMBER = r"(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:e[+-]?[0-9]{1,2})?"
_WITH_UNIT = re.compile(rf"({_NUMBER})\s*([a-z/%]*)", re.IGNORECASE)
_PREFIXES = "kmgtp"
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_BITS = {
    prefix + suffix: 1000**power
    for power, prefix in enumerate(("", *_PREFIXES))
    for suffix in ("bit", "bit/s", "bps")
}
_SECONDS: dict[str, int | Decimal] = {
    "w": 604800,
    "d": 86400,
    "h": 3600,
    "m": 60,
    "s": 1,
    "ms": Decimal("0.001"),
}
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,7}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{1,9})?)")
_TIME_PART = re.compile(rf"({_NUMBER})\s*(ms|[wdhms])\s*")


class Range(NamedTuple):
    """Whole numbers from `low` to `high`, both included."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}..{self.high}"


def _split(value: object, expected: str) -> tuple[Decimal, str]:
    text = str(value).strip()
    if match := _WITH_UNIT.fullmatch(text):
        return Decimal(match[1]), match[2]
    if text.startswith("-"):
        raise ValueError(f"{quote(value)} is negative; expected {expected}")
    raise ValueError(f"{quote(value)} is not {expected}")


def _at_most(number: Decimal, most: int, value: object, shown: str) -> Decimal:
    if number > most:
        raise ValueError(f"{quote(value)} is too large; the most is {shown}")
    return number


def parse_size(value: object) -> int:
    """Bytes. A small number with no unit is refused: it was surely meant as Mi or Gi."""
    expected = "a size such as 512Mi, 32Gi or 32GB"
    number, unit = _split(value, expected)
    if not unit and 0 < number < 2**20:
        raise ValueError(f"{quote(value)} has no unit; write {expected}")
    if unit and unit.lower() not in _BYTES:
        raise ValueError(f"{quote(value)} is not {expected}")
    size = _at_most(number * _BYTES.get(unit.lower(), 1), MAX_BYTES, value, "1024Pi")
    if 0 < size < 1:
        raise ValueError(f"{quote(value)} is less than one byte")
    return int(size)


def parse_rate(value: object) -> int:
    """Bits a second."""
    expected = "a rate such as 500Mbit or 25Gbit"
    number, unit = _split(value, expected)
    rate = number * _BITS.get(unit.lower(), 0)
    if number and rate < 1:
        raise ValueError(f"{quote(value)} is not {expected}")
    return int(_at_most(rate, 10**18, value, "1000Pbit"))


def parse_seconds(value: object) -> float:
    expected = "a time such as 90s, 1h30m, 2d or plain seconds"
    text = str(value).strip().lower()
    if len(text) < 10 and text.isascii() and text.isdigit():  # Most cells of a trace.
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        text = "{}d{}h{}m{}s".format(*clock.groups("0"))
    elif pair := re.fullmatch(r"([0-9]{1,7}):([0-5][0-9])", text):
        one, other = map(int, pair.groups())
        raise ValueError(
            f"{quote(value)} may be {one}h{other}m or {one}m{other}s; write one of them"
        )
    if len(text) <= 100 and text and not _TIME_PART.sub("", text):
        parts = (Decimal(number) * _SECONDS[unit] for number, unit in _TIME_PART.findall(text))
        seconds = sum(parts, Decimal())
    else:
        seconds, unit = _split(value, expected)
        if unit:
            raise ValueError(f"{quote(value)} is not {expected}")
    return float(_at_most(seconds, MAX_SECONDS, value, "100 years"))


def parse_amount(value: object) -> float:
    """CPUs or GPUs, in steps of a thousandth. `500m` is 0.5, as on Kubernetes."""
    expected = "a number such as 4 or 0.5"
    number, unit = _split(value, expected)
    if unit not in ("", "m"):
        raise ValueError(f"{quote(value)} is not {expected}")
    number = _at_most(number / 1000 if unit else number, MAX_AMOUNT, value, f"{MAX_AMOUNT:,}")
    if 0 < number < Decimal("0.001"):
        raise ValueError(f"{quote(value)} is below the smallest amount, 0.001")
    return float(round(number, 3))


def parse_count(value: object) -> int:
    number, unit = _split(value, "a whole number")
    if unit or number != number.to_integral_value():
        raise ValueError(f"{quote(value)} is not a whole number")
    return int(_at_most(number, MAX_AMOUNT, value, f"{MAX_AMOUNT:,}"))


def parse_fraction(value: object, most: int = 1) -> float:
    expected = "a share such as 80% or 0.8"
    number, unit = _split(value, expected)
    number = number / 100 if unit == "%" else number
    if unit not in ("", "%") or number > (most if unit else 1):
        raise ValueError(f"{quote(value)} is not {expected}")
    return float(number)


def parse_range(value: object) -> Range:
    low, dots, high = str(value).partition("..")
    try:
        found = Range(parse_count(low), parse_count(high if dots else low))
    except ValueError:
        raise ValueError(
            f"{quote(value)} is not a count such as 4 or a range such as 2..8"
        ) from None
    if found.low > found.high:
        raise ValueError(f"{quote(value)} runs backwards; write {found.high}..{found.low}")
    return found


def exact_size(size: int) -> str:
    """Text that `parse_size` reads back as the same number."""
    for power in range(len(_PREFIXES), 0, -1):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power}{_PREFIXES[power - 1].upper()}i"
    return f"{size}B"


def format_size(size: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if size >= 1024**power:
            return f"{round(size / 1024**power, 1):g}{_PREFIXES[power - 1].upper()}i"
    return f"{size:g}B" if size else "0"


def format_latency(seconds: float) -> str:
    """Three digits of milliseconds, or all that a longer time has."""
    return f"{seconds * 1000:.3g}ms" if 0.0001 <= seconds < 0.1 else f"{seconds * 1000:,.0f}ms"


def format_seconds(seconds: float) -> str:
    """The two largest units, such as `1h30m`."""
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def format_resource(name: str, amount: int) -> str:
    """An amount in the core's units: thousandths of a CPU or GPU, bytes, bits, or a count."""
    if name in ("cpu", "gpu"):
        return f"{amount / 1000:.10g} {name.upper()}{'' if 0 < amount <= 1000 else 's'}"
    if name in ("memory", "gpu_memory", "disk"):
        return f"{format_size(amount)} of {name.replace('gpu_', 'GPU ')}"
    if name == "bandwidth":
        return f"{amount / 1e9:g}Gbit of bandwidth"
    return f"{amount} {name}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_cells(guarantee: Mapping[str, Any]) -> str:
    """A guarantee's fields in words, such as `8 nodes in one rack`."""
    cell = {"gpu": "GPU", "numa": "NUMA node"}.get(guarantee["cell"], guarantee["cell"])
    words = {"type": " of {}", "within": " in one {}", "pool": " in pool {}"}
    rest = (text.format(guarantee[key]) for key, text in words.items() if guarantee.get(key))
    return plural(guarantee.get("count", 1), cell) + "".join(rest)


def thousandths(amount: float) -> int:
    return round(amount * 1000)
