"""`--export`: which of the caller's variables a job or a step gets."""

import re
from collections.abc import Mapping

# In place of the login that Slurm would play through to give a job these.
_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "LANG", "PATH")
_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")


def exported(wish: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Slurm's own variables always go."""
    items = _ITEM.findall(wish) or ["ALL"]
    words = {item.upper() for item in items}
    basics = () if "NIL" in words else _OF_A_LOGIN
    found = {
        name: value
        for name, value in environment.items()
        if "ALL" in words or name in basics or name.startswith(("SLURM_", "SLURMD_"))
    }
    for item in items:
        name, equals, value = _unquoted(item).partition("=")
        if equals and name:
            found[name] = _unquoted(value)
        elif name in environment:
            found[name] = environment[name]
    return found


def passes_all(wish: str) -> bool:
    return "ALL" in map(str.upper, _ITEM.findall(wish) or ["ALL"])


def _unquoted(text: str) -> str:
    return text[1:-1] if text[1:] and text[0] == text[-1] and text[0] in "'\"" else text
