"""Finding the names in reasons that version 0.1.0 stored, which have no mentions.

Each code had one fixed sentence, so its names are found by their places in it. Where the sentence
does not say whose a name is, it is only for those who see the whole cluster.
"""

import re
from collections.abc import Callable

from tidecell.messages.mentions import OTHERS_WORK, mention

_Marker = Callable[[str], str]


def _marker(pattern: str, mark: Callable[[re.Match[str]], str]) -> _Marker:
    compiled = re.compile(pattern)
    return lambda message: compiled.sub(mark, message)


def _unowned(pattern: str, otherwise: str) -> _Marker:
    return _marker(pattern, lambda found: mention(found[0], "", otherwise))


_WORKLOAD = _marker(
    r"\S+ \((\S+), (P\d)\)",
    lambda found: mention(found[0], found[1], f"{OTHERS_WORK} ({found[2]})"),
)
_SERVICE = _marker(
    r"(\S+)/[^\s/]+'s(?= )", lambda found: mention(found[0], found[1], "another tenant's")
)
_BUDGET = _unowned(r"(?<=the disruption budget )(of )?\S+", "of that work")
_EVENT = _unowned(r"(?<=for )event \S+$", "an event")

_MARKERS: dict[str, tuple[_Marker, ...]] = {
    **dict.fromkeys(
        ("call_back", "priority", "elastic", "fair_share", "limit", "defragment", "place_taken"),
        (_WORKLOAD,),
    ),
    **dict.fromkeys(("budget", "held_by_budget"), (_WORKLOAD, _BUDGET)),
    **dict.fromkeys(("interference", "would_throttle", "would_move"), (_SERVICE,)),
    **dict.fromkeys(("event", "began", "abandoned"), (_EVENT,)),
    "would_defragment": (_unowned(r"(?<=: ).+", "work that is in its way"),),
    "dependency_failed": (_unowned(r"(?<=^it runs after )[^\s,]+", "a job"),),
    "grant_stuck": (_unowned(r"(?<= yet: ).+", "it does not fit"),),
}


def marked(code: str, message: str) -> str:
    for marker in _MARKERS.get(code, ()):
        message = marker(message)
    return message
