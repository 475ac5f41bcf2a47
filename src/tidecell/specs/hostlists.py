"""Slurm host lists, such as `a100-[01-16,20],cpu-1`."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, product

from tidecell.specs.errors import quote

MAX_HOSTS = 100_000
# In a selector, these keys take a host list: the nodes that it may use, and those that it may not.
ONLY_NODES, NOT_NODES = "tidecell.io/nodes", "tidecell.io/not-nodes"

_ENTRY = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RUN = re.compile(r"\s*([0-9]{1,12})(?:\s*-\s*([0-9]{1,12}))?\s*")
_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
_NUMBERED = re.compile(r"(.*?)([0-9]{0,12})")

_Runs = list[tuple[range, int]]  # Those between one pair of brackets, each with its padded width.


def count_hosts(text: str) -> int:
    """Checks a list without expanding it. Raises ValueError if it is malformed or oversized."""
    total = 0
    for parts, brackets in _entries(text):
        # The longest name stands for all, which differ only in their digits.
        parts[1::2] = (max((f"{r[-1]:0{w}}" for r, w in runs), key=len) for runs in brackets)
        if not _HOST.fullmatch(host := "".join(parts)):
            raise ValueError(
                f"{quote(host)} is not a node name: use up to 253 letters, digits, . _ and -"
            )
        count = 1
        for runs in brackets:
            count *= sum(len(run) for run, _ in runs)
        if (total := total + count) > MAX_HOSTS:
            raise ValueError(f"{quote(text)} names more than {MAX_HOSTS:,} nodes")
    if not total:
        raise ValueError("the host list is empty")
    return total


def expand_hosts(text: str) -> list[str]:
    """Every name in order. Raises as `count_hosts` does."""
    count_hosts(text)
    hosts: list[str] = []
    for parts, brackets in _entries(text):
        numbers = ([f"{n:0{width}}" for run, width in runs for n in run] for runs in brackets)
        for choice in product(*numbers):
            parts[1::2] = choice
            hosts.append("".join(parts))
    return hosts


def compress_hosts(hosts: Iterable[str]) -> str:
    """A short list that names each of these once."""
    numbers: dict[str, list[str]] = {}
    entries = []
    for host in sorted(set(hosts), key=lambda host: (len(host), host)):
        match = _NUMBERED.fullmatch(host)
        if match and match[2]:
            numbers.setdefault(match[1], []).append(match[2])
        else:
            entries.append(host)
    for prefix, digits in numbers.items():
        runs = []
        for _, members in groupby(enumerate(digits), lambda d: (len(d[1]), int(d[1]) - d[0])):
            first, *rest = (text for _, text in members)
            runs.append(f"{first}-{rest[-1]}" if rest else first)
        entries.append(prefix + (f"[{','.join(runs)}]" if len(digits) > 1 else digits[0]))
    return ",".join(sorted(entries))


def _entries(text: str) -> Iterator[tuple[list[str], list[_Runs]]]:
    """Each entry split at its brackets, with the runs in them."""
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise ValueError(f"{quote(text)} has an unmatched bracket")
    for entry in _ENTRY.findall(text):
        parts = _BRACKETS.split(entry)
        yield parts, [_runs(part, text) for part in parts[1::2]]


def _runs(part: str, text: str) -> _Runs:
    runs = []
    for piece in part.split(","):
        match = _RUN.fullmatch(piece)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{quote(text)} has a bad range {quote(piece)}; write it as [01-16]")
        runs.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return runs
