"""What a node's actor does about tunnels, on a real supervisor and with no cluster."""

import asyncio
import os

import pytest

from tests.live import is_gone, kill_replicas, soon
from tidecell.backends.ray import tunnel_ends
from tidecell.messages.tunnels import Exec, TunnelError
from tidecell.node.runs import Order, Runs


@pytest.mark.anyio
async def test_a_command_is_hung_up_on_once_the_server_is_silent(tmp_path, monkeypatch):
    started, ends = [], tunnel_ends.TunnelEnds()
    runs = Runs(tmp_path / "runs", started.append, lambda _: None)
    runs.start("a", Order("sleep 600", "/", {"PATH": os.defpath}, tmp_path / "log", "main"))
    try:
        await soon(lambda: started)
        key = await ends.open(runs, "a", Exec(("sh", "-c", "echo $$; exec sleep 600")))
        pid = int((await ends.use(key, "read"))[1])
        reading = asyncio.create_task(ends.use(key, "read"))
        monkeypatch.setattr(tunnel_ends, "LEASE", 0.1)
        ends.renew(key, stays_open=True)
        with pytest.raises(TunnelError, match="lost touch"):
            await reading
        await soon(lambda: is_gone(pid))
    finally:
        kill_replicas(tmp_path)
        runs.close()
