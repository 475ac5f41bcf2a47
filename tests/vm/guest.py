"""A QEMU guest with systemd, cgroup v2 and swap. It has no network device."""

import json
import shlex
import socket
import subprocess
import time

from tests.vm.image import PROJECT, image_of

_PATIENCE = 1200  # Seconds. The guest is emulated, and about 14 times slower than its host.
_LAST_RELEASE = "4b2e99b"
_KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rootwait rw cgroup_no_v1=all mitigations=off tsc=reliable no_timer_check "
    "console=ttyS0 quiet systemd.mask=serial-getty@ttyS0.service"
)
_FIRST_STEPS = """
    mkdir /root/tidecell && tar -xf /dev/nvme0n2 -C /root/tidecell --no-same-owner
    mv /root/tidecell/release /opt/release
    fallocate -l 512M /swap && chmod 600 /swap && mkswap /swap && swapon /swap
    systemctl start polkit
    for name in ann bob; do useradd --create-home --shell /bin/bash $name; done
"""


class Guest:
    """It has the project's files in /root/tidecell, and the last release's in /opt/release."""

    def __init__(self, release, folder):
        image, source = image_of(release), folder / "source.tar"
        pack = "git ls-files -zco --exclude-standard | tar -c --null -T- --ignore-failed-read -f $0"
        pack += f"; git archive --prefix=release/ -o $0.old {_LAST_RELEASE}; tar -Af $0 $0.old"
        subprocess.run(["sh", "-ec", pack, source], cwd=PROJECT, check=True)
        ours, theirs = socket.socketpair()
        options = f"""
            -accel tcg -cpu Nehalem -smp 2 -m 1536M -nic none -nodefaults -display none -no-reboot
            -kernel {image}/kernel -append '{_KERNEL_ARGUMENTS}' -snapshot
            -drive file={image}/root,format=raw,if=none,id=root
            -drive file={source},format=raw,if=none,id=source
            -device nvme,serial=disk -device nvme-ns,drive=root -device nvme-ns,drive=source
            -serial file:{folder}/console.log
            -chardev socket,id=agent,fd={theirs.fileno()} -serial chardev:agent
        """
        with ours, theirs:
            command = ["setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", *shlex.split(options)]
            self._qemu = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            ours.settimeout(_PATIENCE)
            self._port = ours.makefile("rw")

    def wait_for_boot(self):
        self._port.readline()
        self.run(_FIRST_STEPS)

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
