"""The state folder, as the place where a server and its clients meet."""

import fcntl
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from platformdirs import user_state_path

from tidecell.specs import InputError
from tidecell.specs.mounts import network_mount_of
from tidecell.specs.places import PROGRESS_FILE

# A client holds the lock for an instant, to see whether a server does.
_LOCK_TRIES, _LOCK_PAUSE = 20, 0.05
_DEAD_AFTER = 600.0
_ADVICE = "name a folder on a local disk with --state or TIDECELL_STATE"


class StateFolder:
    """The files in it by which a client finds the server, and a server claims the folder."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("TIDECELL_STATE") or user_state_path("tidecell")
        self.path = Path(chosen).expanduser().resolve()
        self._lock, self._token, self._url = (self.path / n for n in ("lock", "token", "url"))
        self._standby, self._host = self.path / "standby", self.path / "host"

    def token(self) -> str:
        return self._token.read_text().strip()

    def url(self) -> str | None:
        """Nothing unless a server is running, since anyone may listen where a dead one did."""
        try:
            return self._url.read_text().strip() if self.is_claimed() else None
        except FileNotFoundError:
            return None

    def login(self) -> dict[str, str] | None:
        """The `url`, the `token` and any `ca` of the server that its user has logged in to."""
        try:
            return dict(json.loads((self.path / "login").read_bytes()))
        except FileNotFoundError:
            return None
        except ValueError:
            raise InputError(f"{self.path / 'login'} is damaged; log in again") from None

    def keep_login(self, login: dict[str, str] | None) -> None:
        if login:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write_private(self.path / "login", json.dumps(login))
        else:
            (self.path / "login").unlink(missing_ok=True)

    def is_standing_by(self) -> bool:
        return self._standby.exists() and self.is_claimed()

    def is_claimed(self) -> bool:
        """By a server on this machine."""
        return self._lock.exists() and not self._is_free() and not self.other_host()

    def other_host(self) -> str | None:
        """The machine that used it last, if that is another which shares it over the network."""
        try:
            host = self._host.read_text().strip()
        except FileNotFoundError:
            return None
        return host if host != socket.gethostname() and network_mount_of(self.path) else None

    def check_unlocked_elsewhere(self) -> None:
        """Raises InputError if another machine's server may be running, unseen by locks here."""
        mount = network_mount_of(self.path)
        if mount and not mount.shares_locks and self.other_host() and self._url.exists():
            # One that crashed leaves its URL too, and its container may come back by a new name.
            signs = (each for each in (self._url, self.path / PROGRESS_FILE) if each.exists())
            if any(time.time() < each.stat().st_mtime + _DEAD_AFTER for each in signs):
                raise self._shared_error("may be running a server")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder private, give it a token, and keep other servers out of it."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._make_private()
                self._take(stack.enter_context(self._lock.open("a")).fileno())
                self._take_from_other_host()
                self._withdraw()
                if not (self._token.exists() and self.token()):
                    _write_private(self._token, secrets.token_urlsafe(32))
            except OSError as error:
                advice = f"; {_ADVICE}" if network_mount_of(self.path) else ""
                message = f"cannot keep state in {self.path}: {error.strerror}{advice}"
                raise InputError(message) from None
            stack.callback(self._withdraw)
            yield

    def publish(self, url: str) -> None:
        try:
            _write_private(self._url, url)
        except OSError as error:
            raise InputError(f"cannot keep state in {self.path}: {error.strerror}") from None
        self._standby.unlink(missing_ok=True)

    def stand_by(self) -> None:
        self._standby.touch()

    def _withdraw(self) -> None:
        for file in (self._url, self._standby):
            file.unlink(missing_ok=True)

    def _make_private(self) -> None:
        status = self.path.stat()
        # Such as /tmp: closing it would break its other users, and leaving it open is unsafe.
        if status.st_uid != os.geteuid() or status.st_mode & 0o1000:
            raise InputError(f"{self.path} is shared with others; name a folder inside it")
        self.path.chmod(0o700)
        if (mount := network_mount_of(self.path)) and self.path.stat().st_mode & 0o077:
            raise InputError(f"{self.path} cannot be made private on {mount.kind}; {_ADVICE}")

    def _take_from_other_host(self) -> None:
        self.check_unlocked_elsewhere()
        # From here they would look lost, and would be started a second time.
        if self.other_host() and any(self.path.glob("running/attempts/*")):
            raise self._shared_error("has replicas that only a server there can adopt")
        if network_mount_of(self.path) and (self.other_host() or not self._host.exists()):
            _write_private(self._host, socket.gethostname())

    def _shared_error(self, what: str) -> InputError:
        return InputError(
            f"{self.path} is shared over the network with {self.other_host()}, which {what}. "
            f"Do this there, or give this machine a folder of its own with --state. "
            f"If that machine is gone for good, delete {self._host}"
        )

    def _take(self, lock: int) -> None:
        for _ in range(_LOCK_TRIES):
            if _try_lock(lock, fcntl.LOCK_EX):
                return
            time.sleep(_LOCK_PAUSE)
        host = self.other_host()
        where = f", on {host}; give this machine a folder of its own with --state" if host else ""
        raise InputError(f"a server is already running on the state folder {self.path}{where}")

    def _is_free(self) -> bool:
        with self._lock.open() as lock:
            return _try_lock(lock.fileno(), fcntl.LOCK_SH)


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_private(file: Path, text: str) -> None:
    draft = file.with_suffix(".new")
    draft.touch(mode=0o600)
    draft.write_text(f"{text}\n")
    draft.replace(file)
