"""The cluster and the user of a kubeconfig's current context, or of this pod's service account."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import yaml

from tidecell.specs import InputError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Entry(msgspec.Struct, frozen=True):
    """An item of one of the file's named lists."""

    name: str
    cluster: Any = None
    user: Any = None
    context: Any = None
    extension: Any = None
    value: str = ""


class Cluster(msgspec.Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A kubeconfig's entry for an API server."""

    server: str
    tls_server_name: str | None = None
    insecure_skip_tls_verify: bool = False
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    proxy_url: str | None = None
    extensions: list[Entry] | None = None


class Exec(msgspec.Struct, frozen=True, rename="camel"):
    """A kubeconfig's command that prints credentials."""

    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    command: str
    args: list[str] | None = None
    env: list[Entry] | None = None
    install_hint: str = ""
    provide_cluster_info: bool = False


class User(msgspec.Struct, frozen=True, rename="kebab"):
    """A kubeconfig's entry for a user."""

    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: Exec | None = None
    auth_provider: Any = None
    impersonates: str | None = msgspec.field(default=None, name="as")


class _Context(msgspec.Struct, frozen=True):
    cluster: str
    user: str = ""


class _File(msgspec.Struct, frozen=True, rename="kebab"):
    clusters: list[Entry] | None = None
    users: list[Entry] | None = None
    contexts: list[Entry] | None = None
    current_context: str | None = None


class Kubeconfig(NamedTuple):
    """The current context's entries, and the folder that their paths are relative to."""

    cluster: Cluster
    user: User
    folder: Path  # Its paths are relative to this.


T = TypeVar("T")


def read_kubeconfig(path: Path) -> Kubeconfig:
    """Raises OSError or ValueError."""
    try:
        data = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:  # Its message would quote the file, secrets and all.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML") from None
    if data is None:
        raise ValueError("it is empty")
    file = msgspec.convert(data, _File)
    if not file.current_context:
        raise ValueError("it has no current-context")
    context = _find(file.contexts, "context", file.current_context, _Context)
    cluster = _find(file.clusters, "cluster", context.cluster, Cluster)
    user = _find(file.users, "user", context.user, User) if context.user else User()
    if user.auth_provider:
        raise ValueError("its user has an auth-provider; use an exec plugin")
    if user.impersonates:
        raise ValueError("its user impersonates another; use that one's own credentials")
    if not (user.token or "").strip().isprintable():
        raise ValueError("its user's token has a line break or a control character")
    return Kubeconfig(cluster, user, path.absolute().parent)


def service_account() -> Kubeconfig:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{each}") for each in ("HOST", "PORT"))
    if not (host and port and (_SERVICE_ACCOUNT / "token").exists()):
        raise InputError("this is no pod with a service account; give --kubeconfig")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = Cluster(server, certificate_authority="ca.crt")
    return Kubeconfig(cluster, User(token_file="token"), _SERVICE_ACCOUNT)


def _find(entries: list[Entry] | None, kind: str, name: str, model: type[T]) -> T:
    for entry in entries or ():
        if entry.name == name:
            fields = msgspec.convert(getattr(entry, kind) or {}, dict[str, Any])
            for key, value in fields.items():
                # The command base64 wraps its lines, and kubectl reads that.
                if key.endswith("-data") and isinstance(value, str):
                    fields[key] = "".join(value.split())
            return msgspec.convert(fields, model)
    raise ValueError(f"it has no {kind} {name!r}")
