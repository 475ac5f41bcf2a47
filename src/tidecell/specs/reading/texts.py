"""A user's file as bytes or as text, unpacked and within a limit."""

import gzip
import re
import weakref
import zlib
from collections.abc import Iterator
from math import inf
from pathlib import Path
from tempfile import NamedTemporaryFile

from tidecell.specs.errors import InputError

# What Excel and PowerShell save, in the order that settles a tie. GB2312 is the usual part of GBK.
ENCODINGS = ("utf_8", "utf_16", "utf_32", "gb2312", "cp1252", "gbk")

_CHUNK = 2**20
_SAMPLE = 2**18
_NOT_ASCII = re.compile(rb"[^\0-\x7f]")


def read_chunks(path: Path, max_bytes: int) -> Iterator[bytes]:
    """A name that ends in .gz is unpacked, and the limit is on what comes out."""
    try:
        size, read = path.stat().st_size, 0
        with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
            while size <= max_bytes and (chunk := file.read(_CHUNK)):
                size = max(size, read := read + len(chunk))
                yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None
    if size > max_bytes:
        raise InputError(f"{path}: the file is larger than {max_bytes // 2**20} MiB")


class TextFile:
    """Its lines can be read many times over, and are never all in memory."""

    def __init__(self, path: Path, max_bytes: int, encodings: tuple[str, ...] = ENCODINGS) -> None:
        self._path = self._source = path
        copy = None
        if _is_packed(path) or not path.is_file():  # A pipe can be read only once.
            copy = NamedTemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, copy.close)
            self._source = Path(copy.name)
        head, feeds, returns = b"", 0, 0
        for chunk in read_chunks(path, max_bytes):
            if len(head) <= _SAMPLE:
                head += chunk if head else _past_ascii_lines(chunk)
            feeds, returns = feeds + chunk.count(b"\n"), returns + chunk.count(b"\r")
            while copy and chunk:
                try:
                    chunk = chunk[copy.write(chunk) :]
                except OSError as error:
                    raise _unreadable(self._source, error) from None
        self.line_count = max(feeds, returns)
        self._encoding = _encoding_of(head, encodings)

    def lines(self, longest: int) -> Iterator[str]:
        """A byte that is no text in its encoding stays as a lone surrogate, and spoils no more."""
        try:
            with self._source.open(encoding=self._encoding, errors="surrogateescape") as file:
                for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
                    if len(line) > longest:
                        limit = f"a line has at most {longest:,} characters"
                        raise InputError(f"{self._path}:{number}: {limit}")
                    yield line.removeprefix("\ufeff")  # Files joined end to end have several.
        except (OSError, UnicodeError) as error:
            raise _unreadable(self._path, error) from None


def read_text(path: Path, max_bytes: int) -> str:
    return "".join(TextFile(path, max_bytes).lines(max_bytes))


def _past_ascii_lines(chunk: bytes) -> bytes:
    """They read the same in every encoding, so they tell nothing of it."""
    found = None if chunk.isascii() else _NOT_ASCII.search(chunk)
    return chunk[chunk.rfind(b"\n", 0, found.start()) + 1 :] if found else b""


def _encoding_of(head: bytes, encodings: tuple[str, ...]) -> str:
    from charset_normalizer import from_bytes

    # In all these encodings, a character ends with a low byte at a multiple of four.
    ends = (end for end in range(_SAMPLE, 0, -4) if head[end - 1] < ord("0"))
    sample = head[: next(ends, _SAMPLE)] if len(head) > _SAMPLE else head
    matches = from_bytes(sample, 1, _SAMPLE, inf, list(encodings), preemptive_behaviour=False)
    ranked = [
        (name != "utf_8", match.chaos, encodings.index(name), name)
        for match in matches
        for name in match.could_be_from_charset
    ]
    best = min(ranked)[-1] if ranked else "utf_8"
    # The rarer characters of GBK may come after the sample.
    return "gbk" if best == "gb2312" and "gbk" in encodings else best


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path}: {getattr(error, 'strerror', None) or error}")
