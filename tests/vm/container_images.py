"""Images for the guest's containerd, in the format of `docker save`. They need no registry.

Tidecell's has the Dockerfile's folder, user and variables, on Debian's Python. Like Docker Hub's
image of that name, busybox's has one program under many names.
"""

import json
import os
import shutil
import sys
import tarfile
from hashlib import file_digest, sha256
from io import BytesIO
from pathlib import Path

from tests.vm.debian import Mirror, run
from tests.vm.image import PROJECT, cached, compile_python, pip_for, requirements, site_of

# The guest has no registry. With these names, a pull fails without looking beyond it.
BUSYBOX, PAUSE, TIDECELL = (f"localhost:5000/{name}:1" for name in ("busybox", "pause", "tidecell"))

_RELEASE = "bookworm"  # It has the Dockerfile's version of Python.
_PATH = "PATH=/opt/tidecell/bin:/usr/bin:/bin"
_TIDECELL = {"User": "10001", "Env": [_PATH, "PYTHONUNBUFFERED=1"], "Entrypoint": ["tidecell"]}
_SITE = "opt/tidecell/lib/python3.11/site-packages"
# Process 1 of a pod inherits its orphans, and a shell's `wait` reaps them.
_PAUSE = ["sh", "-c", "trap exit TERM; while :; do sleep 99999 & wait; done"]


def save_images(archive):
    """Tidecell's is of the working tree."""
    layers, source = cached("layers", Path(__file__), _build_layers), archive.with_name("source")
    _install_tidecell(source)
    top = _layer_of(source)
    images = {
        BUSYBOX: ([layers / "busybox.tar"], {"Env": [_PATH]}),
        PAUSE: ([layers / "busybox.tar"], {"Env": [_PATH], "Entrypoint": _PAUSE}),
        TIDECELL: ([layers / "python.tar", top], _TIDECELL),
    }
    with tarfile.open(archive, "w") as tar:
        manifest = [_add_image(tar, name, *image) for name, image in images.items()]
        _add_file(tar, "manifest.json", json.dumps(manifest).encode())
    shutil.rmtree(source)
    top.unlink()


def _build_layers(scratch):
    mirror, built = Mirror(_RELEASE, scratch / "apt"), scratch / "built"
    built.mkdir()
    for name, fill in (("busybox", _fill_busybox), ("python", _fill_python)):
        fill(mirror, root := scratch / name)
        # Every file costs the guest time to unpack.
        shutil.rmtree(root / "usr/share", ignore_errors=True)
        (root / "tmp").mkdir(exist_ok=True)
        (root / "tmp").chmod(0o1777)
        _layer_of(root).rename(built / f"{name}.tar")
    return built


def _fill_busybox(mirror, root):
    mirror.unpack(["busybox-static"], root)
    busybox = root / "bin/busybox"
    for name in set(run(busybox, "--list").split()) - {"busybox"}:
        os.link(busybox, root / "bin" / name)


def _fill_python(mirror, root):
    mirror.unpack(["python3", "libstdc++6", "dash", "coreutils", "openssl"], root)
    _, dependencies, extra = requirements()
    run(*pip_for(root, "install"), "--no-compile", "--target", site_of(root), *dependencies, *extra)
    compile_python(root)
    (root / "opt/tidecell/pyvenv.cfg").write_text("home = /usr/bin\n")
    (root / "opt/tidecell/bin").mkdir()
    (root / "opt/tidecell/bin/python3").symlink_to("/usr/bin/python3")
    (root / "home/tidecell").mkdir(parents=True)
    (root / "etc/passwd").write_text(
        "root:x:0:0::/root:/bin/sh\ntidecell:x:10001:10001::/home/tidecell:/bin/sh\n"
    )


def _install_tidecell(root):
    alone = ["--quiet", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *alone, "--target", root / _SITE, PROJECT)
    (root / _SITE / "bin").rename(root / "opt/tidecell/bin")
    script = root / "opt/tidecell/bin/tidecell"
    script.write_text("#!/opt/tidecell/bin/python3\n" + script.read_text().partition("\n")[2])


def _layer_of(root):
    run("tar", "--owner=0", "--group=0", "-cf", layer := root.with_suffix(".tar"), "-C", root, ".")
    return layer


def _add_image(tar, name, layers, settings):
    digests = []
    for layer in layers:
        with layer.open("rb") as file:
            digests.append(file_digest(file, "sha256").hexdigest())
        if (path := f"{digests[-1]}/layer.tar") not in tar.getnames():
            tar.add(layer, path)
    root = {"type": "layers", "diff_ids": [f"sha256:{each}" for each in digests]}
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": root}
    data = json.dumps(config).encode()
    _add_file(tar, file := f"{sha256(data).hexdigest()}.json", data)
    return {"Config": file, "RepoTags": [name], "Layers": [f"{each}/layer.tar" for each in digests]}


def _add_file(tar, name, data):
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    tar.addfile(entry, BytesIO(data))
