"""What every kind of document shares: strict keys, names and priorities."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from tidecell.specs.errors import quote, suggest
from tidecell.specs.hostlists import NOT_NODES, ONLY_NODES, count_hosts

DEFAULT_POOL = "default"
DEFAULT_TENANT = "default"
MAX_TENANT_DEPTH = 8

_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_NAME = re.compile(_WORD)
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


class Spec(BaseModel):
    """An immutable document, or part of one, that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        # Done here, since pydantic's own error cannot name the nearest valid key.
        if isinstance(data, dict):
            fields = cls.model_fields
            for key in data:
                if key not in fields:
                    context = {"key": key, "shown": quote(key), "hint": cls._hint_for(str(key))}
                    raise PydanticCustomError("unknown_key", "unknown key {shown}{hint}", context)
        return data

    @classmethod
    def _hint_for(cls, key: str) -> str:
        if key == "priority" and "tier" in cls.model_fields:
            return "; a service has a tier: gold, silver or bronze"
        if key in ("on_failure", "leader") and "roles" in cls.model_fields:
            retries = "; 'retries' has a whole job that fails run again" * (key == "on_failure")
            return f"; only a role has that, under roles{retries}"
        inner = cls.model_fields.get("resources")
        nested = getattr(inner and inner.annotation, "model_fields", {})
        nearest = get_close_matches(key[:100].lower(), [*cls.model_fields, *nested], n=1)
        if nearest and nearest[0] in nested:
            return f"; did you mean {nearest[0]!r}, under resources?"
        return suggest(key, cls.model_fields)


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    compiled = re.compile(pattern)

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError(f"{quote(text)} is not {expected}")
        return text

    return check


def _as_priority(value: object) -> object:
    return value.strip().upper() if isinstance(value, str) else value


def joined_by(separator: str) -> Callable[[object], object]:
    """Let users write a list where text with separators is expected."""

    def join(value: object) -> object:
        if not isinstance(value, list | tuple):
            return value
        if None in value:
            raise ValueError("an item is null; give it a value, or remove it")
        return separator.join(map(str, value))

    return join


def _checked_hosts(text: str) -> str:
    count_hosts(text)
    return text


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character, which no process can be given")
    return text


def _not_blank(command: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if not "".join(command).strip():
        raise ValueError("the command is empty")
    return command


def _as_label(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def _with_host_lists(selector: dict[str, str]) -> dict[str, str]:
    for key in selector.keys() & {ONLY_NODES, NOT_NODES}:
        count_hosts(selector[key])
    return selector


def argv_of(command: str | tuple[str, ...]) -> tuple[str, ...]:
    """A string runs in a shell."""
    return ("/bin/sh", "-c", command) if isinstance(command, str) else command


def as_word(value: object) -> object:
    """A keyword, in any case and with - for _."""
    return value.lower().replace("-", "_") if isinstance(value, str) else value


def as_list(value: object) -> object:
    """Let users write one item, or several with commas, where a list is expected."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, dict | int) else value


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


check_name = matching(_WORD, "a name: use up to 128 letters, digits, . _ and -")

Name = Annotated[str, AfterValidator(check_name)]
TenantName = Annotated[
    str,
    AfterValidator(
        matching(
            rf"{_WORD}(/{_WORD}){{0,{MAX_TENANT_DEPTH - 1}}}",
            f"a tenant such as studio/moba: up to {MAX_TENANT_DEPTH} names, joined by /",
        )
    ),
]
Namespace = Annotated[
    str,
    AfterValidator(matching(_DNS_LABEL, "a namespace: use up to 63 small letters, digits and -")),
]
Priority = Annotated[Literal["P0", "P1", "P2", "P3"], BeforeValidator(_as_priority)]
HostList = Annotated[str, BeforeValidator(joined_by(",")), AfterValidator(_checked_hosts)]
Text = Annotated[str, AfterValidator(_without_nul)]
Command = Annotated[Text | tuple[Text, ...], AfterValidator(_not_blank)]
Labels = dict[str, Annotated[str, BeforeValidator(_as_label)]]
Selector = Annotated[Labels, AfterValidator(_with_host_lists)]
