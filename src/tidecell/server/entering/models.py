"""The text messages that a client sends through a tunnel."""

import json
import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, ValidationError

from tidecell.messages.tunnels import Exec
from tidecell.specs.base import Command, Spec, Text, argv_of
from tidecell.specs.errors import InputError, quote
from tidecell.specs.reading.faults import first_fault

T = TypeVar("T", bound=Spec)

_LONGEST_WORD = 130_000  # With a longer one, Linux starts no program.
_LAST_SIGNAL = 64


def _variable_name(name: str) -> str:
    if not re.fullmatch("[^=]+", name):
        raise ValueError(f"{quote(name)} cannot name an environment variable")
    return name


_Side = Annotated[int, Field(ge=0, lt=2**16)]


class ExecRequest(Spec):
    """The first message of `exec`."""

    command: Command
    env: dict[Annotated[Text, AfterValidator(_variable_name)], Text] = Field(default_factory=dict)
    workdir: Text | None = None
    stdin: bool = False
    terminal: tuple[_Side, _Side] | None = None

    def as_exec(self) -> Exec:
        argv = tuple(argv_of(self.command))
        for name, text in (*(("a word of the command", w) for w in argv), *self.env.items()):
            if len(text.encode()) > _LONGEST_WORD:
                raise InputError(f"{name} has over {_LONGEST_WORD:,} bytes, too many for Linux")
        return Exec(argv, self.env, self.workdir or "", self.stdin, self.terminal)


class Control(Spec):
    """Any later one."""

    signal: Annotated[int, Field(ge=1, le=_LAST_SIGNAL)] | None = None
    terminal: tuple[_Side, _Side] | None = None


def parsed(kind: type[T], text: str | None) -> T:
    try:
        data: Any = json.loads(text or "")
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise InputError("expected a text message with a JSON object")
    try:
        json.dumps(data, ensure_ascii=False).encode()
        return kind.model_validate(data)
    except UnicodeEncodeError:
        raise InputError("the request has text that is not valid UTF-8") from None
    except ValidationError as error:
        raise InputError(first_fault(error, data)[1]) from None
