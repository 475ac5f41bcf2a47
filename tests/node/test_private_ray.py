from contextlib import ExitStack
from pathlib import Path

import pytest

from tidecell.node import private_ray


@pytest.mark.parametrize("is_closed", [False, True])
def test_its_folder_is_made_and_removed_whoever_it_runs_as(tmp_path, monkeypatch, is_closed):
    def mkdir(path, make=Path.mkdir, **options):
        if is_closed and path.parent == tmp_path:
            raise PermissionError
        make(path, **options)

    monkeypatch.setenv("TIDECELL_RUN_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "mkdir", mkdir)
    with ExitStack() as stack:
        folder = Path(private_ray._make_folder(stack))
        (folder / "socket").touch()
    assert (folder.exists(), (tmp_path / "ray/socket").exists()) == (False, not is_closed)


def test_it_has_a_folder_in_an_image_which_does_not_see_the_runs_own(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDECELL_RUN_DIR", str(tmp_path / "outside"))
    with ExitStack() as stack:
        assert Path(private_ray._make_folder(stack)).is_dir()
