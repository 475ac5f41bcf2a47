"""The folder in which a machine keeps its settings and keys, as the head or as one that joined."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path
from pydantic import BaseModel, ValidationError

from tidecell.specs import InputError
from tidecell.specs.places import SYSTEM_STATE, beside_state

SYSTEM_NODE = SYSTEM_STATE.with_name("node")
JOIN_PORT = 7471
# The files of a member's folder. Only the head has the authority's key.
TOKEN, CERTIFICATE, KEY = "token", "node.crt", "node.key"
AUTHORITY, AUTHORITY_KEY = "ca.crt", "ca.key"
# Variables for the node's actor: this folder, where it keeps its files, and its account's home.
FOLDER_VARIABLE = "TIDECELL_NODE_FOLDER"
FILES_VARIABLE, HOME_VARIABLE = "TIDECELL_NODE_FILES", "TIDECELL_NODE_HOME"


class Settings(BaseModel):
    """What a machine was told when it joined, or when it became the head."""

    name: str
    files: Path  # Its replicas' folders and its datasets go under this.
    address: str | None = None  # Without one, it is found at each start.
    labels: dict[str, str] = {}
    fake_gpus: int | None = None
    head: str | None = None  # None on the head itself.
    port: int = JOIN_PORT  # On which the head admits machines.
    fingerprint: str = ""  # Of the head's certificate.


class Running(BaseModel):
    """Where a node that has started is."""

    address: str
    ray_address: str


class Member:
    """Only the machine's own account can read the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log, self.lock = folder / "log", folder / "lock"
        self._settings, self._running = folder / "settings.json", folder / "running.json"

    @classmethod
    def head_of(cls, state: Path) -> "Member":
        return cls(state / "ray")

    @classmethod
    def joining(cls, folder: Path | None) -> "Member":
        """A user's folder has the machine's name, since machines often share their homes."""
        own = user_state_path("tidecell-joined") / socket.gethostname()
        return cls((folder or (own if os.geteuid() else SYSTEM_NODE)).expanduser().resolve())

    def exists(self) -> bool:
        return self._settings.exists()

    def settings(self) -> Settings:
        try:
            return Settings.model_validate_json(self._settings.read_bytes())
        except ValidationError:
            raise InputError(f"{self._settings} is damaged; delete it, and start again") from None

    def keep(self, settings: Settings) -> None:
        self.write(self._settings.name, settings.model_dump_json(indent=2))

    def forget(self) -> None:
        for name in (self._settings.name, TOKEN, AUTHORITY, CERTIFICATE, KEY):
            (self.folder / name).unlink(missing_ok=True)

    def read(self, name: str) -> str:
        return (self.folder / name).read_text()

    def write(self, name: str, text: str) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        draft = self.folder / f"{name}.new"
        draft.touch(mode=0o600)
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # It is needed most after a power cut.
        draft.replace(self.folder / name)

    def keeper(self) -> int | None:
        """The id of the process that keeps this node running, if one does."""
        with suppress(FileNotFoundError, ValueError), self.lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read())
        return None

    def running(self) -> Running | None:
        with suppress(FileNotFoundError):
            if self.keeper():
                return Running.model_validate_json(self._running.read_bytes())
        return None

    def publish(self, running: Running | None) -> None:
        if running:
            self.write(self._running.name, running.model_dump_json())
        else:
            self._running.unlink(missing_ok=True)

    def replicas(self) -> int:
        """Of the Ray that runs. Those that ended with an earlier one may have left folders."""
        count, settings = 0, self.settings()
        if self.running():
            since = self.lock.stat().st_mtime
            for folder in settings.files.glob(f"*/{settings.name}/running/attempts/*"):
                with suppress(FileNotFoundError):
                    count += folder.stat().st_mtime >= since
        return count

    def credentials(self) -> dict[str, str]:
        """The variables with which Ray's processes encrypt, and prove that they belong."""
        return {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / TOKEN),
            "RAY_USE_TLS": "1",
            "RAY_TLS_CA_CERT": str(self.folder / AUTHORITY),
            "RAY_TLS_SERVER_CERT": str(self.folder / CERTIFICATE),
            "RAY_TLS_SERVER_KEY": str(self.folder / KEY),
        }


def files_beside(state: Path) -> Path:
    """They cannot be inside it, since jobs that run as other accounts must reach them."""
    return beside_state(state) / "nodes"
