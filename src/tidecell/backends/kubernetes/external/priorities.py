"""A pod's priority, which comes from its class."""

from collections.abc import Iterator
from functools import lru_cache
from typing import cast, get_args

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.messages.guests import PriorityClass
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs.base import Priority
from tidecell.specs.errors import quote

_PRIORITIES = get_args(get_args(Priority)[0])
# The least value of each priority. All below these is P3.
_FLOORS: dict[Priority, int] = {"P0": 4000, "P1": 3000, "P2": 0}
# What Tidecell's own classes count as. The value of `tidecell-p3` is 1000, and cannot be changed.
_OWN = {"p0": 4000, "p1": 3000, "p2": 2000, "p3": -1}
_OWN = {words.PRIORITY_CLASS_PREFIX + name: value for name, value in _OWN.items()}


def class_of(pod: Pod) -> PriorityClass:
    spec, asked = pod.spec, labelled(pod)
    if (value := _OWN.get(spec.priority_class_name)) is not None:
        # Their policy `Never` is there for kube-scheduler.
        return _class(value, preempts=True, is_plain=True)
    preempts = spec.preemption_policy != "Never"
    if asked == "P3" and not spec.priority:
        # No value lies between 0 and -1, so this is the one move that inverts no order.
        return _class(-1, preempts, is_plain=True)
    return _class(spec.priority, preempts, is_plain=False)


def labelled(pod: Pod) -> Priority | None:
    if not pod.says(words.PRIORITY):
        return None
    return cast(Priority, _one_of(pod, words.PRIORITY, _PRIORITIES))


def remarks_on(pod: Pod, ceiling: Priority, why: str) -> Iterator[tuple[str, str]]:
    """The event, if any, that tells why it has another priority than it asks for."""
    own, label = class_of(pod).priority, labelled(pod)
    has, asks = max(own, ceiling), label or own
    if asks < has:
        why = why if asks < ceiling else f"a label cannot keep {_preemption(asks)}"
        yield "PriorityLowered", f"it asks for {asks} and has {has}, since {why}"
    elif asks > has:
        why = f"a label does not overrule its class {pod.spec.priority_class_name}"
        yield "PriorityLabelIgnored", f"it asks for {asks} and has {has}, since {why}"


def remarks_on_adopted(pod: Pod, priority: Priority) -> Iterator[tuple[str, str]]:
    if priority < min(_value_class(pod).priority, "P2"):
        message = f"its service has {priority}, but a tier cannot keep {_preemption(priority)}"
        yield "PriorityUnprotected", message


def is_true(pod: Pod, key: str) -> bool:
    return bool(pod.says(key)) and _one_of(pod, key, ("true", "false")) == "true"


def _one_of(pod: Pod, key: str, choices: tuple[str, ...]) -> str:
    said = pod.says(key)
    for choice in choices:
        if choice.lower() == said.lower():
            return choice
    raise RefusedError(Reason("bad_input", f"{key} is {quote(said)}, not {' or '.join(choices)}"))


def adopted_class_of(pod: Pod) -> PriorityClass:
    """Its service's tier ranks it, but its class may still forbid preempting."""
    return PriorityClass(preempts=_value_class(pod).preempts)


def _value_class(pod: Pod) -> PriorityClass:
    is_own = pod.spec.priority_class_name in _OWN
    return _class(pod.spec.priority, is_own or pod.spec.preemption_policy != "Never", is_own)


def _preemption(priority: Priority) -> str:
    name = words.PRIORITY_CLASS_PREFIX + priority.lower()
    return f"kube-scheduler from preempting it. Set priorityClassName: {name}"


@lru_cache(maxsize=2**10)
def _class(value: int, preempts: bool, is_plain: bool) -> PriorityClass:
    for priority, floor in _FLOORS.items():
        if value >= floor:
            return PriorityClass(priority, value - floor, preempts, is_plain)
    return PriorityClass("P3", value + 1, preempts, is_plain)
