"""The victim selector: remove until the claimant fits, then put back who can stay (rule 5).

Candidates come mildest first, and are removed until the claimant's shortfall is met. That may take
too many, since a large victim that comes late can make a small early one needless. So each is then
put back, the most harmful first, and stays if the claimant still fits. The result is minimal: the
claimant would not fit beside any one of its victims. It need not be the cheapest such set, as
finding that is a knapsack problem.

The selector knows neither who may be stopped, which is a `Policy`, nor what is lacking, which is a
`Shortfall`. So it serves for one cell, for a gang's places across a pool, and for a limit.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tidecell.engine.placement.shortfall import LEAVE, RETURN, Shortfall
from tidecell.engine.state.eviction_cost import Victim, harm_of

_Order = Callable[[list[Victim]], Iterable[Victim]]


def most_harmful_first(victims: list[Victim]) -> list[Victim]:
    return sorted(victims, key=lambda victim: victim.harm, reverse=True)


def select_victims(
    shortfall: Shortfall, batches: Iterable[Sequence[Victim]], order: _Order = most_harmful_first
) -> list[Victim] | None:
    """A minimal set of victims that meets the shortfall, or None if all of them would not.

    The victims of a batch are removed together. The next is drawn only while something is still
    lacking, so it can be chosen in the light of those before it.
    """
    removed: list[Victim] = []
    batches = iter(batches)
    while not shortfall.is_met():
        if not (batch := next(batches, None)):
            return None
        for victim in batch:
            shortfall.move(victim.replicas, LEAVE)
        removed += batch
    return put_back(removed, partial(_spare, shortfall), order) if len(removed) > 1 else removed


def put_back(
    victims: list[Victim], spare: Callable[[Victim], bool], order: _Order = most_harmful_first
) -> list[Victim]:
    """Offer each victim its place again, by `spare`. Returns those that must still go."""
    spared = set(filter(spare, order(victims)))
    return [victim for victim in victims if victim not in spared]


def fewest_of(shortfall: Shortfall, options: Sequence[Victim]) -> list[Victim] | None:
    """Select one by one from options that are sorted mildest first."""
    # The last one taken cannot stay, since the claimant did not fit without it.
    return select_victims(shortfall, zip(options), order=lambda taken: taken[-2::-1])


def cheapest_of(shortfall: Shortfall, options: Sequence[Victim]) -> list[Victim] | None:
    """As `fewest_of`, but one larger victim is taken if it does less harm than several."""
    victims = fewest_of(shortfall, options)
    if victims and len(victims) > 1:
        harm = harm_of(victims)
        if singles := [each for each in options if each.harm < harm and each not in victims]:
            _move(shortfall, victims, RETURN)
            for single in singles:
                shortfall.move(single.replicas, LEAVE)
                if shortfall.is_met():
                    return [single]
                shortfall.move(single.replicas, RETURN)
            _move(shortfall, victims, LEAVE)
    return victims


def _spare(shortfall: Shortfall, victim: Victim) -> bool:
    shortfall.move(victim.replicas, RETURN)
    if not (stays := shortfall.is_met()):
        shortfall.move(victim.replicas, LEAVE)
    return stays


def _move(shortfall: Shortfall, victims: Iterable[Victim], step: int) -> None:
    for victim in victims:
        shortfall.move(victim.replicas, step)
