"""Refusing, when it is applied, what could not run on Ray."""

from typing import Any

from ray.runtime_env import RuntimeEnv

from tidecell.backends.archives import Archives
from tidecell.backends.ray.grants import bundle_of
from tidecell.specs import InputError, Job, Runnable
from tidecell.specs.errors import suggest

_KEYS = ("pip", "uv", "conda", "env_vars", "py_modules", "working_dir", "config")


def check(document: Runnable, archives: Archives) -> None:
    try:
        if document.archive and not archives.has(document.archive):
            raise InputError("its archive has not been uploaded")
        if document.runtime_env and document.account not in (None, "root"):
            raise InputError(
                f"Ray would build its runtime_env as root, and not as {document.account}. "
                "Use `env`, and make the environment in the command, as `uv run` does"
            )
        if document.runtime_env:
            _check_runtime_env(document.runtime_env)
        if isinstance(document, Job) and document.driver:
            _check_bundles(document)
    except InputError as error:
        raise InputError(f"{document.name}: {error}", (document.kind, document.name)) from None


def _check_runtime_env(stated: dict[str, Any]) -> None:
    """Ray would look for a file on the server, which is not where it was written."""
    for key, value in stated.items():
        if key not in _KEYS:
            raise InputError(f"runtime_env takes no {key!r} here{suggest(key, _KEYS)}")
        packages = value.get("packages") if isinstance(value, dict) else value
        is_named = key == "conda" and not str(value).endswith((".yml", ".yaml"))
        if key in ("pip", "uv", "conda") and isinstance(packages, str) and not is_named:
            raise InputError(f"runtime_env.{key} takes the packages themselves, and not a file")
        places = value if isinstance(value, list) else [value]
        if key in ("py_modules", "working_dir") and not all("://" in str(p) for p in places):
            raise InputError(f"runtime_env.{key} takes only URIs; a folder goes as the workdir")
    try:
        RuntimeEnv(**stated)
    except (TypeError, ValueError) as error:
        raise InputError(f"runtime_env: {error}") from None


def _check_bundles(job: Job) -> None:
    if job.command or job.ray or job.array or any(role.command for role in job.roles.values()):
        raise InputError("a job with a driver runs no command")
    for role in job.all_roles().values():
        resources, (low, high) = role.resources, role.replicas
        if 0 < resources.gpu < 1:
            raise InputError("a bundle has whole GPUs, which its tasks may then share")
        if resources.cpu is None or resources.memory is None or not bundle_of(resources):
            raise InputError("a bundle states its CPUs and memory, and has some resource")
        if 0 < low < high:
            raise InputError("a group cannot shrink, so further bundles are a role from 0 up")
