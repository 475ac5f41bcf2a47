"""Running an admin's check command on this machine, for no longer than its timeout."""

import asyncio
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from tidecell.messages.exit_codes import ending_of
from tidecell.messages.health import Verdict
from tidecell.messages.inputs import Cause, Exited
from tidecell.node.logs import read_log, trim
from tidecell.node.runs import Order, Runs
from tidecell.specs import HealthCheck
from tidecell.specs.quantities import format_seconds

OUTPUT_KEPT = 300  # Characters, from its end.

_TIME_TO_DIE, _LOOK_EVERY = 5.0, 0.5
_LONGEST_LOG = 2**20


def timed_out(check: HealthCheck, output: str = "") -> Verdict:
    return Verdict("failed", f"it did not finish within {format_seconds(check.timeout)}", output)


class Checker:
    """Build it inside the event loop. A check that an earlier one left is killed."""

    def __init__(self, folder: Path, tied_to: int) -> None:
        self._log, self._tied_to = folder / "check.log", tied_to
        self._endings: dict[str, asyncio.Future[Exited]] = {}
        self._runs = Runs(folder / "running/checks", lambda _: None, self._ended)
        for name in self._runs.names():
            self._runs.release(name)

    async def run(self, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        loop, name = asyncio.get_running_loop(), token_hex(4)
        for earlier in self._runs.names():
            self._runs.release(earlier)
        until = loop.time() + _TIME_TO_DIE
        while self._runs.confinements():
            # A process that is stuck in a driver cannot be killed, and more would only pile up.
            if loop.time() > until:
                return Verdict("failed", "the check before it is stuck, and cannot be killed")
            await asyncio.sleep(_LOOK_EVERY / 10)
        order = Order(check.command, "/", variables, self._log, "check", tied_to=self._tied_to)
        order.time_limit, ending = check.timeout, loop.create_future()
        self._endings = {name: ending}
        try:
            self._log.unlink(missing_ok=True)
            self._runs.start(name, order)
            until = loop.time() + check.timeout + _TIME_TO_DIE
            while not ending.done() and loop.time() < until:
                await asyncio.wait([ending], timeout=_LOOK_EVERY)
                with suppress(OSError):
                    trim(self._log, _LONGEST_LOG)
        except OSError as error:
            return Verdict("not_run", error.strerror or str(error))
        finally:
            self._runs.release(name)
        return self._verdict(check, ending.result() if ending.done() else None)

    def close(self) -> None:
        for name in self._runs.names():
            self._runs.release(name)
        self._runs.close()

    def _ended(self, exited: Exited) -> None:
        if ending := self._endings.pop(exited.attempt, None):
            ending.set_result(exited)

    def _verdict(self, check: HealthCheck, exited: Exited | None) -> Verdict:
        written = (each.data for each in read_log(self._log, -(2**17)).outputs if not each.gap)
        output = b"".join(written).decode(errors="replace").strip()[-OUTPUT_KEPT:]
        if not exited or exited.cause is Cause.TIMED_OUT:
            return timed_out(check, output)
        if exited.cause is not Cause.EXITED:
            return Verdict("not_run", "it was interrupted")
        if exited.code:
            return Verdict("failed", f"it {ending_of(exited.code)}", output)
        return Verdict("passed")
