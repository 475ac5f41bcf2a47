"""Noticing when the addresses of a gang's replicas change."""

from collections.abc import Iterable, Iterator

from tidecell.messages.records import WorkloadRecord
from tidecell.node.addresses import Addresses


class AddressBook:
    """The addresses of each running gang, as its replicas were last told them."""

    def __init__(self) -> None:
        self.told: dict[int, Addresses] = {}

    def changed(self, records: Iterable[WorkloadRecord]) -> Iterator[WorkloadRecord]:
        """Those whose replicas must be told again."""
        for record in records:
            if not record.replicas or record.member or record.job.driver:
                self.told.pop(record.id, None)
            elif record.job.most_replicas > 1 or record.changed:
                addresses = _addresses_of(record)
                if addresses != self.told.get(record.id):
                    self.told[record.id] = addresses
                    yield record


def _addresses_of(record: WorkloadRecord) -> Addresses:
    """A role's list is never shorter than its minimum, so a program can index it safely."""
    known: dict[str, dict[int, str | None]] = {
        role: dict.fromkeys(range(counts.low))
        for role, counts in record.job.replicas_by_role().items()
    }
    for replica in record.replicas:
        if not replica.outcome:
            known[replica.role][replica.index] = replica.address
    return {
        role: [own.get(index) for index in range(max(own, default=-1) + 1)]
        for role, own in known.items()
    }
