"""`tidecell get --watch` in a pipe: a line for each item, and another whenever it changes."""

import json
import time
from collections.abc import Callable
from contextlib import suppress

from tidecell.cli.columns import Column, row_of
from tidecell.cli.screen.fitting import GAP
from tidecell.cli.screen.watching import EVERY
from tidecell.cli.terminal import Data, cells_of

Seen = dict[object, Data]

_TICKING = ("run_time", "usage", "load", "forecast", "p99")  # These change by themselves.


def print_changes(
    items: list[Data], again: Callable[[Seen], list[Data]], columns: dict[str, Column] | None
) -> None:
    """Until Ctrl-C. With no columns, each line is a JSON object."""
    from tidecell.client.connection import patiently

    seen: Seen = {}
    widths = [0] * len(columns or ())
    rows = [list(columns or ())]
    with suppress(KeyboardInterrupt):
        while True:
            changed = [each for each in items if _steady(seen.get(_key(each), {})) != _steady(each)]
            seen.update((_key(each), each) for each in items)
            if columns:
                rows = cells_of([*rows, *(row_of(each, columns) for each in changed)])
                widths = [max([w, *(len(row[n]) for row in rows)]) for n, w in enumerate(widths)]
                lines = [GAP.join(map(str.ljust, row, widths)).rstrip() for row in rows]
            else:
                lines = list(map(json.dumps, changed))
            print("".join(f"{line}\n" for line in lines), end="", flush=True)
            time.sleep(EVERY)
            items, rows = patiently(lambda: again(seen)), []


def _key(item: Data) -> object:
    return tuple(item.get(key) for key in ("id", "name", "tenant", "node", "replica", "time"))


def _steady(item: Data) -> Data:
    return {key: value for key, value in item.items() if key not in _TICKING}
