"""`tidecell up`."""

import gc
import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from ipaddress import IPv4Address, IPv6Address, ip_address
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated

import typer

from tidecell.cli.machines import AdvertiseOption, LabelOption, advertised, labels_of
from tidecell.cli.options import StateOption, pairs
from tidecell.cli.terminal import note
from tidecell.specs import InputError
from tidecell.specs.files import read_documents
from tidecell.specs.hardware import MAX_GPUS_IN_NODE

_HOST = "127.0.0.1"

_log = logging.getLogger("tidecell")

DatabaseOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="TIDECELL_DATABASE",
        help="PostgreSQL's, in place of SQLite. Give one with a password by the variable.",
    ),
]


class Backend(StrEnum):
    """The values of `--backend`."""

    LOCAL = "local"
    KUBERNETES = "kubernetes"
    RAY = "ray"


def up(
    files: Annotated[
        list[Path] | None, typer.Argument(help="YAML files or folders to apply.")
    ] = None,
    state: StateOption = None,
    database: DatabaseOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond loopback it needs TLS, or a proxy's.")
    ] = _HOST,
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key.")] = None,
    behind_proxy: Annotated[
        bool, typer.Option("--behind-proxy", help="Serve plain HTTP to a proxy that adds TLS.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name by which others reach it.")
    ] = None,
    health_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Also serve /healthz and /readyz here, in plain HTTP."),
    ] = None,
    link: Annotated[bool, typer.Option(help="Print links to sign in, and to join.")] = True,
    backend: Annotated[Backend, typer.Option(help="What hosts the replicas.")] = Backend.LOCAL,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="Without it, the service account of the server's pod.")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The head of a Ray of your own, or `auto`."),
    ] = None,
    advertise: AdvertiseOption = None,
    join_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Where machines join; 7471 by default. 0 picks one."),
    ] = None,
    label: LabelOption = None,
    ray_label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Take only Ray's nodes with this.")
    ] = None,
    checkpoints: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder that all Ray's nodes share.")
    ] = None,
    gateway_host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where services take requests.")
    ] = _HOST,
    fake_gpus: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_GPUS_IN_NODE, help="Pretend to have this many GPUs."),
    ] = None,
    until_done: Annotated[
        bool,
        typer.Option("--until-done", help="Exit once every job has finished; 1 if any failed."),
    ] = False,
    tear_down: Annotated[
        bool,
        typer.Option("--tear-down", help="On exit, cancel jobs and delete services and events."),
    ] = False,
) -> None:
    """Run the server in the foreground. Ctrl-C stops it, and leaves running jobs running."""
    if sys.platform != "linux":
        raise InputError("the server runs on Linux only; `tidecell simulate` runs anywhere")
    for flag, is_given, its in (
        ("--fake-gpus", fake_gpus is not None, ["local", "ray"]),
        ("--advertise", advertise, ["ray"]),
        ("--join-port", join_port is not None, ["ray"]),
        ("--label", label, ["ray"]),
        ("--until-done", until_done, ["local", "ray"]),
        ("--tear-down", tear_down, ["local", "ray"]),
        ("--kubeconfig", kubeconfig, ["kubernetes"]),
        ("--ray-address", ray_address, ["ray"]),
        ("--ray-label", ray_label, ["ray"]),
        ("--checkpoints", checkpoints, ["ray"]),
    ):
        if is_given and backend not in its:
            raise InputError(f"{flag} is only for --backend {' or '.join(its)}")
    if ray_address and (advertise or label or (join_port, fake_gpus) != (None, None)):
        raise InputError(
            "--advertise, --join-port, --label and --fake-gpus are for a Ray that Tidecell "
            "starts, and so not with --ray-address"
        )
    head = advertised(advertise), join_port, labels_of(label), fake_gpus
    labels = dict(pairs("ray-label", ray_label or []))
    _address("--gateway-host", gateway_host)
    tls = _checked_tls(tls_cert, tls_key)
    if not (_address("--host", host).is_loopback or tls or behind_proxy):
        raise InputError(
            f"tokens sent to {host} would cross the network in the clear. "
            "Give --tls-cert and --tls-key, or --behind-proxy if a proxy adds TLS"
        )
    is_public = host != _HOST or tls is not None
    documents = read_documents(files or [])

    from tidecell.client.slurm_traces import path_without_commands
    from tidecell.client.state import StateFolder

    if "PATH" in os.environ:  # Work that is submitted with no environment gets the server's.
        os.environ["PATH"] = path_without_commands(os.environ["PATH"])
    folder = StateFolder(state)
    with (
        folder.claimed(),
        _bind(host, port) if is_public else nullcontext() as public,
        _bind(_HOST, 0 if is_public else port) as listener,
        nullcontext()
        if health_port is None
        else _bind(host, health_port, "--health-port") as probes,
        _printing(),
    ):
        # After the claim, so that a client started just after us waits out these slow imports.
        with _uncollected():
            from tidecell.backends.ray.machines.starting import HeadOptions
            from tidecell.node.measuring.counters import allow_open_files
            from tidecell.node.systemd import notify_ready
            from tidecell.server.platforms import Choice
            from tidecell.server.serve import Options, serve
            from tidecell.server.writer import UnavailableError
            from tidecell.store import StoreError

        url = f"http://{_HOST}:{listener.getsockname()[1]}"

        def ready() -> None:
            folder.publish(url)
            notify_ready()
            _log.info("listening on %s, with state and token in %s", url, folder.path)
            if public:
                where = f"[{host}]" if ":" in host else host
                _log.info("and on http%s://%s:%d", "s" * bool(tls), where, public.getsockname()[1])
            if folder.path != StateFolder().path:
                _log.info(
                    "in other terminals: export TIDECELL_STATE=%s", shlex.quote(str(folder.path))
                )
            effect = "every job and service" if tear_down else "leaves running jobs running"
            _log.info("Ctrl-C stops this server and %s", effect)

        def stand_by() -> None:
            folder.stand_by()
            notify_ready()

        allow_open_files()
        try:
            choice = Choice(
                backend.value,
                fake_gpus,
                kubeconfig,
                ray_address,
                labels,
                checkpoints and checkpoints.absolute(),
                gateway_host,
                HeadOptions(*head),
                link,
            )
            options = Options(
                folder.path,
                listener,
                folder.token(),
                documents,
                choice,
                gateway_host,
                until_done,
                tear_down,
                public,
                tls,
                allow_host or (),
                link,
                database,
                probes,
            )
            code = serve(options, ready, stand_by)
        except (StoreError, UnavailableError) as error:
            note(f"{folder.path}: {error}")
            code = 1
    raise typer.Exit(code)


def _address(flag: str, text: str) -> IPv4Address | IPv6Address:
    try:
        return ip_address(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None


def _checked_tls(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise InputError("--tls-cert and --tls-key go together")
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(f"cannot use {certificate} with {key}: {error.strerror}") from None
    return certificate, key


def _bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        if ":" in host:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {cause}; {flag} 0 picks one") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Timed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%H:%M:%S")
        lines = record.getMessage(), *getattr(record, "more", ())
        return "\n".join(f"{when} {line}" for line in lines)


@contextmanager
def _uncollected() -> Iterator[None]:
    """All that imports make is kept, so a collection would only walk it again and again."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


@contextmanager
def _printing() -> Iterator[None]:
    """From a thread, so that a terminal that is paused or gone does not hold up scheduling."""
    queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
    terminal = logging.StreamHandler(sys.stdout)
    terminal.setFormatter(_Timed())
    logging.raiseExceptions = False
    logging.basicConfig(format="%(message)s", handlers=[QueueHandler(queue)])
    _log.setLevel(logging.INFO)
    listener = QueueListener(queue, terminal)
    listener.start()
    try:
        yield
    finally:
        listener.stop()
