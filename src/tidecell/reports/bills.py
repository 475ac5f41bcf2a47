"""A bill as a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any


def bill_csv(bill: Mapping[str, Any], by_workload: bool = False) -> str:
    """From its JSON form. There are no subtotals, so the last column sums to the bill."""
    own = ("workload", "name", "gpu_hours") if by_workload else ("item", "unit", "quantity")
    text = io.StringIO()
    rows = (("tenant", *own, "note", "currency", "amount"), *_rows(bill, by_workload))
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _rows(bill: Mapping[str, Any], by_workload: bool) -> Iterator[Sequence[object]]:
    part, keys = ("workloads", ("id", "name")) if by_workload else ("lines", ("item", "unit"))
    for tenant in bill["tenants"]:
        for each in tenant[part]:
            words = _as_text([tenant["tenant"], *(each[key] for key in keys)])
            quantity = each["gpu_hours" if by_workload else "quantity"]
            note = "unpriced GPU" if each["unpriced"] else ""
            yield (*words, quantity, note, bill["currency"], each["amount"])


def _as_text(cells: Iterable[object]) -> list[str]:
    """A spreadsheet would run a cell that begins with one of these."""
    return [f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") else cell for cell in map(str, cells)]
