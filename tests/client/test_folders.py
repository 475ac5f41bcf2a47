import os
import zipfile
from io import BytesIO

import pytest

from tidecell import InputError
from tidecell.client import folders
from tidecell.node.workdirs import unpack
from tidecell.specs import Job
from tidecell.specs.archives import check_archive


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def files_in(archive):
    return [name for name in zipfile.ZipFile(BytesIO(archive)).namelist() if name[-1] != "/"]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_ignore_files_work_as_in_git_however_they_were_saved(tmp_path, saved):
    rules = {
        ".gitignore": "*.bin\nout/\n",
        ".tidecellignore": "!model.bin\n",
        "a/.gitignore": "/x\n",
    }
    others = ("model.bin", "big.bin", "out/log", "a/x", "a/b/x", ".git/HEAD", "state/tidecell.db")
    others += ("on-ray/token", "on-ray/lock", "on-ray/postgresql")
    fill(tmp_path, {name: saved(text) for name, text in rules.items()} | dict.fromkeys(others, ""))
    assert sorted(files_in(folders.pack(tmp_path))) == sorted([*rules, "model.bin", "a/b/x"])


def test_what_is_left_out_is_named_with_the_largest_first(tmp_path, caplog):
    fill(tmp_path, {".git/HEAD": "", "a/__pycache__/a.pyc": "", "a/code.py": ""})
    folders.pack(tmp_path)
    assert not caplog.messages

    ignored = {"data/1": "x" * 2048, "a/.env": "x" * 9, "venv/pyvenv.cfg": "x" * 20}
    fill(tmp_path, ignored | {f"{n}.log": "" for n in range(4)})
    fill(tmp_path, {".gitignore": "data/\n.env\n*.log"})
    os.truncate(tmp_path / ".git/HEAD", 2**30)
    folders.pack(tmp_path)
    [told] = caplog.messages
    assert "'.git' (1Gi), 'data' (2Ki), 'venv' (20B), 'a/.env' (9B), '3.log' (0) and 3 more" in told


def test_the_same_files_give_the_same_archive_and_come_out_whole(tmp_path):
    folder = fill(tmp_path / "in", {"run": "x", "données/é.txt": "y"})
    (folder / "run").chmod(0o700)
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("/nowhere")
    os.mkfifo(folder / "pipe")
    archive = folders.pack(folder)
    os.utime(folder / "run", (1, 1))
    assert folders.pack(folder) == archive

    unpack(archive, out := tmp_path / "out")
    assert sorted(each.name for each in out.iterdir()) == ["données", "empty", "link", "run"]
    assert (os.access(out / "run", os.X_OK), str((out / "link").readlink())) == (True, "/nowhere")
    assert (out / "données/é.txt").read_text() == "y"


def test_a_folder_that_is_too_large_is_refused_with_what_to_leave_out(tmp_path):
    fill(tmp_path, {"code.py": "x", "replays/1": ""})
    os.truncate(tmp_path / "replays/1", 2**40)
    with pytest.raises(InputError, match=r"job: .* 100Mi, much of it in replays"):
        folders.uploaded([Job(name="job", workdir=str(tmp_path))], print)
    kept = Job(name="job", workdir=str(tmp_path), upload=False)
    assert folders.uploaded([kept], print) == [kept]


def test_a_missing_folder_a_name_that_is_no_text_and_a_broken_archive_are_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        folders.pack(tmp_path / "gone")
    (tmp_path / os.fsdecode(b"\xff")).touch()
    with pytest.raises(InputError, match="not UTF-8"):
        folders.pack(tmp_path)
    with pytest.raises(InputError, match="not a zip"):
        check_archive(b"PK")
