import os
import tarfile

import pytest

from tidecell import InputError
from tidecell.transfer.packing import CHUNK, END, pack
from tidecell.transfer.unpacking import unpack


def entry(name, link=None):
    made = tarfile.TarInfo(name)
    if link:
        made.type, made.linkname = tarfile.SYMTYPE, str(link)
    return made.tobuf()


def test_a_folder_comes_out_as_it_was_in_chunks_of_a_bounded_size(tmp_path):
    (source := tmp_path / "in/données").mkdir(parents=True)
    files = {"large": os.urandom(3 * CHUNK + 1), os.fsdecode(b"\xff"): b"odd", "n" * 200: b""}
    for name, data in files.items():
        (source / name).write_bytes(data)
    (source / "large").chmod(0o700)
    os.utime(source / "large", (5, 5))
    chunks = list(pack(tmp_path / "in", "."))
    assert max(map(len, chunks)) < 2 * CHUNK

    assert unpack(iter(chunks), tmp_path / "out").files == 3
    assert {each.name: each.read_bytes() for each in tmp_path.glob("out/données/*")} == files
    status = (tmp_path / "out/données/large").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o700, 5)


def test_a_file_that_is_rewritten_meanwhile_leaves_the_earlier_copy(tmp_path):
    (tmp_path / "model").write_bytes(bytes(3 * CHUNK))
    os.utime(tmp_path / "model", (5, 5))
    (tmp_path / "copy").write_text("earlier")

    def chunks():
        for chunk in pack(tmp_path, "model"):
            yield chunk
            if len(chunk) >= CHUNK:
                (tmp_path / "model").write_bytes(b"1" * 3 * CHUNK)

    with pytest.raises(InputError, match="rewritten"):
        unpack(chunks(), tmp_path / "copy")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["copy", "model"]
    assert (tmp_path / "copy").read_text() == "earlier"


def test_nothing_is_written_outside_the_target(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    for number, entries in enumerate(
        [
            [entry("top/../outside/new")],
            [entry(f"{outside}/new")],
            [entry("top/link", outside), entry("top/link/new")],
            [entry("top", outside), entry("top/new")],
        ]
    ):
        with pytest.raises((InputError, tarfile.TarError)):
            unpack(iter([*entries, END]), tmp_path / str(number))
    unpack(iter([entry("top/a", outside / "kept"), entry("top/a"), END]), tmp_path / "replaced")
    assert [each.read_text() for each in outside.iterdir()] == ["kept"]


def test_a_pipe_or_device_at_the_target_is_not_replaced(tmp_path):
    (tmp_path / "model").write_text("weights")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe is not a plain file"):
        unpack(pack(tmp_path, "model"), tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_copy_onto_itself_does_not_undo_what_the_job_has_saved_meanwhile(tmp_path):
    (tmp_path / "model").write_text("step 1")
    (tmp_path / "partial").write_text("step 2")
    (tmp_path / "latest").symlink_to("model")
    chunks = list(pack(tmp_path, "."))
    (tmp_path / "partial").replace(tmp_path / "model")
    (tmp_path / "latest").unlink()
    unpack(iter(chunks), tmp_path)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"model": "step 2"}
