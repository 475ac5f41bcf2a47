"""Numbers as spreadsheets write them: 1,234.5 in some countries and 1.234,5 in others."""

import re

from tidecell.specs.errors import quote

_WITH_MARKS = re.compile(r"([0-9]+(?:[.,'\u2019 \xa0\u202f][0-9]+)+)( ?[A-Za-z]*|[eE][+-]?[0-9]+)")
_GAPS = "'\u2019 \xa0\u202f"
_WRITTEN_WITH = {  # By decimal mark.
    mark: re.compile(
        rf"([0-9]+|[1-9][0-9]{{0,2}}([{other}{_GAPS}])[0-9]{{3}}(?:\2[0-9]{{3}})*)"
        rf"(?:[{mark}]([0-9]+))?"
    )
    for mark, other in (".,", ",.")
}


def shown_mark(text: str) -> str | None:
    """The decimal mark of whoever wrote this, if it is a bare number that shows it."""
    readings = _readings(text)
    return next(iter(readings)) if len(readings) == 1 else None


def plain_number(text: str, mark: str | None = None) -> str:
    """With a point for decimals, no groups, and any unit kept. Other text is left as it is.

    Raises ValueError if, like 1.234, it needs a decimal `mark` and there is none.
    """
    match = _WITH_MARKS.fullmatch(text)
    if not match or not (readings := _readings(match[1])):
        return text
    plain = {each: number + match[2] for each, number in readings.items()}
    if len(set(plain.values())) == 1:
        return plain.popitem()[1]
    if mark:
        return plain[mark]
    whole, fraction = sorted(readings.values(), key=len)
    raise ValueError(
        f"{quote(text)} may be {whole} or a little over {fraction.partition('.')[0]}; "
        f"write {whole}{match[2]} or {fraction}0{match[2]}"
    )


def _readings(number: str) -> dict[str, str]:
    found = {mark: form.fullmatch(number) for mark, form in _WRITTEN_WITH.items()}
    return {
        mark: re.sub("[^0-9]", "", match[1]) + (f".{match[3]}" if match[3] else "")
        for mark, match in found.items()
        if match
    }
