"""Keeping Slurm's commands and variables from native work.

submitit chooses Slurm if `srun` is on its PATH, and Lightning starts no workers of its own if
SLURM_NTASKS is set.
"""

import os
from collections.abc import Mapping

MARK = ".tidecell-slurm"  # A file in each folder that has Tidecell's Slurm commands.
COMMANDS = (
    "sacct",
    "sacctmgr",
    "salloc",
    "sbatch",
    "scancel",
    "scontrol",
    "sinfo",
    "squeue",
    "srun",
)

_OF_A_REAL_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def without_slurm(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in environment.items()
        if name in _OF_A_REAL_CLUSTER or not name.startswith(("SLURM_", "SLURMD_"))
    }
    if "PATH" in kept:
        kept["PATH"] = path_without_commands(kept["PATH"])
    return kept


def path_without_commands(path: str) -> str:
    folders = path.split(os.pathsep)
    return os.pathsep.join(each for each in folders if not os.access(f"{each}/{MARK}", os.F_OK))
