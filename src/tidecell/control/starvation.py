"""What `why` says of a running job that is short of CPU."""

from collections.abc import Mapping

from tidecell.control.watching import NodeWatch
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.signals import NodeReading

_LEAST_WAIT = 0.25  # In threads, on average.
_ENOUGH = 0.8  # Of its booking. Past that, a job that waits has more threads than it booked for.


def add_shortage(reason: Reason, job: Workload, watches: Mapping[str, NodeWatch]) -> None:
    """Add to a running job's reason which throttled or starved replica gets the least CPU."""
    found = (
        _shortage(replica, watch)
        for replica in job.replicas
        if (watch := watches.get(replica.node.name))
    )
    if shortages := [each for each in found if each]:
        worst = min(shortages, key=lambda each: float(each.facts["cpu"]))
        reason.reword(f"{reason}; {worst}")
        reason.facts |= worst.facts | {"shortage": worst.code, "short_replicas": len(shortages)}


def _shortage(replica: Replica, watch: NodeWatch) -> Reason | None:
    readings = watch.reading.replicas if watch.reading else ()
    own = next((each for each in readings if each.signals.attempt == replica.attempt), None)
    if not (watch.reading and own) or (cpu := own.signals.cpu) is None:
        return None
    booked, wait = replica.demand.cpu / WHOLE, own.signals.cpu_wait or 0.0
    who = f"replica {replica.index}" if len(replica.workload.replicas) > 1 else "it"
    gets = f"on {replica.node.name} {who} gets {cpu:.2f} CPUs of the {booked:g} booked"
    facts: Facts = {"node": replica.node.name, "cpu": round(cpu, 3), "booked_cpu": booked}
    if own.quota is not None and watch.reading.signals.can_throttle:
        is_curbed = replica.workload.id in watch.restraint.curbs
        why = "it disturbs a service" if is_curbed else "services are using the CPU that they lent"
        message = f"{gets}, and is throttled to {own.quota:g} because {why}"
        return Reason("throttled", message, facts | {"quota": own.quota})
    if wait < max(_LEAST_WAIT, cpu / 2) or cpu >= _ENOUGH * (booked or 1.0):
        return None
    share, rivals = wait / (wait + cpu), _rivals_of(replica, watch.reading)
    users = ", ".join(f"{name} use {amount:.2f}" for name, (_, amount) in rivals.items())
    message = f"{gets}, and waits for a CPU {share:.0%} of the time: {users}"
    return Reason("starved", message, facts | {"waiting": round(share, 3)} | dict(rivals.values()))


def _rivals_of(replica: Replica, reading: NodeReading) -> dict[str, tuple[str, float]]:
    """For each kind of process, the name of its fact and the CPUs that it uses."""
    others = [each for each in reading.replicas if each.signals.attempt != replica.attempt]
    services = sum(each.signals.cpu or 0.0 for each in others if each.online)
    jobs = sum(each.signals.cpu or 0.0 for each in others if not each.online)
    rivals = {"services": ("services_cpu", services), "other jobs": ("jobs_cpu", jobs)}
    if (outside := reading.signals.outside_cpu) is not None:
        rivals["processes outside Tidecell"] = "outside_cpu", outside
    return {kind: (fact, round(amount, 3)) for kind, (fact, amount) in rivals.items()}
