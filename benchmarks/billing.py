"""A month's bill, read from the database."""

import random
import tempfile
import time
from pathlib import Path

from tests.harness import at
from tidecell.ledger.bills import bill_for
from tidecell.messages.metering import Amounts, Holder, Query, Use
from tidecell.specs import Prices
from tidecell.store import Commit, Store, sqlite_at

STAYS, AT_ONCE = 1_000_000, 50_000
START, END = at("2027-03-01"), at("2027-04-01")
RATES = {"cpu": "0.04", "memory": "0.005", "priority": {"P0": "150%"}, "loan": "50%"}
PRICES = [
    Prices(gpu={"a100": 2, "h100": 4}, **RATES),
    Prices(name="later", since="2027-03-15 09:30", gpu={"a100": "1.8", "h100": "3.7"}, **RATES),
]


def uses_of(number, rng):
    """A fifth of the stays use more than they asked for, and a twentieth are evicted."""
    start = START + (END - START) * number / STAYS
    end, gpus = start + rng.expovariate(1 / 3600), rng.choice((1, 2, 4, 8))
    tenant, model = f"t{rng.randrange(10)}/app{rng.randrange(10)}", rng.choice(("a100", "h100"))
    holder = Holder(number, f"j{number}", tenant, f"P{rng.randrange(4)}", model, "some")
    amounts = Amounts(1000 * gpus, 81920 * gpus, 12000 * gpus, 131072 * gpus)
    stay = f"{number}.1", start, end, holder, rng.random() < 0.3
    yield Use("held", *stay, amounts)
    if rng.random() < 0.2:
        yield Use("over", *stay, Amounts(cpu=rng.uniform(0, 2000)))
    if rng.random() < 0.05:
        yield Use("lost", *stay, amounts, credited_at=end)


def main():
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(sqlite_at(Path(folder, "db")))
        for first in range(0, STAYS, AT_ONCE):
            uses = [use for n in range(first, first + AT_ONCE) for use in uses_of(n, rng)]
            store.commit(Commit(uses=uses))
            # As the server does every hour.
            store.commit(Commit(days=store.sum_days(uses[-1].start)))
        for what, query, target in (
            ("by tenant", Query((), START, END, END), " (under 5)"),
            (
                "by workload, for a hundredth of them",
                Query((), START, END, END, "t0/app0", True),
                "",
            ),
        ):
            began = time.perf_counter()
            bill_for(store, PRICES, query)
            took = time.perf_counter() - began
            print(f"a month's bill over {STAYS:,} stays, {what}: {took:.1f} s{target}")
        store.close()
