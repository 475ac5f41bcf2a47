import re
import subprocess
from contextlib import closing

import pytest

from tests.vm.guest import Guest
from tests.vm.image import PROJECT

_LAST_RELEASE = "4b2e99b"
_PACK = f"""
    git ls-files -zco --exclude-standard | tar -c --null -T- --ignore-failed-read -f $0
    git archive --prefix=release/ -o $0.old {_LAST_RELEASE}; tar -Af $0 $0.old
"""
_FIRST_STEPS = """
    mkdir /root/tidecell && tar -xf /dev/nvme0n2 -C /root/tidecell --no-same-owner
    mv /root/tidecell/release /opt/release
    fallocate -l 512M /swap && chmod 600 /swap && mkswap /swap && swapon /swap
    systemctl start polkit
    for name in ann bob; do useradd --create-home --shell /bin/bash $name; done
"""
# The guest has no GPU, which is all that this changes.
_PRETEND_GPUS = """
    mkdir -p /etc/systemd/system/tidecell.service.d
    start=$(grep ^ExecStart= /root/tidecell/deploy/tidecell.service)
    printf '[Service]\\nExecStart=\\n%s --fake-gpus 2\\n' "$start" \
        > /etc/systemd/system/tidecell.service.d/gpus.conf
"""


@pytest.fixture(scope="session")
def manual():
    """Finds the one block of commands, on a page of the manual, that has some words."""

    def block(page, words):
        blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (PROJECT / "docs" / page).read_text())
        [found] = [each for each in blocks if words in each]
        return found

    return block


@pytest.fixture(scope="session")
def guest(tmp_path_factory, manual):
    """A machine on which root has set up the manual's lab, for ann and bob.

    It has the project's files in /root/tidecell, and the last release's in /opt/release.
    """
    source = tmp_path_factory.mktemp("guest") / "source.tar"
    subprocess.run(["sh", "-ec", _PACK, source], cwd=PROJECT, check=True)
    with closing(Guest(source, "-smp 2 -m 1536M")) as guest:
        guest.wait_for_boot()
        guest.run(_FIRST_STEPS)
        guest.run(f"systemctl --version | head -1; {_PRETEND_GPUS}")
        set_up = manual("administration.md", "systemctl enable")
        guest.run(f"cd /root/tidecell\n{set_up}\ntidecell user add bob", "root")
        yield guest
        guest.attempt("journalctl --no-pager -n 80 -u 'tidecell*'")
