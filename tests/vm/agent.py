"""Runs in the guest, as root. It runs each script that comes over the second serial port."""

import json
import subprocess
import tty
from pathlib import Path
from tempfile import TemporaryFile

PORT = Path("/dev/ttyS1")


def run(script):
    # With a pipe for its output, it would wait for whatever the script leaves running.
    with TemporaryFile("a+", errors="replace") as output:
        command = ["choom", "-n", "0", "--", "bash", "-ec", script]
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return code, output.read()


if __name__ == "__main__":
    with PORT.open() as requests, PORT.open("w") as answers:
        tty.setraw(requests)
        print(json.dumps([0, "ready"]), file=answers, flush=True)
        for line in requests:
            print(json.dumps(run(json.loads(line))), file=answers, flush=True)
