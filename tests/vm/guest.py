"""A QEMU guest with systemd and cgroup v2. It has no network device."""

import json
import os
import shlex
import socket
import subprocess
import time

from tests.vm.image import image_of

_PATIENCE = 1200  # Seconds. The guest is emulated, and about 14 times slower than its host.
_KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rootwait rw cgroup_no_v1=all mitigations=off tsc=reliable no_timer_check "
    "console=ttyS0 quiet systemd.mask=serial-getty@ttyS0.service"
)


class Guest:
    """The file `disk` is its /dev/nvme0n2, and `hardware` has more options for QEMU."""

    def __init__(self, disk, hardware):
        image = image_of(os.environ.get("TIDECELL_TEST_RELEASE", "bookworm"))
        ours, theirs = socket.socketpair()
        options = f"""
            -accel tcg -cpu Nehalem {hardware} -nic none -nodefaults -display none -no-reboot
            -kernel {image}/kernel -append '{_KERNEL_ARGUMENTS}' -snapshot
            -drive file={image}/root,format=raw,if=none,id=root
            -drive file={disk},format=raw,if=none,id=files
            -device nvme,serial=disk -device nvme-ns,drive=root -device nvme-ns,drive=files
            -serial file:{disk.parent}/console.log
            -chardev socket,id=agent,fd={theirs.fileno()} -serial chardev:agent
        """
        with ours, theirs:
            command = ["setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", *shlex.split(options)]
            self._qemu = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            ours.settimeout(_PATIENCE)
            self._port = ours.makefile("rw")

    def wait_for_boot(self):
        self._port.readline()

    def attempt(self, script, account=None):
        """Its exit code and output. An account logs in for it, through PAM, and then logs out."""
        if account:
            script = shlex.join(["su", "--login", account, "--command", f"set -e\n{script}"])
        began = time.monotonic()
        print(json.dumps(script), file=self._port, flush=True)
        code, output = json.loads(self._port.readline())
        print(f"$ {script.strip()}\n{output}[{code}, {time.monotonic() - began:.0f} s]", flush=True)
        return code, output

    def run(self, script, account=None):
        code, output = self.attempt(script, account)
        assert code == 0, output
        return output.strip()

    def until(self, condition, account=None):
        loop = f"until {condition}; do [ $SECONDS -lt {_PATIENCE // 4} ]; sleep 2; done"
        return self.run(loop, account)

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        self._port.close()
