"""The images that one node keeps in Podman's store.

The store may be a user's own. So each image is held by a tag of Tidecell's, and removing that tag
deletes the image only if nobody else has given it a name.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from hashlib import sha256
from subprocess import DEVNULL, PIPE
from typing import Any

from tidecell.messages.actions import Pull
from tidecell.messages.inputs import Pulled
from tidecell.node.containers.container import PODMAN, ContainerError, cause_in, removal_of
from tidecell.node.containers.runtime import NO_PODMAN, has_podman
from tidecell.specs.containers import repository_of, version_of

_PATIENCE = 2 * 3600.0
_BUILT_HERE = "localhost/"  # Podman's name for no registry.

_log = logging.getLogger(__name__)

_Image = dict[str, Any]


class ImageStore:
    """Use it inside an event loop. `label` tells one state folder's tags from another's.

    Podman finds its store and its credentials by `environment`.
    """

    def __init__(self, label: str, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self._label = label
        self._pulls: dict[str, asyncio.Task[Pulled]] = {}
        self._removals: set[asyncio.Task[None]] = set()

    def tag_of(self, pinned: str) -> str:
        return f"{_BUILT_HERE}tidecell-{self._label}:{sha256(pinned.encode()).hexdigest()[:32]}"

    def container_of(self, attempt: str) -> str:
        return f"tidecell-{self._label}-{attempt}"

    def pull(self, pull: Pull, tell: Callable[[Pulled], None]) -> None:
        """A pull that is asked for again while it runs is done once, and told to each who asked."""
        task = self._pulls.get(pull.reference)
        if not task or task.done():
            self._pulls = {key: each for key, each in self._pulls.items() if not each.done()}
            task = self._pulls[pull.reference] = asyncio.create_task(self._pull(pull))
        task.add_done_callback(lambda done: None if done.cancelled() else tell(done.result()))

    def remove(self, pinned: str) -> None:
        self._in_background(self._remove("rmi", "--ignore", self.tag_of(pinned)))

    def remove_container(self, attempt: str) -> None:
        """For one whose supervisor did not live to do it."""
        self._in_background(self._remove(*removal_of(self.container_of(attempt))))

    def close(self) -> None:
        for task in (*self._pulls.values(), *self._removals):
            task.cancel()

    def _in_background(self, removal: Coroutine[None, None, None]) -> None:
        self._removals.add(task := asyncio.create_task(removal))
        task.add_done_callback(self._removals.discard)

    async def _pull(self, pull: Pull) -> Pulled:
        result = Pulled(pull.node, pull.reference)
        if not has_podman():
            result.fault, result.is_nodes_fault = NO_PODMAN, True
            return result
        if self._removals:  # One of them may be of this very image.
            await asyncio.wait(self._removals)
        try:
            async with asyncio.timeout(_PATIENCE):
                result.pinned, image = await (
                    self._exactly(pull) if pull.pinned else self._now(pull)
                )
            result.image_id, result.size = image["Id"], image["Size"]
        except TimeoutError:
            result.fault = "it took more than two hours"
        except Exception as error:  # Whatever it is, work waits for an answer.
            result.fault = str(error)
        return result

    async def _now(self, pull: Pull) -> tuple[str, _Image]:
        """What its name stands for just now."""
        repository, version = repository_of(pull.image), version_of(pull.image)
        if version.startswith("@"):
            pinned = repository + version
            return pinned, await self._inspect(self.tag_of(pinned)) or await self._fetch(
                pinned, pinned
            )
        # As for Podman, a name with no registry is first that of an image that was built here.
        built = _BUILT_HERE + pull.image.removeprefix(_BUILT_HERE)
        if image := await self._inspect(built):
            repository = repository_of(built)
        elif repository.startswith(_BUILT_HERE):
            raise ContainerError("no image of that name has been built or loaded there")
        else:
            image = await self._fetch(repository + version)
        await self._hold(image, pinned := f"{repository}@{image['Digest']}")
        return pinned, image

    async def _exactly(self, pull: Pull) -> tuple[str, _Image]:
        """An image that was built and then pushed has a digest that its registry does not know."""
        pinned = pull.pinned
        if image := await self._inspect(self.tag_of(pinned)) or await self._inspect(pull.image_id):
            await self._hold(image, pinned)
            return pinned, image
        if pinned.startswith(_BUILT_HERE):
            raise ContainerError("it was built on another machine; push it to a registry")
        try:
            return pinned, await self._fetch(pinned, pinned)
        except ContainerError:
            name = repository_of(pull.image) + version_of(pull.image)
            if name == pinned:
                raise
            return pinned, await self._fetch(name, pinned, pull.image_id)

    async def _fetch(self, name: str, pinned: str = "", expected: str = "") -> _Image:
        before = await self._inspect(name)
        try:
            # With the transport, no name can stand for a file of this machine.
            image_id = (await self._podman("pull", "--quiet", f"docker://{name}")).split()[-1]
        except ContainerError:
            if not before:
                raise
            image_id = before["Id"]  # It was loaded by hand, as on a machine with no network.
        [image] = json.loads(await self._podman("image", "inspect", image_id))
        if expected and image["Id"] != expected:
            if not before:
                await self._remove("rmi", name)
            raise ContainerError("its registry no longer has the digest that it was pinned to")
        await self._hold(image, pinned or f"{repository_of(name)}@{image['Digest']}")
        if not before:
            await self._remove("rmi", name)  # That takes away only the name.
        return dict(image)

    async def _hold(self, image: _Image, pinned: str) -> None:
        if self.tag_of(pinned) not in (image["RepoTags"] or ()):
            await self._podman("tag", image["Id"], self.tag_of(pinned))
            image["RepoTags"] = [self.tag_of(pinned)]

    async def _inspect(self, name: str) -> _Image | None:
        with suppress(ContainerError):
            return dict(json.loads(await self._podman("image", "inspect", name))[0])
        return None

    async def _remove(self, *arguments: str) -> None:
        try:
            await self._podman(*arguments)
        except (ContainerError, OSError) as error:
            _log.warning("cannot remove %s: %s", arguments[-1], error)

    async def _podman(self, *arguments: str) -> str:
        process = await asyncio.create_subprocess_exec(
            PODMAN,
            *arguments,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            cwd="/",
            env=self.environment,
            start_new_session=True,
        )
        try:
            output, errors = await process.communicate()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.terminate()
        if process.returncode:
            raise ContainerError(cause_in(errors))
        return output.decode()
