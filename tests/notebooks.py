"""What a browser does with a Jupyter server."""

import asyncio
from uuid import uuid4

import aiohttp

from tests.live import PATIENCE


def evaluated(base, token, code):
    """What a new kernel prints for the code, which goes to it over a WebSocket."""

    async def ask():
        headers = {"Authorization": f"token {token}", "Origin": base}
        async with aiohttp.ClientSession(base, headers=headers, raise_for_status=True) as session:
            kernel = await (await session.post("/api/kernels")).json()
            async with session.ws_connect(f"/api/kernels/{kernel['id']}/channels") as socket:
                header = {"msg_id": uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
                request = {"header": header | {"session": "test", "username": "test"}}
                request |= {"parent_header": {}, "metadata": {}, "channel": "shell"}
                await socket.send_json(request | {"content": {"code": code, "silent": False}})
                while (answer := await socket.receive_json())["msg_type"] != "stream":
                    assert answer["msg_type"] != "error", answer
                return answer["content"]["text"]

    return asyncio.run(asyncio.wait_for(ask(), PATIENCE))
