import asyncio
import os
import signal

import pytest

from tests.live import is_gone, soon
from tidecell.messages.reasons import QueueFullError, Reason, RefusedError
from tidecell.server.forks import Fork

pytestmark = pytest.mark.anyio


async def test_a_fork_sees_the_state_of_its_moment_and_changes_nothing():
    state = [1, 2]
    fork = Fork(state.pop)
    state.append(3)
    assert (await fork.answer(), state) == (2, [1, 2, 3])


async def test_a_fork_holds_none_of_the_servers_files(tmp_path):
    with (tmp_path / "lock").open("w") as file:
        assert not await Fork(lambda: os.path.lexists(f"/proc/self/fd/{file.fileno()}")).answer()


async def test_a_refusal_comes_back_whole():
    def refuse():
        raise QueueFullError(Reason("queue_full", "it is full", {"jobs": 1}), ("Job", "a"))

    with pytest.raises(QueueFullError, match="it is full") as refusal:
        await Fork(refuse).answer()
    assert (refusal.value.reason.facts, refusal.value.subject) == ({"jobs": 1}, ("Job", "a"))


async def test_a_fork_that_the_kernel_kills_is_a_refusal():
    with pytest.raises(RefusedError, match="takes over 60 s, or too much memory"):
        await Fork(lambda: os.kill(os.getpid(), signal.SIGKILL)).answer()


async def test_a_fork_whose_answer_is_no_longer_wanted_ends():
    fork = Fork(signal.pause)
    pid, waiting = fork._pid, asyncio.create_task(fork.answer())
    await asyncio.sleep(0)
    waiting.cancel()
    assert await soon(lambda: is_gone(pid))
