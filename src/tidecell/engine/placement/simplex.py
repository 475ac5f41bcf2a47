"""The simplex method, for the small linear programs of `packing`."""

from collections.abc import Callable, Sequence

_ZERO = 1e-9


def maximize(
    gains: list[float],
    rows: list[list[float]],
    bounds: Sequence[int],
    spend: Callable[[int], object],
) -> list[float]:
    """The x >= 0 with the greatest `gains` · x, such that each row · x is at most its bound.

    No bound may be negative, and the gain must have a greatest value. `spend` is told how many
    sums each pivot takes, and may raise to end the search.
    """
    height, width = len(rows), len(gains)
    table = [
        [*row, *(float(i == j) for j in range(height)), float(bounds[i])]
        for i, row in enumerate(rows)
    ]
    table.append([*(-gain for gain in gains), *[0.0] * (height + 1)])
    basis = list(range(width, width + height))
    while (steepest := min(table[-1][:-1])) < -_ZERO:
        column = table[-1].index(steepest)
        limits = ((row[-1] / row[column], i) for i, row in enumerate(table) if row[column] > _ZERO)
        if not (tightest := min(limits, default=None)):
            break
        _, leaving = tightest
        scale = table[leaving][column]
        pivot = table[leaving] = [value / scale for value in table[leaving]]
        basis[leaving] = column
        for i, row in enumerate(table):
            if i != leaving and (factor := row[column]):
                spend(len(row))
                table[i] = [value - factor * step for value, step in zip(row, pivot, strict=True)]
    values = {column: row[-1] for column, row in zip(basis, table, strict=False)}
    return [values.get(column, 0.0) for column in range(width)]
