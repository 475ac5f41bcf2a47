"""Saying, with numbers, why a shape does not fit some rooms (rule 13)."""

from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, replace
from math import ceil

from tidecell.engine.placement.search import Offer, Search, demands_on, holds_together
from tidecell.engine.state.capacity import CLOSED, Room
from tidecell.engine.state.requests import WHOLE, Request, Role, Shape
from tidecell.messages.reasons import Facts, Reason
from tidecell.specs.quantities import format_resource, plural

_WORDS = {"gpu": "GPUs", "cpu": "CPUs", "gpu_memory": "GPU memory"}
_MOST_SEARCHED_AGAIN = 64  # Replicas. For a larger gang an exact figure would hold up the server.


def misfit(shape: Shape, offers: list[Offer], where: str, noun: str, bare: bool) -> Reason:
    """Why a shape fits no offered "cell" or "node" (`noun`). `bare` ones are empty: never fits."""
    code = "never_fits" if bare else "no_room"
    offers = [offer for offer in offers if offer.room.blocked != CLOSED]
    if not offers:
        message = f"nothing in {where} suits it" if bare else f"nothing in {where} is usable"
        return Reason(code, message, {"largest": 0})
    rooms = [offer.room for offer in offers]
    for role in shape.roles:
        if role.fewest and not any(_count(room, role.request) for room in rooms):
            who = f"each {role.name} replica" if len(shape.roles) > 1 else "each replica"
            who = "it" if shape.most == 1 else who
            text, facts = _one_replica(role.request, rooms, where, noun, bare)
            return Reason(code, f"{who} needs {text}", facts)
    if shape.together:
        most = _most_together(shape, rooms)
        message = f"its {len(shape.minimum)} replicas must share one {shape.within}"
        message += f", and at most {most} {'ever do' if bare else 'do now'} in {where}"
        return Reason(code, message, {"replicas": len(shape.minimum), "largest": most})
    search = Search(shape, offers)
    search.run(shape.minimum)
    role, short = search.stuck or (shape.roles[0], 0)
    if bare and len(shape.roles) > 1 and len(shape.minimum) <= _MOST_SEARCHED_AGAIN:
        short = min(short, role.fewest - _most_beside_the_rest(shape, offers, role))
    scope = f" in one {shape.domain}" if shape.domain else ""
    scope += " on distinct nodes" if shape.strategy == "strict_spread" else ""
    message = f"it needs {_replicas(shape, role)}{scope}, and there is "
    message += f"{'only ever ' if bare else ''}room for {role.fewest - short} in {where}"
    facts = {"replicas": role.fewest, "largest": role.fewest - short}
    return Reason(code, message, facts | ({"level": shape.domain} if shape.domain else {}))


def segment_misfit(
    shape: Shape, level: str, places: Callable[[Role], list[int]], where: str, bare: bool
) -> Reason | None:
    """Why its segments do not fit, if `places` are those that each domain has for a role."""
    places_of = {role: places(role) for role in shape.roles if role.fewest and role.most > 1}
    for role, counts in places_of.items():
        size = min(shape.segment, role.fewest)
        whole, rest = divmod(role.fewest, size)
        room = sum(count // size for count in counts)
        if room > whole or (room == whole and any(count % size >= rest for count in counts)):
            continue
        noun = f"{role.name} replica" if len(shape.roles) > 1 else "replica"
        if size == role.fewest:
            needs, room = f"{plural(size, noun)} in one {level}", max(counts, default=0)
        else:
            needs = f"{whole + bool(rest)} segments of {plural(size, noun)}, each in one {level}"
            needs += f" and all in one {shape.domain}" if shape.domain else ""
        message = f"it needs {needs}, and there is {'only ever ' if bare else ''}room for {room}"
        facts: Facts = {"level": level, "segment": size, "largest": room}
        return Reason("never_fits" if bare else "no_room", f"{message} in {where}", facts)
    if len(places_of) > 1 and any(_are_crowded(shape, *each) for each in places_of.items()):
        count = sum(ceil(role.fewest / shape.segment) for role in places_of)
        message = f"in {where} there is {'only ever ' if bare else ''}room for some of its "
        message += f"{count} segments, which must be each in one {level}"
        facts = {"level": level, "segment": shape.segment}
        return Reason("never_fits" if bare else "no_room", message, facts)
    return None


def _are_crowded(shape: Shape, role: Role, counts: list[int]) -> bool:
    """Whether one role's places are surely too few for all the segments that would take some."""
    lengths = Counter[int]()
    for other in (r for r in shape.roles if r.most > 1 and _takes_a_place(r.request, role.request)):
        whole, rest = divmod(other.fewest, shape.segment)
        lengths.update({shape.segment: whole, rest: int(rest > 0)})
    return any(
        sum(n * (length // size) for length, n in lengths.items()) > sum(c // size for c in counts)
        or sum(n * length for length, n in lengths.items() if length >= size)
        > sum(count for count in counts if count >= size)
        for size in +lengths
    )


def _takes_a_place(large: Request, small: Request) -> bool:
    is_larger = large.gpu > small.gpu >= WHOLE or large.gpu == small.gpu
    return is_larger and astuple(replace(large, gpu=small.gpu)) == astuple(small)


def largest_below(bound: int, works: Callable[[int], bool]) -> int:
    """By bisection, the largest positive number under `bound` that works; else 0."""
    low, high = 0, bound
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if works(middle) else (low, middle)
    return low


def _replicas(shape: Shape, role: Role) -> str:
    noun = f"{role.name} replica" if len(shape.roles) > 1 else "replica"
    each = f" of {format_resource('gpu', role.request.gpu)}" if role.request.gpu else ""
    return plural(role.fewest, noun) + each


def _count(room: Room, request: Request) -> int:
    demand = room.kind.model.demand(request)
    return room.count(demand) if demand else 0


def _most_beside_the_rest(shape: Shape, offers: list[Offer], role: Role) -> int:
    def fit(count: int) -> bool:
        wanted = tuple((each, i) for each, i in shape.minimum if each is not role or i < count)
        return bool(Search(shape, offers).run(wanted))

    return largest_below(role.fewest, fit)


def _most_together(shape: Shape, rooms: list[Room]) -> int:
    def fit(count: int) -> bool:
        wanted = shape.minimum[:count]
        return any(holds_together(r, shape, demands_on(r.kind.model, wanted)) for r in rooms)

    return largest_below(len(shape.minimum), fit)


def _one_replica(
    request: Request, rooms: list[Room], where: str, noun: str, bare: bool
) -> tuple[str, Facts]:
    """The first need that no room meets, among those that meet the needs before it."""
    if request.models:
        known = sorted({room.kind.model.gpu_model for room in rooms} - {""})
        rooms = [room for room in rooms if room.kind.model.gpu_model in request.models]
        if not rooms:
            text = f"GPU model {'|'.join(request.models).upper()}, and in {where} "
            text += f"the GPUs are {', '.join(known).upper()}" if known else "no GPU has a model"
            return text, {"resource": "gpu_model"}
    needs = {
        "gpu": request.gpu,
        "gpu_memory": request.gpu_memory,
        "cpu": request.cpu,
        "memory": request.memory,
        **dict(request.others),
    }
    met: list[str] = []
    for name, need in needs.items():
        pairs = [_need_and_free(room, request, name, need) for room in rooms]
        enough = [room for room, (wants, has) in zip(rooms, pairs, strict=True) if wants <= has]
        if not enough:
            wants, has = max(pairs, key=lambda pair: pair[1])
            return _lack(name, wants, has, met, where, noun, bare)
        if len(enough) < len(rooms):
            met.append(name)
        rooms = enough
    text = f"{format_resource('gpu', request.gpu)}, and every GPU with that much free in {where} "
    return text + "is shared by work of another priority", {"resource": "gpu"}


def _need_and_free(room: Room, request: Request, name: str, need: int | None) -> tuple[int, int]:
    model = room.kind.model
    usable = [use for card, use in enumerate(room.cards) if not room.blocked >> card & 1]
    if name == "gpu":
        largest_share = max((WHOLE - use.share for use in usable), default=0)
        return request.gpu, room.idle.bit_count() * WHOLE if request.gpu >= WHOLE else largest_share
    if name == "gpu_memory":
        fitting = (use for use in usable if WHOLE - use.share >= min(request.gpu, WHOLE))
        return need or 0, max((model.card_memory - use.memory for use in fitting), default=0)
    if name not in model.capacity:
        return need or 0, 0
    position = list(model.capacity).index(name)
    demand = model.demand(request)
    return demand.amounts[position] if demand else need or 0, room.free[position]


def _lack(
    name: str, wants: int, has: int, met: list[str], where: str, noun: str, bare: bool
) -> tuple[str, Facts]:
    scale = WHOLE if name in ("gpu", "cpu") else 1
    facts: Facts = {"resource": name, "needs": wants / scale, "largest": has / scale}
    text = format_resource(name, wants)
    if name == "gpu" and wants < WHOLE and not bare:
        return f"{text}, and in {where} the largest free share is {has / WHOLE:g}", facts
    space = "GPU" if name == "gpu_memory" else noun
    if met:
        space += " with enough " + " and ".join(_WORDS.get(each, each) for each in met)
    most = f"the most that one {space} {'has' if bare else 'has free'}"
    return f"{text}, and in {where} {most} is {format_resource(name, has)}", facts
