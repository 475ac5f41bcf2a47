"""What a null means in YAML: a field takes its default, and anything else is refused."""

from functools import cache
from typing import Any

from tidecell.specs.base import Spec
from tidecell.specs.reading.faults import Location
from tidecell.specs.reading.yaml_data import Written

# The mappings whose keys are the user's own, so that none has a default.
FREE_FORM = {
    *("notify", "env", "selector", "labels", "custom", "roles", "volumes", "levels", "limits"),
    "time_slices",
    *("gpu", "priority"),  # Prices.
    *("annotations", "nodeSelector", "matchLabels", "requests", "volumeAttributes"),  # A pod's.
    "env_vars",  # Ray's.
}
_FOREIGN = ("pod", "runtime_env")  # Kubernetes and Ray know their fields.


def without_blanks(written: Written) -> Any:
    """Its data less the fields that have no value. Raises InputError at any other null."""
    return _pruned(written, written.data, ())


def _pruned(written: Written, data: Any, place: Location) -> Any:
    if not isinstance(data, dict | list):
        return data
    kept = {}
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if value is not None:
            kept[key] = _pruned(written, value, (*place, key))
        elif isinstance(key, int) or _is_free_form(place):
            message = 'it has no value; remove it, or quote text such as "", "null" or "~"'
            raise written.fault((*place, key), f"{'.'.join(map(str, (*place, key)))}: {message}")
        # An event's service is named by its key alone, and an unknown key is refused later.
        elif place == ("services",) or not (key in _fields() or any(f in place for f in _FOREIGN)):
            kept[key] = None
    return kept if isinstance(data, dict) else list(kept.values())


def _is_free_form(place: Location) -> bool:
    """A role or a tenant may be named as such a mapping is, and still has fields."""
    return bool(place) and place[-1] in FREE_FORM and not _is_free_form(place[:-1])


@cache
def _fields() -> set[str]:
    models = Spec.__subclasses__()
    for model in models:
        models += model.__subclasses__()
    return {name for model in models for name in model.model_fields}
