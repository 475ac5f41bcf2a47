"""`tidecell invite`, `join` and `leave`. Each acts on the machine where it is run."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.options import StateOption, pairs, parsed
from tidecell.cli.terminal import note, say
from tidecell.specs import InputError
from tidecell.specs.base import is_name
from tidecell.specs.errors import quote
from tidecell.specs.hardware import MAX_GPUS_IN_NODE
from tidecell.specs.places import SYSTEM_STATE
from tidecell.specs.quantities import format_seconds, parse_seconds, plural

if TYPE_CHECKING:
    from tidecell.backends.ray.machines.member import Member, Settings

AdvertiseOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="This machine's IPv4 address, as the others reach it."),
]
LabelOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label for this machine's node.")
]
_FolderOption = Annotated[
    Path | None,
    typer.Option("--state", metavar="DIR", help="Where this machine keeps its keys and settings."),
]
_LONGEST_INVITATION = 30 * 86400


def invite(
    expires: Annotated[str, typer.Option(metavar="TIME", help="How long the line works.")] = "1h",
    state: StateOption = None,
) -> None:
    """On the head, print a line with which other machines join."""
    if not 0 < (lifetime := parsed("expires", parse_seconds, expires)) <= _LONGEST_INVITATION:
        raise InputError("--expires is more than 0, and at most 30d")
    with _on_this_machine():
        from tidecell.backends.ray.machines import invitations
        from tidecell.backends.ray.machines.member import Member
        from tidecell.client.state import StateFolder

        folders = [StateFolder(state).path] + [SYSTEM_STATE] * (not (state or os.geteuid()))
        for head in map(Member.head_of, folders):
            if running := head.running():
                say(f"tidecell join {invitations.invite(head, running.address, lifetime)}")
                note(f"keep it secret: for {format_seconds(lifetime)} it lets anyone in")
                return
    raise InputError(f"no head runs on {folders[0]}; `tidecell up --backend ray` starts one")


def join(
    url: Annotated[
        str | None,
        typer.Argument(help="From `tidecell invite`, or - to read it. With none, it joins again."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The node's; the host name by default.")] = None,
    advertise: AdvertiseOption = None,
    label: LabelOption = None,
    fake_gpus: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_GPUS_IN_NODE, help="Pretend to have this many GPUs."),
    ] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay, and wait for the head if need be.")
    ] = False,
    state: _FolderOption = None,
) -> None:
    """Add this machine to a cluster."""
    if name is not None and not is_name(name):
        raise InputError(f"--name: {quote(name)} is not letters, digits, `.`, `_` and `-`")
    given = {"name": name, "address": advertised(advertise), "fake_gpus": fake_gpus}
    options = given | {"labels": labels_of(label) or None}
    stated = {key: value for key, value in options.items() if value is not None}
    with _on_this_machine():
        from tidecell.backends.ray.machines import starting
        from tidecell.backends.ray.machines.member import Member

        own = Member.joining(state)
        if not (url or own.exists()):
            raise InputError("give the line that `tidecell invite` prints on the head")
        if own.keeper() and (url or stated):
            raise InputError("this machine is in a cluster; `tidecell leave` takes it out")
        if url or stated or not (foreground or own.keeper()):
            _enrol(own, sys.stdin.readline() if url == "-" else url, stated)
        if foreground:
            _stay(own)
        running, settings = starting.start(own), own.settings()
        say(f"{settings.name} is in the cluster of {settings.head}, at {running.address}")


def leave(
    now: Annotated[bool, typer.Option("--now", help="Even if that kills what runs here.")] = False,
    state: _FolderOption = None,
) -> None:
    """Take this machine out of the cluster that it joined."""
    with _on_this_machine():
        from tidecell.backends.ray.machines import starting
        from tidecell.backends.ray.machines.member import Member

        own = Member.joining(state)
        if not (own.exists() and (settings := own.settings()).head):
            raise InputError(
                f"this machine has joined no cluster, by {own.folder}. "
                "A head ends with `tidecell up --backend ray --tear-down`"
            )
        if own.running() and (count := own.replicas()) and not now:
            raise InputError(
                f"{settings.name} runs {plural(count, 'replica')}. `tidecell drain "
                f"{settings.name}` lets work save and move first, and --now kills it"
            )
        starting.stop(own)
        own.forget()
        say(f"{settings.name} has left. What its jobs wrote stays in {settings.files}")


def advertised(text: str | None) -> str | None:
    if text is not None and parsed("advertise", IPv4Address, text).is_unspecified:
        raise InputError(f"--advertise: others cannot reach this machine at {text}")
    return text


def labels_of(items: list[str] | None) -> dict[str, str]:
    return dict(pairs("label", items or [], "KEY=VALUE"))


def _enrol(own: "Member", url: str | None, stated: Mapping[str, object]) -> None:
    """Nothing is kept unless the head admits the machine."""
    from tidecell.backends.ray.machines import checks, enrolment, invitations, member, starting

    settings: Settings
    if url is None:
        settings, ticket = own.settings(), own.read(member.TOKEN)
    else:
        head, port, ticket, fingerprint = invitations.parse(url)
        settings = member.Settings(
            name=starting.host_name(),
            files=member.files_beside(own.folder),
            head=head,
            port=port,
            fingerprint=fingerprint,
        )
    if not own.exists() and (own.folder / member.TOKEN).exists():
        raise InputError(f"{own.folder} is a server's state folder; name another with --state")
    settings = settings.model_copy(update=stated)
    gpus = checks.checked_gpus(settings.fake_gpus)
    enrolment.enrol(own, settings, ticket)
    own.keep(settings)
    count = plural(len(gpus.devices), f"{gpus.model} GPU") if gpus.devices else "no whole GPU"
    note(f"versions and clocks match the head's, and this machine has {count}")
    if silent := gpus.uuids.count(""):
        note(f"{plural(silent, 'GPU')} gave no answer, and will get no work")


def _stay(own: "Member") -> None:
    """It takes over from a keeper in the background, so that systemd has the node."""
    from tidecell.backends.ray.machines import starting

    if own.running() and own.replicas():
        raise InputError("this machine's node runs work in the background; try again once idle")
    starting.stop(own)
    sys.stdout.flush()
    os.execve(sys.executable, starting.keeper_command(own), starting.keeper_environment())


@contextmanager
def _on_this_machine() -> Iterator[None]:
    if sys.platform != "linux":
        raise InputError("a cluster's machines run Linux")
    if not find_spec("ray"):
        raise InputError("Ray is missing; install Tidecell with its extra [ray]")
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from None
