"""The core beside that of the last release. Machines vary twofold, so the two take turns."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

RELEASE = "4b2e99b"
ROOT = Path(__file__).parent.parent
PLACE_AND_RELEASE = "place_and_release(8192)[0] / 2"
LONG_QUEUE = "decide_with_a_long_queue(False, [n / 4 for n in range(1, 33)], exits=100)[0]"


def measure(source, expression):
    """Both run this checkout's benchmark, each on its own source."""
    program = (
        "from tidecell.cli import collect_garbage_seldom; collect_garbage_seldom()\n"
        f"from benchmarks.core import *; print({expression})"
    )
    environment = os.environ | {"PYTHONPATH": str(source)}
    return float(
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment)
    )


def compare(released, expression, repeats):
    sources = released / "src", ROOT / "src"
    runs = [[measure(source, expression) for source in sources] for _ in range(repeats)]
    return map(median, zip(*runs, strict=True))


def main():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        was, now = compare(Path(folder), PLACE_AND_RELEASE, repeats=3)
        print(
            f"place and release: {now:,.0f} pods a second, {now / was:.2f} times {was:,.0f} (1.5)"
        )
        was, now = compare(Path(folder), LONG_QUEUE, repeats=1)
        print(
            f"one decision with 100,000 waiting, of 1,024 requests: {now * 1000:.2f} ms, "
            f"{now / was:.3f} of {was * 1000:.0f} ms (0.1)"
        )
