"""Checking documents whose jobs are too many to submit at once."""

from collections.abc import Sequence

from tidecell.engine.engine import Engine
from tidecell.engine.placement.admission import admit
from tidecell.messages.inputs import Submission
from tidecell.specs import Job


def check_promised(engine: Engine, documents: Sequence[tuple[int, Job]]) -> None:
    """Raises RefusedError if submitting all their jobs now would.

    An array's jobs differ only in name, so its first stands for all whose names are free.
    """
    cluster, samples = engine.cluster, []
    taken = {(fleet.service.tenant, fleet.service.name) for fleet in cluster.fleets.values()}
    first_uses: dict[tuple[str, str], tuple[int, Job, int]] = {}
    for first, job in documents:
        samples.append(_sample(first, job, 0, job.size))
        tenant = job.tenant
        for position, name in enumerate(job.member_names()):
            key = tenant, name
            if key in cluster.names or key in taken or key in first_uses:
                clashing = filter(None, (first_uses.get(key), (first, job, position)))
                admit(cluster, [_sample(*each, 0) for each in clashing], engine.now)
            if len(documents) > 1:
                first_uses[key] = first, job, position
    admit(cluster, samples, engine.now)


def _sample(first: int, job: Job, position: int, count: int) -> Submission:
    [(index, member)] = job.members(slice(position, position + 1))
    array = job.name if job.array else None
    return Submission(first + position, member, (), array, index, counts_as=count)
