"""The real launchers, unchanged, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

from tests.live import PATIENCE, eventually
from tests.rays import need_offline

BIN = Path(sys.executable).parent

SUBMITIT = """
    import os, pathlib, sys, time
    import submitit

    def square(number):
        return number**2, os.environ["CUDA_VISIBLE_DEVICES"].count(",") + 1

    class Training(submitit.helpers.Checkpointable):
        step = 0

        def __call__(self):
            if self.step:
                return self.step, submitit.JobEnvironment().job_id
            self.step = 41
            pathlib.Path("training").touch()
            time.sleep(600)

    executor = submitit.AutoExecutor(folder="logs/%j")
    executor.update_parameters(timeout_min=60, gpus_per_node=2, mem_gb=1, slurm_array_parallelism=2)
    jobs = executor.map_array(square, [2, 3, 4])
    print(executor.cluster, [job.result() for job in jobs], jobs[2].job_id.partition("_")[2])
    executor.update_parameters(gpus_per_node=4)
    job = executor.submit(Training())
    print(job.result() == (41, job.job_id), "this job is preempted" in job.stdout())
    while not job.done(force_check=True) or job.watcher.get_state(job.job_id, "force") == "RUNNING":
        time.sleep(0.2)
    print(job.watcher.get_state(job.job_id, "force"))
"""


def test_submitit_runs_an_array_and_checkpoints_and_requeues_when_evicted(site):
    site.write("launch.py", SUBMITIT)
    options = {"cwd": site.folder, "env": site.env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "launch.py"], **options) as launcher:
        try:
            eventually(lambda: (site.folder / "training").exists() or launcher.poll() is not None)
            site.live.finished(site.live.submit("urgent", ["true"], gpu=4, priority="P0"))
            printed = launcher.communicate(timeout=PATIENCE)[0]
        finally:
            launcher.kill()
    assert printed.splitlines() == ["slurm [(4, 2), (9, 2), (16, 2)] 2", "True True", "COMPLETED"]


def test_hydras_launcher_runs_a_sweep(site):
    program = """
        import os, pathlib, hydra

        @hydra.main(version_base=None)
        def main(config):
            pathlib.Path(f"rate-{config.rate}").write_text(os.environ["SLURM_ARRAY_TASK_ID"])

        if __name__ == "__main__":
            main()
    """
    site.write("sweep.py", program)
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.gres=gpu:1"]
    site.run([sys.executable, "sweep.py", "--multirun", *launcher, "+rate=1,2"])
    assert [(site.folder / f"rate-{rate}").read_text() for rate in (1, 2)] == ["0", "1"]


def test_dask_jobqueue_scales_up_and_cancels_its_workers(site):
    need_offline()  # Dask finds its own address by way of a public one.
    program = """
        import os
        from dask.distributed import Client
        from dask_jobqueue import SLURMCluster

        scheduler = {"host": "127.0.0.1", "dashboard_address": None}
        options = {"cores": 1, "memory": "2GB", "nanny": False, "scheduler_options": scheduler}
        extra = ["--host", "127.0.0.1", "--no-dashboard"]
        with SLURMCluster(queue="default", worker_extra_args=extra, **options) as cluster:
            cluster.scale(jobs=1)
            with Client(cluster) as client:
                print(client.submit(os.getenv, "SLURM_JOB_ID").result())
    """
    site.write("compute.py", program)
    job = site.live.finished(int(site.out([sys.executable, "compute.py"])))
    assert job["name"].startswith("dask-worker")
    assert job["state"] in ("cancelled", "succeeded")  # Its worker may retire before `scancel`.


def test_snakemakes_plugin_runs_a_rule(site):
    rules = """
        rule count:
            output: "gpus.txt"
            resources: gpu=2, mem_mb=1000, runtime=5, cpus_per_task=2, slurm_account="default"
            shell: "echo $SLURM_STEP_ID $SLURM_GPUS_ON_NODE > {output}"
    """
    site.write("Snakefile", rules)
    soon = ["--slurm-init-seconds-before-status-checks", 1, "--seconds-between-status-checks", 1]
    site.run(
        [BIN / "snakemake", "--executor", "slurm", "--jobs", 1, *soon],
        env={"HOME": str(site.folder)},
    )
    assert (site.folder / "gpus.txt").read_text() == "0 2\n"
    assert site.live.client.jobs()[-1]["state"] == "succeeded"
