"""The manual's checkpoint loop, with PyTorch's loader workers, and three ways to start it."""

import re

from tests.live import eventually

PROGRAM = """
import os, sys, time
from pathlib import Path
import torch, tidecell

checkpoint = Path(os.environ["TIDECELL_CHECKPOINT_DIR"], "state.pt")
model, step = torch.nn.Linear(2, 1), 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    step = saved["step"]
first = step
batches = iter(torch.utils.data.DataLoader(torch.randn(100_000, 2), num_workers=2))
# It trains until it is stopped, and after that for three more steps.
while not (first and step == first + 3) and not tidecell.stop_requested():
    model(next(batches)).sum().backward()
    time.sleep(0.05)
    step += 1
    if step == first + 1:
        print("training from step", first)
time.sleep(0.5)
next(batches)  # It fails if a worker has been ended.
torch.save({"model": model.state_dict(), "step": step}, checkpoint)
print("saved step", step)
if not tidecell.stop_requested():
    Path("outputs").mkdir(exist_ok=True)
    torch.save({"model": model.state_dict(), "step": step}, "outputs/model.pt")
"""
SCRIPT = "#!/bin/bash\nset -eo pipefail\npython3 train.py | tee train.log\necho the script ends\n"
COMMANDS = {
    "direct": ["python3", "train.py"],
    "script": ["bash", "train.sh"],
    "torchrun": ["torchrun", "train.py"],
}


def write_into(folder):
    (folder / "train.py").write_text(PROGRAM)
    (folder / "train.sh").write_text(SCRIPT)


def trains(client, job):
    eventually(lambda: "training from step 0" in client.logs(job))


def last_step_of(log):
    """It must have been stopped once, and have gone on from the very step that it saved."""
    began, saved = (
        [int(step) for step in re.findall(rf"{words} step (\d+)", log)]
        for words in ("from", "saved")
    )
    assert len(saved) == 2, log
    assert (began, saved[1]) == ([0, saved[0]], saved[0] + 3), log
    assert log.count("the script ends") <= 1, log
    return saved[1]
