"""What the back ends that start plain processes have in common."""

from tidecell.specs import AnyDocument, FromSecret, InputError
from tidecell.specs.containers import CONTAINER_FIELDS


def refuse_pods(document: AnyDocument) -> None:
    for part in (document, *getattr(document, "roles", {}).values()):
        used = [name for name in CONTAINER_FIELDS if getattr(part, name, None)]
        if any(isinstance(value, FromSecret) for value in getattr(part, "env", {}).values()):
            used.append("a variable from a secret")
        if getattr(part, "deployment", None):
            used.append("adopt.deployment")
        if used:
            message = f"{document.name}: {used[0]} needs `tidecell up --backend kubernetes`"
            raise InputError(message, (document.kind, document.name))
