"""GPUs in use over time, as means over equal periods."""

from dataclasses import dataclass

from tidecell.ledger.books import Ledger, Span


@dataclass(slots=True)
class Usage:
    """The GPUs in seats and on loan in each period."""

    times: list[float]  # The start of each period.
    seats: dict[str, list[float]]  # By tenant.
    loans: dict[str, list[float]]


def usage_over_time(ledger: Ledger, start: float, end: float, periods: int) -> Usage:
    import numpy as np  # It is slow to import, and a server starts without it.

    edges = np.linspace(start, max(end, start + 1), periods + 1)
    usage = Usage(edges[:-1].tolist(), {}, {})
    for (tenant, on_loan), spans in sorted(ledger.spans.items()):
        (usage.loans if on_loan else usage.seats)[tenant] = _means(spans, edges.tolist())
    return usage


def _means(spans: list[Span], edges: list[float]) -> list[float]:
    import numpy as np

    starts, ends, gpus = np.array(spans).T
    times, steps = np.concatenate([starts, ends]), np.concatenate([gpus, -gpus])
    order = np.argsort(times, kind="stable")
    times, levels = times[order], np.cumsum(steps[order])
    # GPU-seconds so far grow linearly between changes, so interpolating them is exact.
    so_far = np.concatenate([[0], np.cumsum(levels[:-1] * np.diff(times))])
    means: list[float] = (np.diff(np.interp(edges, times, so_far)) / np.diff(edges)).tolist()
    return means
