"""`Client.map`: one command over many inputs, several to a job."""

import os
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from secrets import token_hex
from typing import Any

from tidecell.client.connection import patiently
from tidecell.client.errors import ServerError
from tidecell.client.workloads import Workloads
from tidecell.specs import InputError
from tidecell.specs.errors import quote

_SECONDS_FOR_A_JOB = 10.0
_MOST_BYTES = 100_000  # Linux takes no argument over 128 KiB.
_PLACE = "{}"
_TOKEN = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\{\}""", re.DOTALL)

# Each input's exit code is noted in the checkpoint folder, so a job that resumes skips those that
# have one. A job that ends by itself takes back the failures, for its retries to run again.
_OPENING = """\
tidecell_notes=$TIDECELL_CHECKPOINT_DIR/.map-{mark} tidecell_failed=0 tidecell_again=
[ -f "$tidecell_notes" ] && . "$tidecell_notes"
tidecell_run() {{
  tidecell_index=$1; shift
  eval "tidecell_code=\\$tidecell_$tidecell_index"
  if [ -z "$tidecell_code" ]; then
    echo {mark} $tidecell_index; (exec "$@"); tidecell_code=$?; echo {mark} =$tidecell_code
    echo tidecell_$tidecell_index=$tidecell_code >> "$tidecell_notes"
  fi
  [ $tidecell_code = 0 ] && return
  tidecell_failed=$tidecell_code tidecell_again="$tidecell_again tidecell_$tidecell_index="
}}"""
_CLOSING = 'echo "$tidecell_again" >> "$tidecell_notes"; exit $tidecell_failed'


class Mapper:
    """One call of `Client.map`."""

    def __init__(
        self,
        client: Workloads,
        command: str | Sequence[str],
        inputs: Iterable[object],
        batch: int | None,
        in_flight: int,
        fields: dict[str, Any],
    ) -> None:
        if in_flight < 1 or (batch is not None and batch < 1):
            raise InputError("batch and in_flight are at least 1")
        if clash := fields.keys() & {"array", "replicas", "roles"}:
            raise InputError(f"each job of a map has one replica, so leave {min(clash)} out")
        self._client = client
        self._command = command
        self._inputs = iter(inputs)
        self._is_fixed, self._size = batch is not None, batch or 1
        self._in_flight = in_flight
        self._fields = fields
        self._mark = token_hex(8)
        self._held: list[object] = []  # One that did not fit in the job before.
        self._submitted = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._client.follower() as follower:
            yield from self._map(follower)

    def _map(self, follower: str) -> Iterator[dict[str, Any]]:
        flying: deque[tuple[int, list[object]]] = deque()
        try:
            while True:
                while len(flying) < self._in_flight and (job := self._submit(follower)):
                    flying.append(job)
                if not flying:
                    return
                results = self._results(*flying[0], follower)
                flying.popleft()
                yield from results
        finally:
            for id_, _ in reversed(flying):
                with suppress(InputError, ServerError):
                    self._client.cancel(id_)

    def _submit(self, follower: str) -> tuple[int, list[object]] | None:
        taken: list[object] = []
        lines, size = [_OPENING.format(mark=self._mark)], 0
        while len(taken) < self._size:
            if not (self._held or self._fetch()):
                break
            line = self._line(len(taken), self._held[0])
            size += len(line.encode(errors="replace"))
            if size > _MOST_BYTES:
                if taken:
                    break
                raise InputError(f"the input {quote(self._held[0])} is too long for a command")
            taken.append(self._held.pop())
            lines.append(line)
        if not taken:
            return None
        self._submitted += 1
        name = f"{self._fields['name'][:110]}-{self._submitted}"
        script = "\n".join([*lines, _CLOSING])
        fields: dict[str, Any] = self._fields | {"name": name}
        return self._client.submit(script, follower=follower, **fields)["id"], taken

    def _fetch(self) -> bool:
        self._held.extend(islice(self._inputs, 1))
        return bool(self._held)

    def _line(self, index: int, value: object) -> str:
        """The input is only ever an argument, so no shell reads it."""
        command = self._command
        text = os.fsdecode(value) if isinstance(value, bytes) else str(value)
        if re.search("[\0\ud800-\udfff]", text):
            raise InputError(f"the input {text[:40]!r} has a NUL, or is not UTF-8")
        if isinstance(command, str):
            placed = command if _PLACE in command else f"{command.rstrip()} {_PLACE}"
            script = _TOKEN.sub(_with_argument, placed)
            argv = ["/bin/sh", "-c", script, "sh", text]
        else:
            words = [*map(str, command)]
            words += [] if any(_PLACE in word for word in words) else [_PLACE]
            argv = [word.replace(_PLACE, text) for word in words]
        return f"tidecell_run {index} {shlex.join(argv)}"

    def _results(self, id_: int, inputs: list[object], follower: str) -> list[dict[str, Any]]:
        (job,) = patiently(lambda: self._client.wait(id_))
        if not self._is_fixed and job["run_time"]:
            fitting = int(_SECONDS_FOR_A_JOB * len(inputs) / job["run_time"])
            self._size = max(1, min(fitting, max(self._size, 4 * len(inputs))))
        written = self._client.output(id_, follower=follower)
        pieces = (each["data"] for each in written if each["stream"] == "stdout" or each["gap"])
        text = b"".join(pieces).decode(errors="replace")
        # An input that was cut short or retried ran again, and then its last run counts.
        found = {}
        for begun, ended in pairwise(text.split(f"{self._mark} ")[1:]):
            (index, _, output), code = begun.partition("\n"), re.match(r"=(\d+)\n", ended)
            if code and index.isdecimal():
                found[int(index)] = int(code[1]), output
        ends = (found.get(index, (None, "")) for index in range(len(inputs)))
        return [
            {"input": value, "exit_code": code, "stdout": output, "job": id_}
            for value, (code, output) in zip(inputs, ends, strict=True)
        ]


def _with_argument(token: re.Match[str]) -> str:
    """The second form is one word both inside double quotes and outside."""
    return token[0].replace(_PLACE, "'\"$1\"'" if token[0][0] == "'" else '${1+"$1"}')
