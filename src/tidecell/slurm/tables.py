"""The tables of `squeue` and `sinfo`, with `--format` and `--Format`, and those of `sacct`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from tidecell.slurm.arguments import Options
from tidecell.specs.errors import InputError, quote

T = TypeVar("T")

_SYMBOL = re.compile(r"%([.-]?)(#|[0-9]{0,4})(.?)", re.DOTALL)
_NAMED = re.compile(r"([^:]+)(?::(\.?)([0-9]{0,4})(.*))?")


class Field(NamedTuple, Generic[T]):
    """What a column can show."""

    title: str
    value: Callable[[T], object]
    width: int = 20  # Where it is chosen by name. A negative one is for the right side, in `sacct`.


class Column(NamedTuple, Generic[T]):
    """A width of 0 is whatever each value needs, and of -1 what the longest does."""

    field: Field[T]
    width: int
    is_right: bool
    suffix: str


class Table(Generic[T]):
    """Its fields go by `LETTER NAME...`, where a letter of `-` is none."""

    def __init__(self, fields: Mapping[str, Field[T]]) -> None:
        self._by_letter = {key[0]: field for key, field in fields.items() if key[0] != "-"}
        self._by_name = {name: field for key, field in fields.items() for name in key.split()[1:]}

    def columns(self, options: Options, otherwise: str) -> tuple[str, list[Column[T]]]:
        """What begins each line, and the columns."""
        if "Format" in options:
            return "", [self._named(item) for item in options["Format"].split(",") if item]
        stated = options.get("format", otherwise)
        if stated == "%all":
            stated = "|".join(f"%{letter}" for letter in self._by_letter)
        prefix, *parts = _SYMBOL.split(stated)
        columns = []
        for side, width, letter, suffix in zip(*[iter(parts)] * 4, strict=True):
            if letter not in self._by_letter:
                raise InputError(f"the format {quote('%' + letter)} is not supported by Tidecell")
            size = -1 if width == "#" else int(width or 0)
            columns.append(Column(self._by_letter[letter], size, side == ".", suffix))
        return prefix, columns

    def sort(self, rows: list[T], order: str, keys: Mapping[str, Callable[[T], object]]) -> None:
        """`order` is such as `P,-t`. A letter that `keys` lacks goes by what it shows."""
        for sign, letter in reversed(re.findall(r"([+-]?)([^,+#-])", order)):
            if letter not in self._by_letter:
                raise InputError(f"the sort by {quote(letter)} is not supported by Tidecell")
            rows.sort(key=keys.get(letter, self._by_letter[letter].value), reverse=sign == "-")  # type: ignore[arg-type]

    def _named(self, item: str) -> Column[T]:
        match = _NAMED.fullmatch(item.strip())
        if not (match and (field := self._by_name.get(match[1].lower()))):
            raise InputError(f"the field {quote(item)} is not supported by Tidecell")
        width = field.width if match[3] is None else int(match[3] or 0)
        return Column(field, width, bool(match[2]), match[4] or "")


def print_table(prefix: str, columns: list[Column[T]], rows: Sequence[T], has_header: bool) -> None:
    """A value that is too wide is cut."""
    texts = []
    for column in columns:
        cells = [column.field.title] * has_header + [str(column.field.value(each)) for each in rows]
        width = max(map(len, cells), default=0) if column.width < 0 else column.width
        form = f"{'>' if column.is_right else '<'}{width}.{width}" if width else ""
        texts.append([format(cell, form) + column.suffix for cell in cells])
    print("".join(f"{prefix}{''.join(line)}\n" for line in zip(*texts, strict=True)), end="")


def print_accounts(
    fields: Sequence[Field[T]], wanted: Iterable[str], rows: Iterable[T], options: Options
) -> None:
    """As `sacct` and `sacctmgr` do. A name may be shortened, and `%N` after it gives a width."""
    columns = [_account_column(fields, each) for each in wanted]
    lines = [[each.title for each in columns]] * ("noheader" not in options)
    is_parsable = bool(options.keys() & {"parsable", "parsable2"})
    if lines and not is_parsable:
        lines.append(["-" * abs(each.width) for each in columns])
    lines += ([str(each.value(row)) for each in columns] for row in rows)
    joint = options.get("delimiter", "|")
    for line in lines:
        if is_parsable:
            print(joint.join(line) + joint * ("parsable2" not in options))
        else:
            print(
                "".join(_fitted(text, each.width) for text, each in zip(line, columns, strict=True))
            )


def _account_column(fields: Sequence[Field[T]], wanted: str) -> Field[T]:
    name, _, width = wanted.lower().partition("%")
    found = sorted(
        (len(f.title) != len(name), n)
        for n, f in enumerate(fields)
        if f.title.lower().startswith(name)
    )
    if not (name and found and re.fullmatch("(-?[0-9]{1,4})?", width)):
        raise InputError(f"Invalid field requested: {quote(wanted)}, or Tidecell does not keep it")
    field = fields[found[0][1]]
    return field._replace(width=-int(width)) if width else field


def _fitted(text: str, width: int) -> str:
    """A value that is too wide ends in a plus."""
    if width and len(text) > abs(width):
        text = f"{text[: abs(width) - 1]}+"
    return f"{text.ljust(width) if width > 0 else text.rjust(-width)} "
