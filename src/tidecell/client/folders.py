"""Packing a workdir for nodes that cannot see it. The same files give the same archive."""

import io
import logging
import os
import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pathspec import GitIgnoreSpec

from tidecell.specs import AnyDocument, InputError, Runnable
from tidecell.specs.archives import MAX_FOLDER_BYTES, MAX_FOLDER_FILES
from tidecell.specs.quantities import format_size
from tidecell.specs.reading.texts import read_text

T = TypeVar("T", bound=AnyDocument)

_IGNORE_FILES = (".gitignore", ".tidecellignore")
_ALWAYS = GitIgnoreSpec.from_lines([".git", "__pycache__/"])
# A virtual environment, a conda one, and a state folder with its token.
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "tidecell.db")
_OF_A_STATE_FOLDER = ("token", "lock", "postgresql")  # One that has no database of its own.

# These are not worth a word when they are left out, unless they are large.
_ROUTINE, _LARGE = (".git", "__pycache__"), 10 * 2**20
_MOST_NAMED, _MOST_MEASURED = 5, 20_000

_log = logging.getLogger("tidecell.client")

_Rules = list[tuple[Path, GitIgnoreSpec]]


def uploaded(documents: Sequence[T], upload: Callable[[str, bytes], None]) -> list[T]:
    """With the archive of each one's workdir. `upload` is given each archive and its digest."""
    digests: dict[str, str] = {}
    done = []
    for each in documents:
        if isinstance(each, Runnable) and (workdir := _to_upload(each)):
            if workdir not in digests:
                try:
                    data = pack(Path(workdir))
                except InputError as error:
                    raise InputError(f"{each.name}: {error}", (each.kind, each.name)) from None
                digests[workdir] = sha256(data).hexdigest()
                upload(digests[workdir], data)
            each = each.model_copy(update={"archive": digests[workdir]})  # type: ignore[assignment]
        done.append(each)
    return done


def pack(folder: Path) -> bytes:
    """It logs a warning that names what it leaves out."""
    packed, left_out = io.BytesIO(), list[Path]()
    try:
        found = _within_limits(folder, left_out)
        with zipfile.ZipFile(packed, "w") as archive:
            for path, mode in found:
                entry = zipfile.ZipInfo(str(path.relative_to(folder)) + "/" * stat.S_ISDIR(mode))
                entry.external_attr = (stat.S_IFMT(mode) | (0o755 if mode & 0o100 else 0o644)) << 16
                data = path.read_bytes() if stat.S_ISREG(mode) else b""
                data = os.fsencode(path.readlink()) if stat.S_ISLNK(mode) else data
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    except OSError as error:
        raise InputError(f"cannot upload {error.filename}: {error.strerror}") from None
    except UnicodeEncodeError as error:
        raise InputError(f"cannot upload {error.object!r}: its name is not UTF-8") from None
    _tell_of(left_out, folder)
    return packed.getvalue()


def _tell_of(left_out: list[Path], folder: Path) -> None:
    most = max(10, _MOST_MEASURED // (len(left_out) or 1))
    named = []
    for path in left_out:
        sizes = list(islice(_sizes_in(path), most + 1))
        if path.name not in _ROUTINE or sum(sizes) >= _LARGE:
            is_cut = len(sizes) > most
            size = f"{'over ' * is_cut}{format_size(sum(sizes))}"
            named.append((is_cut, sum(sizes), f"{str(path.relative_to(folder))!r} ({size})"))
    if named:
        listed = ", ".join(text for *_, text in sorted(named, reverse=True)[:_MOST_NAMED])
        more = f" and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
        remedy = "A line `!NAME` in .tidecellignore brings back what is ignored"
        _log.warning("left out of the upload of %s: %s%s. %s", folder, listed, more, remedy)


def _sizes_in(path: Path) -> Iterator[int]:
    """One for each entry, so that the caller can stop short of the end of a large folder."""
    with suppress(OSError):
        status = path.lstat()
        yield status.st_size * stat.S_ISREG(status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(path) as entries:
                for each in entries:
                    yield from _sizes_in(Path(each))


def _to_upload(document: Runnable) -> str | None:
    runs_nothing = getattr(document, "adopt", None) or getattr(document, "driver", None)
    has_folder = document.archive or "working_dir" in document.runtime_env
    own = document.folder if document.has_image else document.workdir
    return own if document.upload and not (runs_nothing or has_folder) else None


def _within_limits(folder: Path, left_out: list[Path]) -> list[tuple[Path, int]]:
    found, sizes, counts = [], Counter[str](), Counter[str]()
    total = 0
    for path, status in _walk(folder, [(folder, _ALWAYS)], left_out):
        found.append((path, status.st_mode))
        top, size = path.relative_to(folder).parts[0], status.st_size * stat.S_ISREG(status.st_mode)
        sizes[top], counts[top], total = sizes[top] + size, counts[top] + 1, total + size
        if total > MAX_FOLDER_BYTES or len(found) > MAX_FOLDER_FILES:
            is_heavy = total > MAX_FOLDER_BYTES
            limit = format_size(MAX_FOLDER_BYTES) if is_heavy else f"{MAX_FOLDER_FILES:,} files"
            worst = (sizes if is_heavy else counts).most_common(1)[0][0]
            raise InputError(
                f"{folder} holds over {limit}, much of it in {worst}. List that in "
                ".tidecellignore, or say upload: false if every node has this folder"
            )
    return found


def _walk(
    folder: Path, rules: _Rules, left_out: list[Path]
) -> Iterator[tuple[Path, os.stat_result]]:
    """Links are kept as links, so that one to shared data costs nothing."""
    rules = rules + [(folder, _read(folder / n)) for n in _IGNORE_FILES if (folder / n).is_file()]
    for path in sorted(folder.iterdir()):
        status = path.lstat()
        is_folder = stat.S_ISDIR(status.st_mode)
        names = ((f"{path.relative_to(base)}{'/' * is_folder}", spec) for base, spec in rules[::-1])
        verdicts = (spec.check_file(name).include for name, spec in names)
        if next((each for each in verdicts if each is not None), False):
            left_out.append(path)
        elif is_folder and _is_code(path):
            yield path, status
            yield from _walk(path, rules, left_out)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield path, status
        elif is_folder:
            left_out.append(path)


def _is_code(folder: Path) -> bool:
    is_state = all((folder / name).is_file() for name in _OF_A_STATE_FOLDER)
    return not (is_state or any((folder / mark).exists() for mark in _NOT_CODE))


def _read(file: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(read_text(file, 2**20).splitlines())
    except ValueError as error:
        raise error if isinstance(error, InputError) else InputError(f"{file}: {error}") from None
