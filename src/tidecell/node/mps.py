"""One MPS control daemon for each shared card, which lives as long as the card has sharers.

A daemon serves one Unix account at a time, and its server opens every card that it can see. So a
single one for the machine would hang a second account's job, and tie all cards' faults together.

The supervisor loads this without the package, so it imports only the standard library.
"""

import fcntl
import os
import time

CONTROL = "nvidia-cuda-mps-control"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"

_PATIENCE = 5.0  # For each command, since `terminate_client` is known to hang.


class Sharer:
    """One replica's part in its card's daemon. `folder` is the same for all on that card."""

    def __init__(self, folder: str, uuid: str) -> None:
        self.pipes = ""  # Where the daemon listens, if it could be started.
        self._folder, self._uuid = folder, uuid
        self._terminated: set[int] = set()
        os.makedirs(folder, exist_ok=True)
        # Each sharer holds this lock shared. Only the last can have it alone.
        self._sharers = os.open(f"{folder}/sharers", os.O_RDWR | os.O_CREAT, 0o600)

    def join(self) -> dict[bytes, bytes]:
        """Start the daemon unless it runs. Returns the variables that make a client of it."""
        import tempfile

        with open(f"{self._folder}/pipes", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            fcntl.flock(self._sharers, fcntl.LOCK_SH)
            file.seek(0)
            self.pipes = file.read()
            if not self._is_ours() or self._ask("get_server_list") is None:
                # A socket's path must be short, and the state folder is closed to other accounts.
                self.pipes = tempfile.mkdtemp(prefix="tidecell-mps-")
                os.chmod(self.pipes, 0o711)
                file.truncate(0)
                if self._ask("", "-d") is None:
                    self._remove_pipes()
                    return {}
                file.write(self.pipes)
        # The daemon sees one card, so to its clients that card is the first.
        return {PIPES.encode(): os.fsencode(self.pipes), b"CUDA_VISIBLE_DEVICES": b"0"}

    def terminate(self, pids: list[int]) -> None:
        """End their work on the card. A client that dies in a kernel can corrupt the others."""
        new = set(pids) - self._terminated
        self._terminated |= new
        until = time.monotonic() + _PATIENCE
        for server in self._numbers("get_server_list") if new and self.pipes else ():
            for client in sorted(new.intersection(self._numbers(f"get_client_list {server}"))):
                if time.monotonic() < until:
                    self._ask(f"terminate_client {server} {client}")

    def leave(self) -> None:
        """The last to leave ends the daemon, whose server would keep the card from a reset."""
        try:
            with open(f"{self._folder}/pipes", "r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                fcntl.flock(self._sharers, fcntl.LOCK_UN)
                fcntl.flock(self._sharers, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.pipes = file.read()
                if self.pipes:
                    self._ask("quit")
                    self._remove_pipes()
                file.truncate(0)
                fcntl.flock(self._sharers, fcntl.LOCK_UN)
        except OSError:
            return  # Others still share the card.

    def _is_ours(self) -> bool:
        """After a reboot, anyone could have made a folder of that name."""
        return os.path.isdir(self.pipes) and os.lstat(self.pipes).st_uid == os.geteuid()

    def _remove_pipes(self) -> None:
        import shutil

        shutil.rmtree(self.pipes, ignore_errors=True)
        self.pipes = ""

    def _numbers(self, command: str) -> list[int]:
        return [int(word) for word in (self._ask(command) or "").split() if word.isdigit()]

    def _ask(self, command: str, *options: str) -> str | None:
        """The answer, or None if the command failed."""
        import subprocess

        own = {PIPES: self.pipes, "CUDA_MPS_LOG_DIRECTORY": self.pipes}
        try:
            return (
                subprocess.run(
                    [CONTROL, *options],
                    input=f"{command}\n",
                    # A daemon would keep a pipe open.
                    stdout=subprocess.DEVNULL if options else subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | own | {"CUDA_VISIBLE_DEVICES": self._uuid},
                    timeout=_PATIENCE,
                    check=True,
                    text=True,
                ).stdout
                or ""
            )
        except (OSError, subprocess.SubprocessError):
            return None
