import asyncio
from types import SimpleNamespace

import pytest

from tidecell.server.api.followers import Followers


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tidecell.server.api.followers.time", clock)
    return clock


def offsets(followers):
    unread = followers.unread()
    return [unread.offset_in(workload) for workload in (1, 2, 3)]


def test_each_log_is_kept_from_where_its_slowest_follower_is(tmp_path):
    followers = Followers(tmp_path)
    followers.expect("run", range(1, 3))
    followers.reach("run", 1, 500)
    followers.reach("logs", 1, 70)
    assert offsets(followers) == [70, 0, None]
    for key in ("run", "logs"):
        followers.reach(key, 1, None)
    assert offsets(followers) == [None, 0, None]


def test_a_follower_lasts_while_it_is_connected_and_vanishes_soon_after(tmp_path, clock):
    async def follow():
        followers = Followers(tmp_path)
        followers.reach("run", 1, 5)
        await anext(connection := followers.stay("run"))
        clock.now += 86400
        assert offsets(followers) == [5, None, None]
        await connection.aclose()
        assert offsets(followers) == [5, None, None]
        clock.now += 31
        assert offsets(followers) == offsets(Followers(tmp_path)) == [None] * 3

    asyncio.run(follow())


def test_a_follower_that_never_comes_back_after_a_restart_is_forgotten(tmp_path, clock):
    Followers(tmp_path).expect("run", range(1, 2))
    restarted = Followers(tmp_path)
    clock.now += 600
    assert offsets(restarted) == [0, None, None]
    clock.now += 600
    assert offsets(restarted) == [None] * 3
