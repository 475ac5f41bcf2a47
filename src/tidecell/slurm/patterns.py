"""The names of output files, such as `logs/%x-%A_%a.out`."""

import re
from collections.abc import Mapping

_SYMBOL = re.compile(r"%([0-9]{0,9})([%AabJjNnstux])")
_NO_INDEX = str(2**32 - 2)  # What Slurm writes for %a outside an array.
_WIDEST = 10


def file_name(pattern: str, variables: Mapping[str, str]) -> str:
    """For the batch script or the task that has these variables."""
    if "\\" in pattern:
        return pattern.replace("\\", "")  # A backslash anywhere turns every symbol off.
    job, step = variables["SLURM_JOB_ID"], variables.get("SLURM_STEP_ID")
    index = variables.get("SLURM_ARRAY_TASK_ID", _NO_INDEX)
    values = {
        "%": "%",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": index,
        "b": index[-1],
        "J": job,
        "j": job,
        "N": variables.get("SLURMD_NODENAME", "%N"),
        "n": variables.get("SLURM_NODEID", "0"),
        "s": step or "batch",
        "t": variables.get("SLURM_PROCID", "0"),
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
    }

    def filled(match: re.Match[str]) -> str:
        width, symbol = min(int(match[1] or 0), _WIDEST), match[2]
        value = values[symbol]
        value = value.zfill(width) if symbol not in "Nux" and value.isdecimal() else value
        return f"{value}.{step}" if symbol == "J" and step else value

    return _SYMBOL.sub(filled, pattern)
