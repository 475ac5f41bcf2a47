"""A Jupyter server as a job. It listens only on its node's loopback, and asks for a token."""

import secrets
import time
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import httpx

from tidecell.client.forwarding import Forwarding
from tidecell.client.governing import Data
from tidecell.client.starting import until_running
from tidecell.client.workloads import Reference, growing_pauses
from tidecell.messages.states import FINISHED
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.entering import Entering

_TOKEN = "JUPYTER_TOKEN"
_NO_JUPYTER = "Jupyter is not on its PATH; `pip install jupyterlab` there"
_SERVE = f"""\
[ -w "$HOME" ] || export HOME="$(mktemp -d)"
for app in jupyter-lab jupyter-notebook jupyter-server; do
  command -v $app >/dev/null && exec $app --no-browser --allow-root \
--ip=127.0.0.1 --port="$TIDECELL_PORT" --port-retries=0
done
echo '{_NO_JUPYTER}' >&2; exit 127\
"""
# A pod's own files end with it.
_IN_CHECKPOINTS = 'cd "$TIDECELL_CHECKPOINT_DIR"\n'
_LAST_LINES = 3
_USUAL_START = 30.0  # After which the user is told why it does not answer.


def submit_notebook(client: "Entering", fields: Data) -> Data:
    fields = {key: value for key, value in fields.items() if value is not None}
    if taken := fields.keys() & {"command", "replicas", "roles", "array", "ray"}:
        raise InputError(
            f"a notebook is one replica that runs Jupyter, so it takes no {min(taken)}"
        )
    own: Data = {"name": f"notebook-{secrets.token_hex(3)}"} | fields | {"replicas": 1}
    own["env"] = {_TOKEN: secrets.token_hex(24), **fields.get("env", {})}
    has_no_folder = "workdir" not in fields and client.status()["backend"] == "kubernetes"
    return client.submit(_IN_CHECKPOINTS * has_no_folder + _SERVE, **own)


def open_notebook(client: "Entering", job: Reference, local_port: int) -> Forwarding:
    """Once it answers. Its `url` has the token."""
    found = client.job(job)
    if _TOKEN not in found["spec"]["env"]:
        raise InputError(f"{found['name']} ({found['id']}) is not a notebook; use port-forward")
    forwarding = _forward(client, found["id"], local_port)
    try:
        forwarding.is_quiet, pauses, began = True, growing_pauses(), time.monotonic()
        while not _answers(forwarding.url):
            forwarding.is_quiet = time.monotonic() < began + _USUAL_START
            time.sleep(next(pauses))
            _await_start(client, found["id"])
        token = client.exec(found["id"], f'printf %s "${_TOKEN}"')["stdout"]
    except BaseException:
        forwarding.close()
        raise
    forwarding.url, forwarding.is_quiet = f"{forwarding.url}/?{urlencode({'token': token})}", False
    return forwarding


def _forward(client: "Entering", job: int, local_port: int) -> Forwarding:
    while True:
        _await_start(client, job)
        try:
            return client.port_forward(job, local_port=local_port)
        except InputError:
            if client.job(job)["state"] == "running":
                raise


def _await_start(client: "Entering", job: int) -> None:
    if (found := until_running(client, job))["state"] in FINISHED:
        # Where Jupyter never began to serve, its last words say why.
        said = client.logs(job).splitlines()[-_LAST_LINES:] if found["exit_code"] else []
        cause = " ".join(said) or client.why(job)["reason"]["message"]
        raise InputError(f"{found['name']} ({job}) has ended: {cause}")


def _answers(url: str) -> bool:
    try:
        return httpx.get(f"{url}/api", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
