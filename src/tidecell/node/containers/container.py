"""The container of one replica, as its supervisor keeps it.

Podman sets the container up, with the image's files and the GPUs' driver, but never starts it. The
supervisor's own children enter it instead. So a replica in an image has the same parent, account,
cgroups, signals and output as any other, and `exec` needs no second way in.

The supervisor loads this without the package, so it imports only the standard library.
"""

import json
import os
import subprocess
from tempfile import TemporaryFile

from .namespaces import Namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PODMAN = "podman"
LAYER = "layer"  # A file in the run's folder. It names the folder that has the container's writes.

_PATIENCE = 300.0
_USUAL_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OPTIONS = (
    *("--replace", "--pull=never", "--no-healthcheck", "--log-driver=none", "--systemd=false"),
    # Replicas reach each other, MPS and their cgroups' limits as they do without an image.
    *("--network=host", "--pid=host", "--ipc=host", "--uts=host", "--cgroupns=host"),
    *("--security-opt=label=disable", "--image-volume=ignore", "--user=0:0", "--workdir=/"),
    # Podman's own process there never runs its program, which only has to exist in any image.
    *("--entrypoint=/proc/self/exe", "--cap-drop=all", "--sdnotify=ignore"),
)


class ContainerError(Exception):
    """It cannot be made."""


class NoImageError(ContainerError):
    """The node does not have the image after all."""


class Container:
    """`order` is the supervisor's."""

    def __init__(self, folder: str, order: "dict[str, Any]") -> None:
        self._folder, self._order, self._asked = folder, order, order["container"]

    def open(self) -> None:
        """Make it, and change the order so that commands run in it. Raises ContainerError."""
        asked, account = self._asked, self._order["account"]
        try:
            [image] = json.loads(self._podman("image", "inspect", asked["image"]))
        except ContainerError:
            raise NoImageError("its image is no longer on this node") from None
        fill_in(self._order, image.get("Config") or {})
        options = [f"--tmpfs={target}:notmpcopyup" for _, target, _ in asked["mounts"]]
        options += [f"--device={device}" for device in asked["devices"]]
        options += [f"--hostuser={account}"] if account else []
        try:
            self._note_layer("")
            self._podman("create", f"--name={asked['name']}", *_OPTIONS, *options, asked["image"])
            self._podman("init", asked["name"])
            [made] = json.loads(self._podman("container", "inspect", asked["name"]))
            self._note_layer((made["GraphDriver"]["Data"] or {}).get("UpperDir", ""))
            namespaces = Namespaces(made["State"]["Pid"], account)
            _attach(namespaces, asked["mounts"])
        except OSError as error:
            raise ContainerError(str(error)) from None
        self._order["enter"] = namespaces.enter

    def remove(self) -> None:
        try:
            self._podman(*removal_of(self._asked["name"]))
            os.unlink(f"{self._folder}/{LAYER}")
        except (ContainerError, OSError):
            return  # The file stays, so the server tries again.

    def _podman(self, *arguments: str) -> bytes:
        try:
            # Not pipes, which the processes that Podman leaves behind could keep open.
            with TemporaryFile() as output, TemporaryFile() as errors:
                code = subprocess.call(
                    [PODMAN, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    env=self._asked["environment"],
                    timeout=_PATIENCE,
                )
                output.seek(0)
                errors.seek(0)
                if code:
                    raise ContainerError(cause_in(errors.read()))
                return output.read()
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ContainerError(f"cannot run Podman: {error}") from None

    def _note_layer(self, path: str) -> None:
        with open(f"{self._folder}/{LAYER}", "w") as file:
            file.write(path)


def removal_of(name: str) -> tuple[str, ...]:
    return "rm", "--force", "--time=0", "--ignore", name


def fill_in(order: "dict[str, Any]", image: "dict[str, Any]") -> None:
    """Take from an image's settings whatever the job does not state."""
    pairs = (os.fsencode(each).partition(b"=") for each in image.get("Env") or ())
    env = {b"PATH": _USUAL_PATH, b"HOME": b"/root"} | {name: value for name, _, value in pairs}
    if order["account"]:
        env[b"HOME"] = b"/tmp"  # The image's own is closed to that account.
    own = [*(image.get("Entrypoint") or ()), *(image.get("Cmd") or ())]
    order["argv"] = order["argv"] or [*map(os.fsencode, own)]
    order["workdir"] = order["workdir"] or os.fsencode(image.get("WorkingDir") or "/")
    order["env"] = env | order["env"] | {b"PWD": order["workdir"]}
    if not order["argv"]:
        raise ContainerError("neither the job nor its image has a command")


def cause_in(errors: bytes) -> str:
    """Podman's last line says what went wrong, after any progress and warnings."""
    lines = errors.decode(errors="replace").strip().splitlines() or ["Podman failed"]
    return lines[-1].removeprefix("Error: ")


def _attach(namespaces: Namespaces, mounts: "list[tuple[str, str, bool]]") -> None:
    """In a process of its own, since there is no way back out of a namespace."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        code = 1
        try:
            namespaces.attach(mounts)
            code = 0
        except OSError as error:
            os.write(writer, os.fsencode(f"{error.filename or 'its folders'}: {error.strerror}"))
        finally:
            os._exit(code)
    os.close(writer)
    with open(reader, errors="replace") as file:
        cause = file.read()
    if os.waitpid(child, 0)[1]:
        raise ContainerError(f"cannot mount {cause or 'its folders'}")
