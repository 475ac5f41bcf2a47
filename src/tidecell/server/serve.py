"""One run of the server, from adopting what is there to leaving it for the next."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from tidecell.backends.leader_guard import LeaderGuard
from tidecell.messages.events import Decision, Event, Notice
from tidecell.messages.inputs import Cancel, DeleteEvent, DeleteService
from tidecell.messages.states import FINAL_STATE, State
from tidecell.messages.tunnels import LONGEST_MESSAGE
from tidecell.server.api.app import create_app
from tidecell.server.api.followers import Followers
from tidecell.server.api.health import STANDING_BY, Health
from tidecell.server.api.views import sentence
from tidecell.server.auth.sessions import Sessions
from tidecell.server.auth.unix_login import UnixLogin
from tidecell.server.auth.users import digest_of
from tidecell.server.batch import Batch
from tidecell.server.entering.upgrades import with_upgrades
from tidecell.server.leadership import Leadership
from tidecell.server.managed import ManagedConfiguration
from tidecell.server.notices.notifier import Notifier
from tidecell.server.platforms import Choice, Platform, platform_for
from tidecell.server.services.gateway_link import dismiss_gateway
from tidecell.server.services.serving import Serving
from tidecell.server.startup import StartupFiles
from tidecell.server.supervision import Supervision
from tidecell.server.tasks.garbage import take_over_collections
from tidecell.server.tasks.housekeeping import Housekeeping
from tidecell.server.tasks.periodic import PeriodicTasks
from tidecell.server.tls import follow_renewals
from tidecell.server.writer import Writer
from tidecell.specs import InputError
from tidecell.specs.files import Documents
from tidecell.specs.places import SYSTEM_STATE, beside_state
from tidecell.specs.quantities import plural
from tidecell.store import UNFINISHED, DeposedError, JobFilter, Startup, Store, StoreError
from tidecell.store.folders import begin_in, checked_engine_for, pair

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Options:
    """What `tidecell up` was given."""

    folder: Path
    listener: socket.socket  # Only bound, so that a standby refuses connections.
    token: str
    documents: Documents
    choice: Choice
    gateway_host: str
    until_done: bool = False
    tear_down: bool = False
    public: socket.socket | None = None  # Beside `listener`, which is always on loopback.
    tls: tuple[Path, Path] | None = None  # Its certificate and key.
    host_names: Sequence[str] = ()
    prints_link: bool = True
    database: str | None = field(default=None, repr=False)
    probes: socket.socket | None = None  # Only bound.


class Server:
    """Build it inside the event loop."""

    def __init__(self, options: Options, store: Store, platform: Platform, health: Health) -> None:
        self._health = health
        self._options = options
        self._store = store
        self._failed = self._cut_short = 0
        self._finished = asyncio.Event()
        self._platform = platform
        self._writer = Writer(store, self._platform.connect, self._publish)
        self._serving = Serving(options.folder, options.gateway_host, self._writer)
        self._files = StartupFiles(options.documents, options.folder, self._writer)
        self._managed = platform.sources and ManagedConfiguration(platform.sources, self._writer)
        self._followers = Followers(options.folder)
        self._notifier = Notifier(self._writer)
        self._leaving, self._stored = asyncio.Event(), asyncio.Event()

    def dismiss_gateway(self) -> None:
        self._serving.dismiss_gateway()

    async def run(self, ready: Callable[[], None]) -> int:
        """The exit code. Raises InputError, before it is `ready`, if the documents are refused."""
        token, names = self._options.token, self._options.host_names
        local_url = "http://{}:{}".format(*self._options.listener.getsockname())
        sessions = Sessions(self._writer, local_url)
        api = create_app(self._writer, self._serving, self._followers, token, sessions, names)
        app = self._health.in_front_of(api)
        http = _Http(app)
        public = _Http(app, self._options.tls) if self._options.public else None
        _on_signals(lambda: self._interrupt(http))
        tasks = Supervision(lambda: self._stop(http), self._writer.repeat_actions)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            await self._platform.open(self._writer)
            stack.push_async_callback(tasks.close)
            tasks.start(self._writer.run())
            await self._start()
            self._listen()
            ready()
            self._health.ready()
            if self._options.prints_link:
                _log.info("the console is at %s", local_url + sessions.link_for(digest_of(token)))
            tasks.start(self._serving.run())
            tasks.start(self._notifier.run())
            tasks.start(self._leave(http))
            house = Housekeeping(self._options.folder, self._writer, self._followers)
            tasks.start(PeriodicTasks(self._writer).run(house))
            tasks.start(self._serve_unix_login(app))
            if self._managed:
                tasks.start(self._managed.run())
            if public and self._options.public:
                tasks.start(public.serve([self._options.public]))
            if public and self._options.tls:
                tasks.start(public.follow_renewals(*self._options.tls))
            if self._options.until_done:
                self._failed += self._files.count_failed()
                tasks.start(self._leave_when_done())
            await http.serve([self._options.listener])
        if tasks.has_failed:
            return 1
        self._writer.store_learned()
        return self._take_leave()

    def _listen(self) -> None:
        for each in filter(None, (self._options.listener, self._options.public)):
            try:
                each.listen()
            except OSError as error:
                port = each.getsockname()[1]
                raise InputError(f"cannot listen on port {port}: {error.strerror}") from None

    async def _serve_unix_login(self, app: ASGIApp) -> None:
        """Not before they are of use, since they need a folder beside the state."""
        folder, writer = self._options.folder, self._writer
        while folder != SYSTEM_STATE and not any(u.account for u in writer.access.users.values()):
            await self._stored.wait()
            self._stored.clear()
        try:
            unix_login = UnixLogin(folder, writer, self._options.token)
        except OSError as error:
            _log.error("other accounts cannot log in at %s: %s", beside_state(folder), error)
            return
        await asyncio.gather(unix_login.run(), _Http(app).serve([unix_login.api]))

    async def _close(self) -> None:
        self._health.unready("stopping")
        is_torn_down = False
        with suppress(StoreError):
            is_torn_down = self._options.tear_down and not any(self._left())
        await self._platform.close(is_torn_down)

    async def _start(self) -> None:
        documents = self._options.documents
        if unfinished := self._store.count_unfinished():
            _log.info("adopting %s", plural(unfinished, "unfinished job"))
        await self._writer.perform(self._platform.adopt)
        # So that no new job is put on a GPU that has failed, or that someone else is using.
        await self._serving.measure()
        await self._writer.cleared()  # So that nobody sees part of what the last server began.
        await self._sync_managed()  # The files may need its tenants.
        try:
            await self._files.apply(self._options.tear_down)
        except InputError as error:
            raise InputError(f"{documents.locate(error)}{self._platform.hint(error)}") from None
        await self._sync_managed()  # It may have needed theirs.
        self._platform.begin()
        if self._writer.core.paused:
            _log.info("evictions are paused until `tidecell resume`")
        for node in self._writer.core.nodes():
            if node.state != "ready":
                _log.info("node %s is %s", node.name, node.state)
        for record in self._writer.core.services():
            if record.port:
                url = self._serving.url_of(record.port, record.document.as_service().protocol)
                _log.info("%s is served at %s", record.document.key, url)

    async def _sync_managed(self) -> None:
        if self._managed:
            await self._managed.sync()

    def _publish(self, events: list[Event]) -> None:
        self._stored.set()
        # As one record, since making one costs more than deciding does.
        if lines := [sentence(each) for each in events if isinstance(each, Decision | Notice)]:
            _log.info("%s", lines[0], extra={"more": lines[1:]})
        for event in events:
            if isinstance(event, Decision) and event.kind == "finished" and event.outcome:
                self._failed += FINAL_STATE[event.outcome] is State.FAILED
                self._finished.set()
                if event.online:
                    asyncio.get_running_loop().run_in_executor(
                        None, self._writer.backend.discard, event.workload
                    )

    def _interrupt(self, http: "_Http") -> None:
        if self._leaving.is_set():
            self._stop(http)
        self._leaving.set()

    async def _leave_when_done(self) -> None:
        await self._until(lambda: not (self._writer.backlog or self._store.count_unfinished()))
        await self._notifier.hurry()
        self._leaving.set()

    async def _leave(self, http: "_Http") -> None:
        await self._leaving.wait()
        try:
            if self._options.tear_down:
                if any(self._left()):
                    _log.info("stopping every job and service; Ctrl-C again leaves without waiting")
                self._cut_short = await self._writer.perform(self._tear_down, leads=True)
                await self._until(lambda: not any(self._left()))
        finally:
            self._stop(http)

    def _tear_down(self, batch: Batch) -> int:
        batch.postpone_if_busy()
        jobs = self._store.jobs(JobFilter(states=UNFINISHED))
        for job in reversed(jobs):
            if batch.core.record(job.id):
                batch.accept(Cancel(job.id))
        for event in batch.core.calendar():
            batch.accept(DeleteEvent(event.event.name))
        for service in [each for each in batch.core.services() if not each.deleted]:
            batch.accept(DeleteService(service.id))
        batch.commit.startup = Startup()  # So that the next `up` applies its files anew.
        return len(jobs)

    def _stop(self, http: "_Http") -> None:
        self._health.unready("stopping")
        self._serving.routing.close()
        self._followers.close()
        http.done.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while True:
            with suppress(StoreError):
                if condition():
                    return
            self._finished.clear()
            await self._finished.wait()

    def _left(self) -> tuple[int, int]:
        return self._store.count_unfinished(), self._store.count_services()

    def _take_leave(self) -> int:
        jobs, services = self._left()
        if self._options.until_done and not (jobs or self._cut_short):
            _log.info("all jobs have finished, and %s failed", self._failed or "none")
        if jobs or services:
            counts = [(jobs, "unfinished job"), (services, "service")]
            left = " and ".join(plural(count, noun) for count, noun in counts if count)
            _log.info(
                "stopped with %s. What runs goes on, and the next `tidecell up` adopts it", left
            )
        elif not self._options.until_done or self._cut_short:
            _log.info("stopped; no job is left running")
        return int(self._options.until_done and bool(jobs or self._failed or self._cut_short))


class _Http(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: tuple[Path, Path] | None = None) -> None:
        certificate, key = tls or (None, None)
        config = uvicorn.Config(
            with_upgrades(app),
            lifespan="off",
            ws="wsproto",
            ws_max_size=LONGEST_MESSAGE,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # A client whose own reader has paused answers no ping.
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=3,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        super().__init__(config)
        self.done = asyncio.Event()

    async def follow_renewals(self, certificate: Path, key: Path) -> None:
        if not self.config.loaded:
            self.config.load()
        assert self.config.ssl
        await follow_renewals(self.config.ssl, certificate, key)

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, which is most of an idle server's CPU."""
        await self.done.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again on its way out, cutting our own exit short."""
        yield


def serve(options: Options, ready: Callable[[], None], stand_by: Callable[[], None]) -> int:
    """The exit code. `stand_by` is called if another server leads, and `ready` once this does."""
    take_over_collections()
    # The event loop waits this long for a busy thread, after each system call.
    sys.setswitchinterval(0.001)
    health = Health()
    with health.served_at(options.probes) if options.probes else nullcontext():
        store = Store(checked_engine_for(options.folder, options.database))
        try:
            pair(options.folder, store, options.choice.backend)
            return asyncio.run(_lead(options, store, health, ready, stand_by))
        finally:
            store.close()


async def _lead(
    options: Options,
    store: Store,
    health: Health,
    ready: Callable[[], None],
    stand_by: Callable[[], None],
) -> int:
    leader_guard = LeaderGuard()
    platform = platform_for(options.choice, options.folder, store, leader_guard)

    async def run() -> int:
        begin_in(options.folder, store)
        server, running = Server(options, store, platform, health), asyncio.current_task()
        assert running
        leader_guard.on_deposed = running.cancel
        try:
            return await server.run(ready)
        except asyncio.CancelledError:
            server.dismiss_gateway()
            raise DeposedError(leader_guard.lost) from None

    if not store.lease:
        return await run()
    leadership = Leadership(store.lease, options.folder, leader_guard)
    may_wait = options.choice.backend != "local"

    def give_way() -> None:
        # A gateway from when this server led would never hear of a token's revocation.
        dismiss_gateway(options.folder)
        health.unready(STANDING_BY)
        stand_by()

    winning = asyncio.create_task(leadership.win(give_way if may_wait else None))
    _on_signals(winning.cancel)
    try:
        await winning
    except asyncio.CancelledError:
        return 0
    leadership.keep(deposed=lambda: leader_guard.depose("the database"))
    try:
        store.migrate()  # A newer server may have led meanwhile.
        return await run()
    finally:
        leadership.give_up()


def _on_signals(handle: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, handle)
