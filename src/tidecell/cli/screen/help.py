"""`--help`, in the form of a manual page. Typer's own shows each value's Python type."""

import inspect
import re
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer import BadParameter
from typer.core import TyperCommand, TyperGroup

_WIDEST_TERM = 28


class _PlainHelp:
    def collect_usage_pieces(self: Any, ctx: Any) -> list[str]:
        if isinstance(self, TyperGroup):
            return ["COMMAND", "[OPTIONS]", "..."]
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        names = ((_term_of(self, each), each.required) for each in arguments)
        return ["[OPTIONS]", *(name if required else f"[{name}]" for name, required in names)]

    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        formatter.write_paragraph()
        formatter.write_text(inspect.cleandoc(self.help or ""))
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in getattr(self, "commands", {}).items():
            summary = " ".join((command.help or "").partition("\n\n")[0].split())
            if not command.hidden:
                sections.setdefault(_panel_of(command, "Commands"), []).append((name, summary))
        for each in sorted(self.get_params(ctx), key=lambda p: p.param_type_name != "argument"):
            panel = _panel_of(each, f"{each.param_type_name.capitalize()}s")
            if not each.hidden:
                sections.setdefault(panel, []).append((_term_of(self, each), _text_of(each)))
        for panel, rows in sections.items():
            with formatter.section(panel):
                formatter.write_dl(rows, col_max=_WIDEST_TERM)


class Command(_PlainHelp, TyperCommand):
    """A command with plain help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")
            raise


class Group(_PlainHelp, TyperGroup):
    """A group of commands with plain help."""


def _panel_of(item: Any, otherwise: str) -> str:
    return item.rich_help_panel if isinstance(item.rich_help_panel, str) else otherwise


def _term_of(command: Any, parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = _value_of(command, parameter)
        return f"{name}..." if parameter.nargs != 1 and not name.endswith("...") else name
    names = ", ".join((*sorted(parameter.opts, key=len), *parameter.secondary_opts))
    return names if parameter.is_flag else f"{names} {_value_of(command, parameter)}"


def _value_of(command: Any, parameter: Any) -> str:
    if parameter.metavar:
        return str(parameter.metavar)
    kinds = _types_in(get_type_hints(inspect.unwrap(command.callback))[parameter.name])
    for choices in (each for each in kinds if issubclass(each, Enum)):
        return "|".join(each.value for each in choices)
    if parameter.param_type_name == "argument":
        name = str(parameter.name).strip("_").upper()
        return name if parameter.nargs == 1 else name.removesuffix("S")
    if Path in kinds or kinds & {int, float}:
        return "PATH" if Path in kinds else "N"
    return re.split("[-_]", max(parameter.opts, key=len))[-1].upper()


def _types_in(annotation: Any) -> set[type]:
    parts = get_args(annotation)
    return {kind for part in parts for kind in _types_in(part)} if parts else {annotation}


def _text_of(parameter: Any) -> str:
    text, default = parameter.help or "", parameter.default
    if isinstance(default, str | int | float | Path) and default and default is not True:
        text += f" By default, {default}." if "default" not in text.lower() else ""
    if parameter.envvar:
        text += f" Also read from {parameter.envvar}."
    if parameter.required and parameter.param_type_name == "option":
        text += " Required."
    return text.strip()
