"""The variables that a replica is given."""

import os
import re
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from secrets import token_hex

from tidecell.backends.ranks import Rendezvous, rank_variables, workers_of
from tidecell.messages.actions import Launch
from tidecell.specs import FromFile, FromSecret, inheritance

# What a job gets from the server when its submitter sent no environment.
_BASICS = ("PATH", "LANG", "HOME", "USER")
_INHERITED = ("TIDECELL_STATE", "TIDECELL_URL", inheritance.VARIABLE)
_DEFAULTS = "TIDECELL_DEFAULTS"  # Lists the variables that a replica has only by default.
_LONGEST_VALUE = 130_000  # With a longer one, Linux starts no program.
_RANKS = ("RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    """Without the token, and without what a submitter that is itself a replica was given."""
    given = ("TIDECELL_", "PET_") if "TIDECELL_JOB_ID" in environment else ("TIDECELL_",)
    defaults = environment.get(_DEFAULTS, "").split()
    return {
        name: value
        for name, value in environment.items()
        if name in _INHERITED
        or not (name.startswith(given) or name in _RANKS or f"{name}={value}" in defaults)
    }


def variables_of(
    launch: Launch,
    submitters: Mapping[str, str] | None,
    addresses: dict[str, list[str]],
    rendezvous: Rendezvous | None = None,
) -> dict[str, str | FromFile | FromSecret]:
    """The submitter's, under the job's and the role's, under those that describe the replica."""
    if submitters is None:
        basics = _BASICS[:2] if launch.job.account else _BASICS
        submitters = {name: os.environ[name] for name in basics if name in os.environ}
    job, inherited = launch.job, inheritable(submitters)
    stated = job.env | job.all_roles()[launch.role].env
    defaults = _defaults(launch, inherited | stated)
    variables: dict[str, str | FromFile | FromSecret] = {
        **defaults,
        **inherited,
        **rank_variables(launch, addresses, rendezvous),
        **stated,
        _DEFAULTS: " ".join(f"{name}={value}" for name, value in defaults.items()),
        "TIDECELL_JOB_ID": str(launch.workload),
        "TIDECELL_JOB_NAME": job.name,
        "TIDECELL_ROLE": launch.role,
        "TIDECELL_REPLICA": str(launch.replica),
    }
    if not launch.revision:
        variables["TIDECELL_REPLICAS"] = str(len(launch.peers[launch.role]))
        variables["TIDECELL_RESTARTS"] = str(launch.restarts)
    if launch.array_index is not None:
        variables["TIDECELL_ARRAY_INDEX"] = str(launch.array_index)
    for role, listed in addresses.items():
        suffix = re.sub("[^A-Z0-9]", "_", role.upper())
        if len(joined := ",".join(listed)) <= _LONGEST_VALUE:
            variables[f"TIDECELL_ADDRESSES_{suffix}"] = joined
    return variables


def _defaults(launch: Launch, given: Mapping[str, object]) -> dict[str, str]:
    """What a replica gets unless its submitter or its job has set it."""
    threads = launch.cpu // 1000 // workers_of(launch, given)
    defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(max(1, threads))}
    if not (launch.revision or launch.job.ray):
        defaults["PET_NPROC_PER_NODE"] = str(len(launch.gpus) or 1)
        # Otherwise torchrun kills its workers 30 s into a longer grace.
        defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(max(30, ceil(launch.job.grace)))
    return {name: value for name, value in defaults.items() if name not in given}


def ray_token(home: Path) -> dict[str, str]:
    """For a job's own Ray, which then answers nobody else. Raises OSError if it cannot be kept."""
    file = home / "ray-token"
    if not (file.exists() and file.stat().st_size):
        home.mkdir(parents=True, exist_ok=True)
        file.write_text(token_hex(32))
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": file.read_text()}
