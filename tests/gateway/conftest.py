from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.gateway_rig import Rig


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack, aiohttp.ClientSession(auto_decompress=False) as client:
        rig = Rig(stack, client)
        yield rig
        await rig.gateway.close()
