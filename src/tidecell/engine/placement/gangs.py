"""Choosing among the places that fit a gang (rule 10): one GPU model, and room to grow.

Both are preferences, met by running the same search again with more asked of it. A gang is kept to
one model by pinning its roles to each model in turn. An elastic job is placed at the largest size
that fits, and then only its minimum's spots are kept. Neither turns a fit into a failure.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from math import inf

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.misfits import largest_below
from tidecell.engine.placement.search import Offer, Spot
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Wanted, Workload

_MAX_LOOKAHEAD = 256  # Replicas of a role. Growth beyond that hardly depends on where it began.
_DOMAINS_COMPARED = 4  # Of the tightest, and again of the roomiest.

_Pins = dict[Role, str]  # The GPU model that each role must get.


def search(node_filter: NodeFilter, wanted: Wanted) -> list[Spot] | None:
    """The node filter's own search, and then the preferences of a gang that has any."""
    spots, workload = node_filter.search(wanted), node_filter.workload
    if not (spots and _has_choices(workload)):
        return spots
    gang = _Gang(node_filter, wanted, spots)
    if workload.replicas:
        gang.keep_to_its_model()
    else:
        gang.keep_to_one_model()
        if workload.shape.elastic and wanted is workload.shape.minimum:
            gang.leave_room_to_grow()
    return gang.spots


def is_as_good(spots: list[Spot], others: list[Spot]) -> bool:
    """A gang runs at the pace of its slowest GPUs, so one model counts for more than one domain."""
    return len(_models_in(spots)) <= len(_models_in(others))


def best_first(node_filter: NodeFilter, domains: list[Domain]) -> list[Domain]:
    """First where the gang gets one model, and then where it can grow most."""
    shape = node_filter.workload.shape
    if len(domains) < 2 or not _has_choices(node_filter.workload):
        return domains

    def order(domain: Domain) -> tuple[float, int]:
        node_filter.domain = domain
        if not (spots := node_filter.search(shape.minimum)):
            return inf, 0
        gang = _Gang(node_filter, shape.minimum, spots)
        gang.keep_to_one_model()
        return len(_models_in(gang.spots)), -sum(map(gang.places, shape.roles))

    # No domain after one that is as good as can be needs a look.
    orders, best = {}, (min(1, shape.gpu), -shape.most)
    for domain in dict.fromkeys([*domains[:_DOMAINS_COMPARED], *domains[-_DOMAINS_COMPARED:]]):
        orders[domain] = order(domain)
        if orders[domain] == best:
            break
    node_filter.domain = None
    return sorted(domains, key=lambda domain: orders.get(domain) or (inf, 0))


def _has_choices(workload: Workload) -> bool:
    """Whether the first place that fits may not be the best for the gang as a whole."""
    shape = workload.shape
    if shape.elastic and not workload.replicas:
        return True
    stocks = workload.queue.pool.stocks
    if shape.most == 1 or shape.together or len(stocks) == 1:
        return False
    return len({model.gpu_model for model in stocks if model.gpus}) > 1


def _models_in(spots: Iterable[Spot]) -> Counter[str]:
    return Counter(_model_of(spot) for spot in spots if spot.cards)


def _model_of(spot: Spot) -> str:
    return spot.space.room.kind.model.gpu_model


def _models_so_far(workload: Workload) -> _Pins:
    """The model that most of each role's replicas have, or else most of the gang's."""
    counts = Counter((r.role, r.node.model.gpu_model) for r in workload.replicas if r.cards)
    ranked = sorted(counts, key=lambda pair: (counts[pair], pair[1]))
    if not ranked:
        return {}
    roles = (role for role in workload.shape.roles if role.request.gpu)
    return dict.fromkeys(roles, ranked[-1][1]) | dict(ranked)


class _Gang:
    """The best spots found so far for some replicas."""

    def __init__(self, node_filter: NodeFilter, wanted: Wanted, spots: list[Spot]) -> None:
        self.spots = spots
        self._filter, self._shape, self._wanted = node_filter, node_filter.workload.shape, wanted
        self._pins: _Pins = {}

    @cached_property
    def _tiers(self) -> int:
        """No preference is worth an ancestor's cells, if its own will do."""
        node_filter = self._filter
        if not node_filter.seats:
            return len(node_filter.indexes)
        return 1 + max(node_filter.tier_of(spot.space) or 0 for spot in self.spots)

    @cached_property
    def _offers(self) -> list[Offer]:
        return [offer for offer in self._filter.offers() if offer.tier < self._tiers]

    def keep_to_its_model(self) -> None:
        pins = _models_so_far(self._filter.workload)
        if any(pins.get(s.role) not in (None, _model_of(s)) for s in self.spots):
            self.spots = self._search(self._wanted, pins, may_unpin=True) or self.spots

    def keep_to_one_model(self) -> None:
        """One for the whole gang, or else one for each role."""
        used, shape = _models_in(self.spots), self._shape
        if shape.together or (len(used) < 2 and not shape.elastic):
            return
        models = sorted({o.room.kind.model.gpu_model for o in self._offers if o.room.gpu})
        if len(models) < 2 or not (roles := [role for role in shape.roles if role.request.gpu]):
            return

        def pin(group: list[Role]) -> bool:
            def order(model: str) -> tuple[int, int]:
                return -sum(self.places(role, model) for role in group), -used[model]

            for model in sorted(models, key=order):
                pins = self._pins | dict.fromkeys(group, model)
                if spots := self._search(self._wanted, pins):
                    self.spots, self._pins = spots, pins
                    return True
            return False

        if not pin(roles) and len(roles) > 1:
            for role in roles:
                pin([role])

    def leave_room_to_grow(self) -> None:
        shape = self._shape
        extras = {
            role: max(0, min(self.places(role) - role.fewest, _MAX_LOOKAHEAD))
            for role in shape.roles
        }
        roles, steps = sorted(extras, key=lambda role: -role.request.gpu), max(extras.values())

        def fits(step: int) -> bool:
            # Roles grow in proportion, as `growth` makes them.
            sizes = {role: role.fewest + extras[role] * step // steps for role in roles}
            grown = tuple((role, i) for role in roles for i in range(sizes[role]))
            if spots := self._search(grown, self._pins):
                self.spots = [spot for spot in spots if spot.index < spot.role.fewest]
            return bool(spots)

        if steps and not fits(steps):
            largest_below(steps, fits)

    def places(self, role: Role, model: str | None = None) -> int:
        """How many of the role's replicas would fit if it were alone, up to its maximum."""
        shape, places = self._shape, 0
        model = self._pins.get(role) if model is None else model
        for offer in self._offers:
            room, own = offer.room, offer.room.kind.model
            demand = own.demand(role.request)
            if demand and model in (None, own.gpu_model) and not offer.bars(role):
                each = room.count(demand)
                each = min(each, 1) if shape.strategy == "strict_spread" else each
                places = max(places, each) if shape.together else places + each * len(offer.members)
        return min(places, role.most)

    def _search(self, wanted: Wanted, pins: _Pins, may_unpin: bool = False) -> list[Spot] | None:
        search = self._filter.new_search(self._offers, self._tiers)
        search.pins, search.may_unpin = pins, may_unpin
        return search.run(wanted)
