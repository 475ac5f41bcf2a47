"""Slurm's jobs of two nodes."""

import pytest

from tests.slurm_site import Site


@pytest.fixture
def site(tidecell, tmp_path):
    site = Site(tidecell)
    site.folder = tmp_path
    return site


def test_a_slurm_script_trains_with_torchrun_on_two_nodes(site):
    program = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        for _ in range(40):
            model.zero_grad()
            (model(torch.ones(1)) - 2.0 * dist.get_rank()).pow(2).backward()
            model.module.weight.data -= 0.25 * model.module.weight.grad
        print(f"{os.environ['TIDECELL_NODE']} learned {model.module.weight.item():.3f}")
        dist.destroy_process_group()
    """
    site.write("train.py", program)
    script = """
        #SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --account=a
        head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        srun torchrun --nnodes $SLURM_NNODES --nproc-per-node 1 --rdzv-id $SLURM_JOB_ID \\
            --rdzv-backend c10d --rdzv-endpoint $head:$((15000 + SLURM_JOB_ID)) train.py
    """
    id_ = site.sbatch(script)
    learned = dict(line.split(" learned ") for line in site.lines_of(id_) if " learned " in line)
    # Each rank alone would learn 0 or 2.
    assert list(learned.values()) == ["1.000", "1.000"]
    nodes, _, of_step = site.out(f"sacct -nP -j {id_} -o nodelist").split()
    assert site.out(["scontrol", "show", "hostnames", nodes]).split() == sorted(learned)
    assert of_step == nodes


def test_lightning_finds_its_ranks_in_a_slurm_job(site):
    program = """
        from lightning.fabric import Fabric
        fabric = Fabric(accelerator="cpu", strategy="ddp", num_nodes=2, devices=1)
        fabric.launch()
        kind = type(fabric.strategy.cluster_environment).__name__
        print("found", kind, fabric.node_rank, fabric.all_gather(fabric.global_rank).tolist())
    """
    site.write("train.py", program)
    lines = site.lines_of(site.sbatch("srun python train.py", "-N2 --ntasks-per-node=1 -A a"))
    found = sorted(line for line in lines if line.startswith("found"))
    assert found == [f"found SLURMEnvironment {rank} [0, 1]" for rank in (0, 1)]


def test_every_node_of_an_evicted_slurm_job_gets_its_signal_and_a_failure_ends_them_all(site):
    task = """
        rank=$SLURM_PROCID
        trap 'echo saved $rank; [ $rank = 0 ] || scontrol requeue $SLURM_JOB_ID' USR1
        echo up; while :; do sleep 600 & wait; done
    """
    site.write("task.sh", task)
    script = """
        [ "$SLURM_RESTART_COUNT" ] || srun bash task.sh
        last=$(scontrol show hostnames | tail -n 1)
        srun -N1 -n1 -w $last sh -c 'exit $((3 + TIDECELL_REPLICA))'
    """
    id_ = site.sbatch(script, "-N2 --gres=gpu:4 -A a --signal=USR1@100")
    site.says(id_, "up", 2)
    site.live.finished(
        site.live.submit("urgent", ["true"], gpu=4, priority="P0", tenant="a", replicas=2)
    )
    job = site.live.finished(id_)
    assert (job["exit_code"], job["starts"]) == (4, 2), site.story(id_)
    assert "saved 1" in site.output(id_)
    assert "killed" not in [each["kind"] for each in site.live.client.decisions(id_)]
