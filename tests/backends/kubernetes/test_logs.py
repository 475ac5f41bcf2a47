import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.live import output_in
from tidecell.backends.kubernetes.client.api import ApiError
from tidecell.backends.kubernetes.pods.logs import Copier, Transcript
from tidecell.backends.leader_guard import LeaderGuard


def stamped(*lines):
    """As a kubelet sends them, each with the seconds at which it was written."""
    return b"".join(b"2026-01-01T00:00:%012.9fZ %s" % line for line in lines)


def copy(home, text, size=1000, refusals=()):
    """One reading by a new server, in chunks of a size. Gives all that has been copied."""

    refusals = list(refusals)

    async def chunks():
        for start in range(0, len(text), size):
            yield text[start : start + size]

    @asynccontextmanager
    async def stream(*_):
        if refusals:
            raise ApiError(refusals.pop(), "no")
        yield SimpleNamespace(iter_any=chunks)

    api = SimpleNamespace(stream=stream, leader_guard=LeaderGuard())
    copier = Copier(api, ("a", "pod"), Transcript(home, "1.1", "main 0"))
    copier.has_ended.set()
    asyncio.run(copier.run())
    return output_in(home / "log")


@pytest.mark.parametrize("size", [1, 7, 31, 1000])
def test_lines_are_whole_however_they_are_cut(tmp_path, size):
    lines = [b"one two\n", b"\n", b"\xff" * 100 + b"\n", b"10%\r20%"]
    assert copy(tmp_path, stamped(*enumerate(lines, 1)), size) == b"".join(lines)


@pytest.mark.parametrize("times", [(1, 2, 3), (1, 1, 1), (1.5, 1.25, 2)])
def test_resuming_anywhere_loses_and_repeats_nothing(tmp_path, times):
    text = stamped(*zip(times, [b"same\n", b"same\n", b"last\n"], strict=True))
    for cut in range(len(text) + 1):
        copy(home := tmp_path / str(cut), text[:cut] or stamped((times[0], b"")))
        assert copy(home, text) == b"same\nsame\nlast\n"


def test_what_the_kubelet_rotated_away_meanwhile_is_marked(tmp_path):
    copy(tmp_path, stamped((1, b"one\n")))
    copy(tmp_path, stamped((1, b"one\n"), (2, b"two\n")))
    assert not output_in(tmp_path / "log", "stderr")
    assert copy(tmp_path, stamped((9, b"nine\n"))) == b"one\ntwo\nnine\n"
    assert b"the kubelet rotated" in output_in(tmp_path / "log", "stderr")


def test_the_last_reading_is_tried_again_or_else_marked_as_missing(tmp_path):
    assert copy(tmp_path, stamped((1, b"one\n")), refusals=[503]) == b"one\n"
    assert not output_in(tmp_path / "log", "stderr")
    copy(tmp_path, b"", refusals=[404])
    assert b"could not be copied" in output_in(tmp_path / "log", "stderr")
