"""The limits on a job's folder, and the check that an upload is within them."""

import io
import zipfile

from tidecell.specs.errors import InputError

MAX_FOLDER_BYTES = 100 * 2**20
MAX_FOLDER_FILES = 50_000
MAX_ARCHIVE_BYTES = MAX_FOLDER_BYTES + 1024 * MAX_FOLDER_FILES


def check_archive(data: bytes) -> None:
    try:
        entries = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError("that is not a zip archive") from None
    if len(entries) > MAX_FOLDER_FILES or sum(e.file_size for e in entries) > MAX_FOLDER_BYTES:
        most = f"{MAX_FOLDER_FILES:,} files and {MAX_FOLDER_BYTES // 2**20} MiB"
        raise InputError(f"a folder has at most {most}")
