"""Refusing the keys of another back end, and the parts of admission that several share."""

from tidecell.backends.protocol import AnyKind
from tidecell.specs import AnyDocument, FromSecret, InputError, Job, Role, Runnable
from tidecell.specs.quantities import Range

_OWN_KEYS = {
    "kubernetes": ("pull_secrets", "pod", "deployment"),
    "ray": ("runtime_env", "archive", "driver"),
}


def refuse_foreign(document: AnyDocument, backend: str) -> None:
    parts = (document, *getattr(document, "roles", {}).values())
    variables = (value for part in parts for value in getattr(part, "env", {}).values())
    needs = [
        (key, its)
        for its, keys in _OWN_KEYS.items()
        for key in keys
        if any(getattr(part, key, None) for part in parts)
    ]
    if any(isinstance(value, FromSecret) for value in variables):
        needs.append(("a variable from a secret", "kubernetes"))
    if getattr(document, "image", None) and not isinstance(document, Runnable):
        needs.append(("image", "kubernetes"))
    if backend == "kubernetes" and getattr(document, "runtime", None):
        needs.append(("runtime", "local or ray"))
    if backend == "kubernetes" and isinstance(document, Job):
        stated = {
            "ray: true": document.ray,
            "own_token": document.own_token,
            "warn_before": document.warn_before is not None,
        }
        needs += [(what, "local or ray") for what, is_stated in stated.items() if is_stated]
    for what, its in needs:
        if its != backend:
            message = f"{document.name}: {what} needs --backend {its}"
            raise InputError(message, (document.kind, document.name))


def with_head(job: AnyKind) -> AnyKind:
    """A job with a Ray of its own, with the head as a role: one that is never shrunk away."""
    if not (isinstance(job, Job) and job.ray):
        return job
    roles, (low, high) = job.roles, job.replicas
    if not roles:
        roles = {"head": Role(resources=job.resources)}
        if high > 1:
            roles["worker"] = Role(replicas=Range(low - 1, high - 1), resources=job.resources)
    name = next((name for name, role in roles.items() if role.leader), next(iter(roles)))
    head, others = roles[name], [role for role in roles.values() if role is not roles[name]]
    if head.replicas != (1, 1) or any(role.command for role in others):
        message = f"{job.name}: with ray: true, role {name} has one replica and the only command"
        raise InputError(message, (job.kind, job.name))
    one = Job(name=job.name)
    update = {"replicas": one.replicas, "resources": one.resources}
    leading = roles | {name: head.model_copy(update={"leader": True})}
    return job.model_copy(
        update=update | {"roles": leading, "command": head.command or job.command}
    )
