import asyncio

import pytest

from tidecell.messages.reasons import QueueFullError
from tidecell.server import lanes
from tidecell.server.api import pacing
from tidecell.server.auth.route_roles import RULES


@pytest.mark.anyio
async def test_a_flood_is_cut_short_and_another_user_goes_next(monkeypatch):
    monkeypatch.setattr(lanes, "MOST_WAITING", 2)
    lane, served = lanes.Lane(1), []

    async def ask(user):
        async with lane.turn(user):
            served.append(user)

    askers = [*["flood"] * 4, "other"]
    results = await asyncio.gather(*map(ask, askers), return_exceptions=True)
    assert served == ["flood", "other", "flood", "flood"]
    assert isinstance(results[3], QueueFullError)


def test_every_route_in_a_lane_exists():
    assert set(" ".join(pacing.ROUTES.values()).split()) <= RULES.keys()
