"""The waits that Slurm recorded, beside those of the same jobs in a simulation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tidecell.ledger.figures import JobFigures
from tidecell.sim.slurm.history import SlurmJob
from tidecell.sim.slurm.trace import job_names


class Waits(NamedTuple):
    """One job's wait under each scheduler."""

    job: str
    tenant: str
    slurm_wait: float
    tidecell_wait: float | None  # Only if it succeeded.


def compare_waits(jobs: Sequence[SlurmJob], simulated: Iterable[JobFigures]) -> list[Waits]:
    recorded = dict(zip(job_names(jobs), jobs, strict=True))
    return [Waits(each.job, each.tenant, recorded[each.job].wait, each.wait) for each in simulated]
