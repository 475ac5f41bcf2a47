"""The elastic example, and what its log says."""

import re
from pathlib import Path

from tests.live import eventually
from tests.rays import quiet_environment

EXAMPLE = Path(__file__).parents[1] / "examples/elastic"


def start(live):
    """It trains until the file that this returns exists."""
    done = live.folder / "done"
    live.env = quiet_environment(live.folder / "home") | {
        "TIDECELL_STATE": str(live.state),
        "OPTIONS": f"--steps 1000000 --until {done}",
    }
    live.up(EXAMPLE, gpus=3)
    return done


def story(live):
    """Each time that it began or saved: on how many replicas if it began, and at what step."""
    found = re.findall(
        r"training on (\d+) from step (\d+)|saved step (\d+)", live.client.logs("train")
    )
    return [(int(size or 0), int(began or saved)) for size, began, saved in found]


def trains_on(live, size):
    """Wait until it has made progress at that size."""

    def has():
        assert live.state_of("train") not in ("failed", "succeeded"), live.client.logs("train")
        told = story(live)
        sizes = [each for each, _ in told if each]
        return sizes[-1:] == [size] and not told[-1][0]

    eventually(has)
