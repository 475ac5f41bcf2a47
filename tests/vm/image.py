"""The guest's kernel and disk, made by unpacking Debian's packages. It needs no root and no chroot.

`python -m tests.vm.image RELEASE` builds them. They are kept until what they are made from changes.
"""

import json
import shutil
import sys
import tomllib
from functools import partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.vm.debian import Mirror, run

PROJECT = Path(__file__).parents[2]

_HERE = Path(__file__).parent
_CACHE = PROJECT / ".venv/vm"
_PACKAGES = """
    ?essential systemd systemd-sysv dbus dbus-user-session libpam-systemd polkitd login mount
    passwd procps udev python3 python3-venv python-is-python3
    containerd runc containernetworking-plugins iproute2 kmod curl
    podman crun uidmap docker-registry
"""
_MODULES = ("overlay", "veth")
_FILES = {
    "etc/hostname": "lab",
    "etc/hosts": "127.0.0.1 localhost lab",
    "etc/machine-id": "1" * 32,
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files",
    "etc/pam.d/common-account": "account required pam_permit.so",
    "etc/pam.d/common-auth": "auth required pam_unix.so",
    "etc/pam.d/common-password": "password required pam_unix.so",
    "etc/pam.d/common-session": "session required pam_unix.so\nsession required pam_systemd.so",
    "etc/pam.d/common-session-noninteractive": "session required pam_unix.so",
    "etc/pip.conf": "[global]\nquiet = 1\nno-index = true\nfind-links = /var/wheels",
    "etc/systemd/system/guest-agent.service": (
        "[Unit]\nAfter=systemd-logind.service\n"
        "[Service]\nExecStart=python3 /usr/local/lib/agent.py\nOOMScoreAdjust=-1000"
    ),
}


def image_of(release):
    """A folder that has `kernel` and `root`."""
    return cached(release, _HERE / "agent.py", partial(_build, release))


def cached(name, recipe, build):
    """The folder that `build` makes in a scratch folder. A change to `recipe` makes it anew."""
    inputs = [Path(__file__), _HERE / "debian.py", recipe, PROJECT / "requirements-dev.txt"]
    digest = sha256(json.dumps([requirements(), *map(Path.read_text, inputs)]).encode())
    folder = _CACHE / f"{name}-{digest.hexdigest()[:12]}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=_CACHE) as scratch:
            built = build(Path(scratch))
            for stale in _CACHE.glob(f"{name}-*"):
                shutil.rmtree(stale)
            built.rename(folder)
    return folder


def _build(release, scratch):
    root, built = scratch / "root", scratch / "built"
    built.mkdir()
    mirror = Mirror(release, scratch / "apt")
    mirror.unpack(_PACKAGES.split(), root)
    mirror.unpack_kernel(kernel := scratch / "kernel")
    next(kernel.glob("boot/vmlinuz-*")).rename(built / "kernel")
    (root / "opt/modules").mkdir(parents=True)
    for name in _MODULES:
        shutil.copy(next(kernel.rglob(f"{name}.ko*")), root / "opt/modules")
    _configure(root)
    build, dependencies, _ = requirements()
    run(*pip_for(root, "download"), "--dest", root / "var/wheels", *build, *dependencies)
    _install_dependencies(root)
    make_disk(root, built / "root")
    return built


def make_disk(folder, file):
    run("fakeroot", "mke2fs", "-q", "-t", "ext4", "-d", folder, file, "8G")


def _configure(root):
    """Does what the packages' own scripts would have done."""
    for name, text in _FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    if not (root / "var/run").is_symlink():
        shutil.rmtree(root / "var/run", ignore_errors=True)
        (root / "var/run").symlink_to("/run")
    certificates = root.glob("usr/share/ca-certificates/*/*.crt")  # pip loads them, even offline.
    (root / "etc/ssl/certs/ca-certificates.crt").write_text(
        "".join(map(Path.read_text, certificates))
    )
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    shutil.copy(root / "usr/share/base-files/profile", root / "etc")
    for name in ("bin", "lib"):
        (root / "usr/local" / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(_HERE / "agent.py", root / "usr/local/lib")
    wanted = root / "etc/systemd/system/multi-user.target.wants"
    wanted.mkdir(exist_ok=True)
    (wanted / "guest-agent.service").symlink_to("../guest-agent.service")


def _install_dependencies(root):
    """Installing and compiling them would take the guest long."""
    site, (_, dependencies, _) = site_of(root), requirements()
    local = ["--no-index", "--find-links", root / "var/wheels", "--no-compile", "--target", site]
    run(*pip_for(root, "install"), *local, *dependencies, *root.glob("usr/share/*/pip-*.whl"))
    for script in site.glob("bin/pip*"):
        body = script.read_text().partition("\n")[2]
        script.write_text(f"#!/opt/tidecell/bin/python3\n{body}")
    (site / "bin").rename(root / "opt/tidecell/bin")
    compile_python(root)


def site_of(root):
    return root / "opt/tidecell/lib" / _python_of(root).name / "site-packages"


def pip_for(root, verb):
    """A pip command that picks wheels for the Python in `root`."""
    version = _python_of(root).name.removeprefix("python")
    return [
        *(sys.executable, "-m", "pip", verb, "--quiet", "--only-binary=:all:"),
        *("--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"),
        *("--python-version", version, "--constraint", PROJECT / "requirements-dev.txt"),
    ]


def compile_python(root):
    python, libraries = _python_of(root), root / "usr/lib/x86_64-linux-gnu"
    run(
        *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, python),
        *("-m", "compileall", "-q", "-s", root, "-p", "/"),
        *(site_of(root), root / "usr/lib" / python.name),
        env={"PYTHONHOME": str(root / "usr")},
    )


def _python_of(root):
    return (root / "usr/bin/python3").resolve()


def requirements():
    """What Tidecell needs to be built, to run, and to run on Kubernetes."""
    file = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    project = file["project"]
    extra = project["optional-dependencies"]["kubernetes"]
    return file["build-system"]["requires"], project["dependencies"], extra


if __name__ == "__main__":
    print(image_of(sys.argv[1]))
