"""`tidecell invite`, `join` and `leave`."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.options import StateOption, connect, pairs, parsed
from tidecell.cli.screen.completion import node_names
from tidecell.cli.terminal import note, say
from tidecell.specs import InputError
from tidecell.specs.base import is_name
from tidecell.specs.errors import quote
from tidecell.specs.hardware import MAX_GPUS_IN_NODE
from tidecell.specs.places import SYSTEM_STATE
from tidecell.specs.quantities import format_seconds, parse_seconds, plural
from tidecell.specs.ray import LONGEST_INVITATION

if TYPE_CHECKING:
    from tidecell.backends.ray.machines.member import Member, Settings

AdvertiseOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="This machine's IPv4 address, as the others reach it."),
]
LabelOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label for this machine's node.")
]


def invite(
    expires: Annotated[str, typer.Option(metavar="TIME", help="How long the line works.")] = "1h",
    state: StateOption = None,
) -> None:
    """Print a line with which other machines join."""
    if not 0 < (lifetime := parsed("expires", parse_seconds, expires)) <= LONGEST_INVITATION:
        raise InputError("--expires is more than 0, and at most 30d")
    url = _heads_own_line(state, lifetime) or connect(state).invite(lifetime)["url"]
    say(f"tidecell join {url}")
    note(f"keep it secret: for {format_seconds(lifetime)} it lets anyone in")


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
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where this machine keeps its keys and settings."),
    ] = None,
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
    node: Annotated[
        str | None,
        typer.Argument(help="For an admin to name another machine.", autocompletion=node_names),
    ] = None,
    now: Annotated[bool, typer.Option("--now", help="Even if work needs the machine.")] = False,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="As it was given to `join`. With a NODE, the server's."),
    ] = None,
) -> None:
    """Take this machine, or the one that is named, out of the cluster that it joined."""
    if node is not None:
        connect(state).leave(node, now)
        say(f"{node} has left. What its jobs wrote stays on its disk")
        return
    with _on_this_machine():
        from tidecell.backends.ray.machines import leaving, starting
        from tidecell.backends.ray.machines.member import Member

        own = Member.joining(state)
        if not (own.exists() and (settings := own.settings()).head):
            raise InputError(
                f"this machine has joined no cluster, by {own.folder}. `tidecell leave NODE` "
                "takes out another, and a head ends with `tidecell up --backend ray --tear-down`"
            )
        if not now and (reason := leaving.reason_to_stay(own)):
            raise InputError(reason)
        starting.stop(own)
        own.forget()
        say(f"{settings.name} has left. What its jobs wrote stays in {settings.files}")


def advertised(text: str | None) -> str | None:
    if text is not None and parsed("advertise", IPv4Address, text).is_unspecified:
        raise InputError(f"--advertise: others cannot reach this machine at {text}")
    return text


def labels_of(items: list[str] | None) -> dict[str, str]:
    return dict(pairs("label", items or [], "KEY=VALUE"))


def _heads_own_line(state: Path | None, lifetime: float) -> str | None:
    """On the head it needs no login, and no server that is running."""
    if sys.platform != "linux" or (os.environ.get("TIDECELL_URL") and not state):
        return None
    from tidecell.backends.ray.machines.member import Member
    from tidecell.client.state import StateFolder

    folder = StateFolder(state)
    is_systems = not (state or os.geteuid() or folder.is_claimed())
    for head in map(Member.head_of, [folder.path] + [SYSTEM_STATE] * is_systems):
        with suppress(OSError):
            if running := head.running():
                from tidecell.backends.ray.machines.invitations import invite

                return invite(head, running.address, lifetime)
    return None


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

    if own.replicas():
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
