"""Command lines, read as GNU's `getopt_long` reads them, which Python's cannot quite do."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from tidecell.slurm import VERSION
from tidecell.slurm.program import HelpAskedError
from tidecell.specs.errors import InputError, quote

T = TypeVar("T")

_NEEDS, _MAY_HAVE, _GATHERS = "=", "?", "+"


class Options(dict[str, str]):
    """By long name. An option without a value has the empty one."""

    def read(self, name: str, parser: Callable[[str], T]) -> T | None:
        try:
            return parser(self[name]) if name in self else None
        except ValueError as error:
            raise InputError(f"Invalid --{name} specification: {error}") from None

    def listed(self, name: str) -> list[str]:
        return [item.strip() for item in self.get(name, "").split(",") if item.strip()]

    def fill_from_variables(self, prefix: str, entries: str) -> None:
        """An entry is an option's name, or `NAME:ENDING` if its variable is named otherwise."""
        for entry in entries.split():
            name, _, ending = entry.partition(":")
            value = os.environ.get(prefix + (ending or name.upper()), "")
            if value.lower() not in ("", "0", "no", "false", "f"):
                self.setdefault(name, value)


class Grammar:
    """One command's options, each written as `LETTER/NAME|ALIAS` and then a mark.

    `=` needs a value, `?` may have one joined to it, and `+` gathers the values of its repeats.
    """

    def __init__(self, usage: str, supported: str, others: str = "") -> None:
        self._usage = usage
        self._marks: dict[str, str] = {}
        self._long: dict[str, str] = {}
        self._short: dict[str, str] = {}
        self._supported = [self._add(entry) for entry in supported.split()]
        for entry in f"{others} help usage V/version".split():
            self._add(entry)

    def parse(self, words: Sequence[str], mixed: bool = False) -> tuple[Options, list[str]]:
        """The options, and the other words. Unless `mixed`, the first of those ends the options."""
        options, left, others = Options(), list(reversed(words)), []
        while left:
            if (word := left.pop()) == "--":
                break
            if word.startswith("--"):
                self._take_long(word, left, options)
            elif word.startswith("-") and word != "-":
                self._take_short(word, left, options)
            else:
                others.append(word)
                if not mixed:
                    break
        if "version" in options:
            raise HelpAskedError(f"slurm {VERSION}")
        if options.keys() & {"help", "usage"}:
            raise HelpAskedError(self._help())
        return options, others + left[::-1]

    def parse_alone(self, words: Sequence[str]) -> Options:
        """For a command that takes only options, and refuses those that it does not support."""
        options, others = self.parse(words, mixed=True)
        if others:
            raise InputError(f"Unrecognized option: {others[0]}")
        self.check_supported(options)
        return options

    def check_supported(self, options: Options) -> None:
        for name in (each for each in options if each not in self._supported):
            raise InputError(f"--{name} is not supported by Tidecell")

    def _add(self, entry: str) -> str:
        mark = entry[-1] if entry[-1] in (_NEEDS, _MAY_HAVE, _GATHERS) else ""
        letter, _, spellings = entry.removesuffix(mark).rpartition("/")
        name, *aliases = spellings.split("|")
        self._marks[name] = mark
        self._long |= dict.fromkeys([name, *aliases], name)
        self._short |= dict.fromkeys(letter, name)
        return name

    def _take_long(self, word: str, left: list[str], options: Options) -> None:
        typed, equals, value = word[2:].partition("=")
        names = {name for spelling, name in self._long.items() if spelling.startswith(typed)}
        if typed in self._long:
            names = {self._long[typed]}
        if not (names and typed):
            raise InputError(f"unrecognized option {quote(word)}")
        if len(names) > 1:
            choices = " ".join(f"'--{name}'" for name in sorted(names))
            raise InputError(f"option {quote(word)} is ambiguous; possibilities: {choices}")
        name = names.pop()
        if equals and not self._marks[name]:
            raise InputError(f"option '--{name}' doesn't allow an argument")
        self._set(name, value if equals else None, left, options)

    def _take_short(self, word: str, left: list[str], options: Options) -> None:
        for position, letter in enumerate(word[1:], 2):
            if letter not in self._short:
                raise InputError(f"invalid option -- {letter!r}")
            name = self._short[letter]
            if self._marks[name]:
                self._set(name, word[position:] or None, left, options)
                return
            self._set(name, None, left, options)

    def _set(self, name: str, value: str | None, left: list[str], options: Options) -> None:
        mark = self._marks[name]
        if value is None and mark in (_NEEDS, _GATHERS):
            if not left:
                raise InputError(f"option '--{name}' requires an argument")
            value = left.pop()
        # It moves to the end, since the later of two opposite options holds.
        earlier = options.pop(name, None)
        options[name] = f"{earlier},{value}" if mark == _GATHERS and earlier else value or ""

    def _help(self) -> str:
        letters = {name: f"-{letter}," for letter, name in self._short.items()}
        values = {_NEEDS: "=VALUE", _GATHERS: "=LIST", _MAY_HAVE: "[=VALUE]", "": ""}
        lines = (
            f"  {letters.get(name, ''):3} --{name}{values[self._marks[name]]}"
            for name in sorted(self._supported)
        )
        about = "This is Tidecell's. These options mean what they do in Slurm:"
        return "\n".join([f"Usage: {self._usage}", "", about, *lines])
