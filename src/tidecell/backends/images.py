"""Admitting work in an image on the back ends that run it by Podman."""

import re
from collections.abc import Callable, Iterable

from tidecell.backends.protocol import AnyKind
from tidecell.messages.signals import IMAGE_GPUS, IMAGES, Check
from tidecell.specs import InputError, Job, Runnable
from tidecell.specs.errors import quote
from tidecell.specs.topology import is_mig

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?/)?{_PART}(?:/{_PART})*"
    r"(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?"
)


def with_runtime(document: AnyKind, checks: Callable[[], Iterable[list[Check]]]) -> AnyKind:
    """`checks` gives those of each node. Raises InputError if no node could run its image."""
    if not isinstance(document, Runnable):
        return document
    try:
        if document.has_image:
            job = document if isinstance(document, Job) else document.as_service().replica()
            _check_job(job)
            _check_nodes(job, list(checks()))
        elif key := next((k for k in ("volumes", "folder", "runtime") if getattr(document, k)), ""):
            raise InputError(f"{key} is for work in an image, and it has none")
    except InputError as error:
        raise InputError(f"{document.name}: {error}", (document.kind, document.name)) from None
    update = {"runtime": "podman"} if document.has_image else {}
    return document.model_copy(update=update) if update else document  # type: ignore[return-value]


def _check_job(job: Job) -> None:
    for role in job.all_roles():
        if not (image := job.image_of(role)):
            raise InputError(f"role {role} needs an image, since another role has one")
        if not _IMAGE.fullmatch(image):
            raise InputError(f"{quote(image)} is not an image such as python:3.12")
    if job.runtime_env or job.driver:
        raise InputError("work in an image takes no runtime_env and no driver")
    if job.ray and not (job.command or any(role.command for role in job.roles.values())):
        raise InputError("with ray: true it needs a command")
    if job.folder and not job.folder.startswith("/"):
        raise InputError("its folder must be absolute")
    for path, volume in job.volumes.items():
        if not volume.host_path:
            raise InputError(
                f"a volume that is no host_path, as {path}, needs --backend kubernetes"
            )
        if not re.fullmatch(r"(/[^:,/]+)+/?", path) or re.match(r"/tidecell(/|$)", path):
            raise InputError(f"no volume can be at {quote(path)}; choose a path such as /data")


def _check_nodes(job: Job, nodes: list[list[Check]]) -> None:
    needs = [role.resources for role in job.all_roles().values()]
    uses_gpus = any(each.gpu or any(map(is_mig, each.custom)) for each in needs)
    for name in (IMAGES, IMAGE_GPUS) if uses_gpus else (IMAGES,):
        found = [check for checks in nodes for check in checks if check.name == name]
        if found and not any(check.works for check in found):
            raise InputError(f"no node can run its image: {found[0].detail}")
