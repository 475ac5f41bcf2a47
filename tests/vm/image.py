"""The guest's kernel and disk, made by unpacking Debian's packages. It needs no root and no chroot.

`python -m tests.vm.image RELEASE` builds them. They are kept until what they are made from changes.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

PROJECT = Path(__file__).parents[2]

_HERE = Path(__file__).parent
_CACHE = PROJECT / ".venv/vm"
_PACKAGES = """
    ?essential systemd systemd-sysv dbus dbus-user-session libpam-systemd polkitd login mount
    passwd procps udev python3 python3-venv python-is-python3
"""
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
    inputs = [Path(__file__), _HERE / "agent.py", PROJECT / "requirements-dev.txt"]
    digest = sha256(json.dumps([_requirements(), *map(Path.read_text, inputs)]).encode())
    folder = _CACHE / f"{release}-{digest.hexdigest()[:12]}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=_CACHE) as scratch:
            built = _build(release, Path(scratch))
            for stale in _CACHE.glob(f"{release}-*"):
                shutil.rmtree(stale)
            built.rename(folder)
    return folder


def _build(release, scratch):
    root, built = scratch / "root", scratch / "built"
    built.mkdir()
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for package in _download(release, scratch / "apt"):
        if package.name.startswith("linux-image"):
            _unpack(package, scratch / "kernel")
        else:
            _unpack(package, root)
    next((scratch / "kernel").glob("boot/vmlinuz-*")).rename(built / "kernel")
    _configure(root)
    _add_wheels(root)
    _run("fakeroot", "mke2fs", "-q", "-t", "ext4", "-d", root, built / "root", "4G")
    return built


def _download(release, folder):
    """From this machine's own mirror, with lists that are kept apart from this machine's."""
    listing = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = _run(*listing).split()
    if not mirrors:
        sys.exit("The guest is built on Debian, after `apt-get update`.")
    for name in ("lists/partial", "archives/partial", "none"):
        (folder / name).mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb {mirrors[0]} {release} main\n")
    settings = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": folder / "none",
        "Dir::State": folder,
        "Dir::State::status": os.devnull,
        "Dir::Cache": folder,
        "APT::Architecture": "amd64",
        "APT::Install-Recommends": "false",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    _run("apt-get", *options, "update", "--error-on=any")
    _run("apt-get", *options, "install", "--download-only", "--yes", *_PACKAGES.split())
    kernel = _run("apt-cache", *options, "depends", "linux-image-cloud-amd64").split()
    names = [word for word in kernel[1:] if word.startswith("linux-image")]
    _run("apt-get", *options, "download", names[0], cwd=folder / "archives")
    return sorted(folder.glob("archives/*.deb"))


def _unpack(package, root):
    root.mkdir(exist_ok=True)
    script = 'dpkg-deb --fsys-tarfile "$0" | tar -xp --keep-directory-symlink -C "$1"'
    _run("bash", "-o", "pipefail", "-c", script, package, root)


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


def _add_wheels(root):
    """Tidecell's dependencies are also installed and compiled, which would take the guest long."""
    python = (root / "usr/bin/python3").resolve()
    site = root / "opt/tidecell/lib" / python.name / "site-packages"
    wheels, (build, dependencies) = root / "var/wheels", _requirements()
    target = [
        *("--quiet", "--only-binary=:all:", "--python-version", python.name.removeprefix("python")),
        *("--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"),
        *("--constraint", PROJECT / "requirements-dev.txt"),
    ]
    pip = [sys.executable, "-m", "pip"]
    _run(*pip, "download", *target, "--dest", wheels, *build, *dependencies)
    local = ["--no-index", "--find-links", wheels, "--no-compile", "--target", site]
    _run(*pip, "install", *target, *local, *dependencies, *root.glob("usr/share/*/pip-*.whl"))
    for script in site.glob("bin/pip*"):
        body = script.read_text().partition("\n")[2]
        script.write_text(f"#!/opt/tidecell/bin/python3\n{body}")
    (site / "bin").rename(root / "opt/tidecell/bin")
    libraries = root / "usr/lib/x86_64-linux-gnu"
    _run(
        *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, python),
        *("-m", "compileall", "-q", "-x", "plotly/(graph_objs|validators)/", "-s", root, "-p", "/"),
        *(site, root / "usr/lib" / python.name),
        env={"PYTHONHOME": str(root / "usr")},
    )


def _requirements():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    return project["build-system"]["requires"], project["project"]["dependencies"]


def _run(*command, env=None, cwd=None):
    env = env or os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin", "LC_ALL": "C"}
    return subprocess.check_output(command, text=True, env=env, cwd=cwd)


if __name__ == "__main__":
    print(image_of(sys.argv[1]))
