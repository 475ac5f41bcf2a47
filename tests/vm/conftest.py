import os
import re
from contextlib import closing

import pytest

from tests.vm.guest import Guest
from tests.vm.image import PROJECT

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
    """A machine on which root has set up the manual's lab, for ann and bob."""
    release = os.environ.get("TIDECELL_TEST_RELEASE", "bookworm")
    with closing(Guest(release, tmp_path_factory.mktemp("guest"))) as guest:
        guest.wait_for_boot()
        guest.run(f"systemctl --version | head -1; {_PRETEND_GPUS}")
        set_up = manual("administration.md", "systemctl enable")
        guest.run(f"cd /root/tidecell\n{set_up}\ntidecell user add bob", "root")
        yield guest
        guest.attempt("journalctl --no-pager -n 80 -u 'tidecell*'")
