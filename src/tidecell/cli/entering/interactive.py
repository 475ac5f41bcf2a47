"""`tidecell run -it`: a job that only waits, and the user's command in it by way of `exec`.

A named pipe ties the two together inside the replica. So the job ends with the command's exit code,
and it ends by itself if this process is killed.
"""

import secrets
import signal
import sys
import time
from typing import TYPE_CHECKING

from tidecell.cli.answers import exit_code
from tidecell.cli.entering.attaching import SHELL, attach, need_terminal
from tidecell.cli.terminal import Data, note, title
from tidecell.client.connection import patiently
from tidecell.client.starting import until_running
from tidecell.messages.states import FINISHED
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.client import Client

_PIPE = "TIDECELL_TERMINAL"
_WAIT = f"""\
mkfifo -m 600 "${_PIPE}" || exit
(sleep 60 && echo "tidecell: its terminal has gone" >&2 && echo 1 >"${_PIPE}") &
exec 9<"${_PIPE}"; rm "${_PIPE}"; kill $!
read -r code <&9; exit "${{code:-129}}"\
"""
# The trap lets this shell outlive the keys that interrupt the command.
_RUN = f"""\
until [ -p "${_PIPE}" ] && [ -O "${_PIPE}" ]; do sleep 0.1; done
exec 9>"${_PIPE}"; unset {_PIPE}; trap : INT QUIT
"$@" 9>&-; code=$?; echo $code >&9; exit $code\
"""
_TIME_TO_END = 10.0


def run_on_terminal(client: "Client", command: list[str] | None, fields: Data) -> int:
    need_terminal()
    if fields.keys() & {"replicas", "array", "ray"}:
        raise InputError("-it is for one replica; `tidecell exec -it` enters any of a gang's")
    env = fields.get("env", {}) | {_PIPE: f"/dev/shm/tidecell-{secrets.token_hex(16)}"}
    # A shell ignores SIGTERM, and has nothing to save.
    own: Data = {"name": f"shell-{secrets.token_hex(3)}", "grace": 2} | fields
    own |= {"env": env, "replicas": 1, "retries": 0}  # Whatever its profile says.
    job = client.submit(_WAIT, **own)["id"]
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        code = None
        if until_running(client, job)["state"] == "running":
            wrapped = ["/bin/sh", "-c", _RUN, "tidecell", *(command or SHELL)]
            try:
                code, _ = attach(client, job, wrapped, stdin=True, has_terminal=True, env={})
            except InputError:
                if client.job(job)["state"] == "running":  # Or else its ending says more.
                    raise
        return _conclude(client, job, code)
    finally:
        # After a restart of the server too, or the job might hold its GPUs for nobody.
        patiently(lambda: client.cancel(job), time.monotonic() + _TIME_TO_END)


def _conclude(client: "Client", job: int, code: int | None) -> int:
    """One that was stopped is not resumed, since its shell would have lost all that it knew."""
    until = time.monotonic() + _TIME_TO_END
    while (found := client.job(job))["state"] == "running" and found["starts"] == 1:
        if time.monotonic() > until:
            break
        time.sleep(0.05)
    if found["state"] not in FINISHED and not found["outcome"]:
        client.cancel(job)
    if found["reason"] and (code is None or found["reason"]["code"] != "failed"):
        note(f"{title(found)} has ended: {found['reason']['message']}")
    ended = client.wait(job)
    sys.stderr.write(client.logs(job))
    return exit_code(ended)
