"""The counts, sizes, GPUs, signals and modes in options."""

import re
import signal
from typing import NamedTuple

from tidecell.slurm import values
from tidecell.slurm.arguments import Options
from tidecell.specs.errors import InputError, quote

_GRES = re.compile(r"(?:gres[:/])?([^:=]+)(?::([^:=]+?))??(?:[:=]([0-9]{1,9}[kKmMgG]?))?")
_SIGNAL = re.compile(r"(?:([RB]{1,2}):)?([^@:]+)(?:@([0-9]{1,5}))?", re.IGNORECASE)
_MI = 2**20


class Gpus(NamedTuple):
    """What the options ask for. None is not stated."""

    total: int | None
    per_node: int | None
    per_task: int | None
    model: str | None


class Notice(NamedTuple):
    """A `--signal`."""

    number: int
    before: int
    to_shell: bool


def parse_positive(text: str) -> int:
    if not (count := values.parse_count(text.strip())):
        raise ValueError("it must be at least 1")
    return count


def parse_nodes(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    fewest, most = parse_positive(low), parse_positive(high or low)
    if fewest > most:
        raise ValueError(f"{quote(text)} runs backwards")
    return fewest, most


def parse_size(text: str) -> int:
    """Bytes, in whole megabytes, which is what a number alone counts. GB and G are both 1,024M."""
    size = values.parse_memory(re.sub(r"(?i)(?<=[kmgtp])i?b?$", "", text.strip()))
    return -(-size // _MI) * _MI


def format_size(size: float, unit: str = "") -> str:
    """In the largest unit that divides it, unless one is given."""
    megabytes = round(size / _MI)
    if unit:
        return f"{round(size / 1024 ** (1 + 'KMGTP'.index(unit)), 2):.12g}{unit}"
    for name, worth in (("T", 2**20), ("G", 2**10)):
        if megabytes and not megabytes % worth:
            return f"{megabytes // worth}{name}"
    return f"{megabytes}M" if megabytes else "0"


def parse_gres(text: str) -> list[tuple[str, str | None, int]]:
    """The name, type and count of each, in a list such as `gpu:a100:4,ssd`."""
    found = []
    for item in [] if text.strip().lower() in ("", "none") else text.split(","):
        if not (match := _GRES.fullmatch(item.strip())):
            raise ValueError(f"{quote(text)} is not a list such as gpu:2 or gpu:a100:2")
        found.append((match[1].lower(), match[2], values.parse_count(match[3] or "1")))
    return found


def gpus_in(options: Options) -> Gpus:
    def typed(text: str) -> list[tuple[str, str | None, int]]:
        return parse_gres(",".join(f"gpu:{item}" for item in text.split(",")))

    gres = options.read("gres", parse_gres)
    asked = {name: options.read(name, typed) for name in ("gpus", "gpus-per-node", "gpus-per-task")}
    asked["gres"] = [each for each in gres if each[0] == "gpu"] or None if gres else gres
    counts = {name: sum(n for *_, n in items) for name, items in asked.items() if items is not None}
    models = {model.lower() for items in asked.values() for _, model, _ in items or () if model}
    if len(models) > 1:
        listed = " and ".join(sorted(models))
        raise InputError(
            f"GPUs of several types ({listed}) in one job are not supported by Tidecell"
        )
    per_node = counts.get("gpus-per-node", counts.get("gres"))
    return Gpus(
        counts.get("gpus"), per_node, counts.get("gpus-per-task"), min(models, default=None)
    )


def parse_open_mode(text: str) -> str:
    for mode in ("append", "truncate"):
        if text and mode.startswith(text.lower()):
            return mode
    raise ValueError(f"{quote(text)} is neither append nor truncate")


def parse_signal(text: str) -> int:
    name = text.strip().upper().removeprefix("SIG")
    number = int(name) if re.fullmatch("[0-9]{1,2}", name) else getattr(signal, f"SIG{name}", 0)
    if name.startswith("_") or not (isinstance(number, int) and 0 < number < signal.NSIG):
        raise ValueError(f"{quote(text)} is not a signal such as USR1 or 10")
    return int(number)


def parse_notice(text: str) -> Notice:
    if not (match := _SIGNAL.fullmatch(text.strip())):
        raise ValueError(f"{quote(text)} is not such as USR1@90 or B:USR1@90")
    return Notice(parse_signal(match[2]), int(match[3] or 60), "B" in (match[1] or "").upper())
