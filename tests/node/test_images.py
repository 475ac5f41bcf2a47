"""A node's part in running images, with no runtime. `tests/vm/test_images.py` has Podman itself."""

import asyncio
import json
from pathlib import Path

import pytest

from tidecell.messages.actions import Launch, Pull
from tidecell.node.containers import images
from tidecell.node.containers.container import ContainerError, fill_in
from tidecell.node.containers.images import ImageStore
from tidecell.node.containers.orders import in_image
from tidecell.node.gpus import Gpus
from tidecell.node.runs import Order
from tidecell.specs import Job

pytestmark = pytest.mark.anyio

HUB = "docker.io/library/trainer"


class Podman:
    """Its store and a registry, as names of images. An image's digest follows from its id."""

    def __init__(self):
        self.names, self.registry, self.pulled = {}, {}, []

    async def __call__(self, verb, *arguments):
        name = arguments[-1]
        if verb == "pull":
            self.pulled.append(name := name.removeprefix("docker://"))
            if name not in self.registry:
                raise ContainerError("manifest unknown")
            self.names[name] = self.registry[name]
            return self.names[name]
        if verb == "tag":
            self.names[name] = arguments[0]
        elif verb == "rmi":
            self.names.pop(name, None)
        elif (id_ := self.names.get(name, name)) in self.names.values():
            tags = [tag for tag, each in self.names.items() if each == id_]
            return json.dumps([{"Id": id_, "Digest": f"sha256:{id_}", "Size": 1, "RepoTags": tags}])
        else:
            raise ContainerError("image not known")
        return ""


@pytest.fixture
def podman(monkeypatch):
    monkeypatch.setattr(ImageStore, "_podman", podman := Podman())
    monkeypatch.setattr(images, "has_podman", lambda: True)
    return podman


async def pulled(store, *asked):
    answer = asyncio.Future()
    store.pull(Pull("n1", *asked), answer.set_result)
    return await answer


@pytest.mark.parametrize("users_own", [{}, {f"{HUB}:1": "a"}])
async def test_removing_an_image_leaves_the_names_that_a_user_gave_it(podman, users_own):
    podman.registry, podman.names, store = {f"{HUB}:1": "a"}, dict(users_own), ImageStore("x", {})
    pinned = (await pulled(store, "trainer:1")).pinned
    assert (pinned, podman.names) == (f"{HUB}@sha256:a", users_own | {store.tag_of(pinned): "a"})
    store.remove(pinned)
    await asyncio.sleep(0)
    assert podman.names == users_own


async def test_a_name_is_first_one_built_here_and_a_loaded_image_needs_no_registry(podman):
    podman.names, store = {"localhost/mine": "a", f"{HUB}:1": "b"}, ImageStore("x", {})
    assert ((await pulled(store, "mine")).pinned, podman.pulled) == ("localhost/mine@sha256:a", [])
    assert (await pulled(store, "trainer:1")).pinned == f"{HUB}@sha256:b"
    assert (await pulled(store, "trainer:2")).fault == "manifest unknown"
    assert "built or loaded" in (await pulled(store, "localhost/other")).fault


@pytest.mark.parametrize(("tagged", "is_had"), [("a", True), ("b", False)])
async def test_a_digest_that_its_registry_lacks_comes_by_its_tag_only_if_that_is_the_same_image(
    podman, tagged, is_had
):
    podman.registry, store, pinned = (
        {f"{HUB}:1": tagged},
        ImageStore("x", {}),
        f"{HUB}@sha256:built",
    )
    result = await pulled(store, "trainer:1", pinned, "a")
    assert (not result.fault, podman.names) == (
        is_had,
        {store.tag_of(pinned): "a"} if is_had else {},
    )


@pytest.mark.parametrize(
    ("fields", "command", "workdir"),
    [
        ({"folder": "/home/ann"}, ("train",), b"/tidecell/folder"),
        ({"folder": "/home/ann", "workdir": "/srv"}, ("train",), b"/srv"),
        ({"folder": "/home/ann", "workdir": "/home/ann"}, ("train",), b"/tidecell/folder"),
        ({}, ("train",), b"/app"),
        ({"folder": "/home/ann"}, (), b"/app"),
    ],
)
def test_where_it_starts_and_what_it_takes_from_its_image(fields, command, workdir):
    job = Job(name="j", image="trainer", **fields)
    launch = Launch("1.1", 1, job, "main", 0, "local", (1,), 0, 0, 0, None, {})
    env = {"TIDECELL_CHECKPOINT_DIR": "/saved", "TIDECELL_PYTHON": "/python", "A": "job"}
    plain = Order(command, "/saved", env, Path("log"), "main")
    order = in_image(plain, launch, job.folder, ImageStore("x", {}), Gpus((0, 1)))
    assert order.container["devices"] == ["nvidia.com/gpu=all"]
    assert ("/saved", order.env["TIDECELL_CHECKPOINT_DIR"], False) in order.container["mounts"]
    sent = {
        "argv": [each.encode() for each in order.command],
        "workdir": order.workdir.encode(),
        "env": {name.encode(): value.encode() for name, value in order.env.items()},
        "account": "ann",
    }
    image = {"Env": ["A=image", "B=x=y", "HOME=/root"], "Entrypoint": ["run"], "Cmd": ["it"]}
    fill_in(sent, image | {"WorkingDir": "/app"})
    assert (sent["argv"], sent["workdir"]) == ([b"train"] if command else [b"run", b"it"], workdir)
    assert [sent["env"][name] for name in (b"A", b"B", b"HOME")] == [b"job", b"x=y", b"/tmp"]
    assert b"TIDECELL_PYTHON" not in sent["env"]
