"""Versions of dependencies. Private parts of Ray and PyTorch are used, so others get a message."""

import asyncio
import importlib
import importlib.metadata
import struct
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet

from tidecell.node import private_ray, rendezvous
from tidecell.specs import InputError


def test_what_is_pinned_installs_on_the_oldest_python():
    """Else pip searches without end, as on Debian 12, whose Python is 3.11.2."""
    pins = (Path(__file__).parents[1] / "requirements-dev.txt").read_text().split()
    needs = {
        pin: each.metadata.get("Requires-Python", "")
        for each in importlib.metadata.distributions()
        if (pin := f"{each.name}=={each.version}") in pins
    }
    assert needs
    assert [pin for pin, need in needs.items() if "3.11.0" not in SpecifierSet(need)] == []


def test_the_extras_have_the_bounds_that_the_messages_name():
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    extras = tomllib.loads(text)["project"]["optional-dependencies"]
    for name, version in (("ray", private_ray.RAY_VERSION), ("torch", rendezvous.TORCH_VERSION)):
        major, minor = map(int, version.split("."))
        assert f"{name}>={version},<{major}.{minor + 1}" in extras["ray"] + extras["dev"]


@pytest.mark.parametrize("version", ["2.6.1", "2.62.0", "2.610.0"])
def test_another_ray_is_refused_before_its_private_parts_are_imported(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__=version))
    monkeypatch.delitem(sys.modules, "tidecell.backends.ray.internals", raising=False)
    with pytest.raises(InputError, match=f"this is Ray {version}, but .* of Ray 2.61; install"):
        importlib.import_module("tidecell.backends.ray.internals")


@pytest.mark.parametrize("said", [b"\3\0\0\0\0", struct.pack("=BIB", 0, 0x3C85F7CE, 99)])
def test_the_rendezvous_says_once_which_pytorch_it_knows(capsys, said):
    async def ask():
        async with await asyncio.start_server(rendezvous.Store().attend, "127.0.0.1", 0) as server:
            for _ in range(2):
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
                writer.write(said)
                assert await reader.read() == b""
                writer.close()

    asyncio.run(ask())
    assert capsys.readouterr().err.count("it is made for PyTorch 2.13") == 1
