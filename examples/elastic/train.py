"""Data-parallel training that goes on as replicas come and go. It needs PyTorch, and no GPU."""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tidecell

BATCH = 96  # Over all ranks, so that a resize does not change what is learned.
SAVE_EVERY = 20


def batch_for(step, rank, world):
    """Points, and whether each lies inside the unit circle."""
    points = torch.randn(BATCH, 2, generator=torch.Generator().manual_seed(step))[rank::world]
    return points, (points.norm(dim=1, keepdim=True) < 1).float()


def on_any_rank(condition):
    """All ranks must leave the loop at the same step."""
    count = torch.tensor(float(condition))
    dist.all_reduce(count)
    return bool(count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds, to have time to watch")
    parser.add_argument("--until", type=Path, help="finish early, once this file exists")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    layers = torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers)
    checkpoint, step = Path(os.environ["TIDECELL_CHECKPOINT_DIR"], "model.pt"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        model.load_state_dict(saved["model"])
    shared = DistributedDataParallel(model)
    if rank == 0:
        print(f"training on {world} from step {step}")

    while step < options.steps:
        points, inside = batch_for(step, rank, world)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(shared(points), inside)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.5 * weights.grad
        step += 1
        time.sleep(options.pause)
        stopping = on_any_rank(tidecell.stop_requested())
        if rank == 0 and (stopping or step % SAVE_EVERY == 0):
            torch.save({"step": step, "model": model.state_dict()}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
            print(f"saved step {step}, with loss {loss.item():.3f}")
        if stopping:
            dist.barrier()
            sys.exit(1)  # Where torchrun has not been stopped too, it starts this again.
        if options.until and on_any_rank(options.until.exists()):
            break
    if rank == 0:
        print(f"finished at step {step}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
