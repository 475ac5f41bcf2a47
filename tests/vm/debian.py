"""Unpacking Debian's packages into a folder, without installing them or running their scripts."""

import os
import subprocess
import sys


class Mirror:
    """This machine's own mirror, with lists that are kept apart from this machine's."""

    def __init__(self, release, folder):
        listing = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirrors = run(*listing).split()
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
        self._options = [f"-o{name}={value}" for name, value in settings.items()]
        self._archives = folder / "archives"
        run("apt-get", *self._options, "update", "--error-on=any")

    def unpack(self, packages, root):
        """Makes a root file system of them and all that they depend on."""
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        run("apt-get", *self._options, "install", "--download-only", "--yes", *packages)
        self._unpack_downloads(root)

    def unpack_kernel(self, folder):
        needs = run("apt-cache", *self._options, "depends", "linux-image-cloud-amd64").split()
        name = next(word for word in needs[1:] if word.startswith("linux-image"))
        run("apt-get", *self._options, "download", name, cwd=self._archives)
        folder.mkdir()
        self._unpack_downloads(folder)

    def _unpack_downloads(self, folder):
        script = 'dpkg-deb --fsys-tarfile "$0" | tar -xp --keep-directory-symlink -C "$1"'
        for package in sorted(self._archives.glob("*.deb")):
            run("bash", "-o", "pipefail", "-c", script, package, folder)
            package.unlink()


def run(*command, env=None, cwd=None):
    env = env or os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin", "LC_ALL": "C"}
    return subprocess.check_output(command, text=True, env=env, cwd=cwd)
