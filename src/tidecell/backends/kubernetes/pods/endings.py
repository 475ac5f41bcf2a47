"""How a pod ended, in the core's words."""

import signal

from tidecell.backends.kubernetes.client.objects import ContainerStatus, Pod, Remark, holds
from tidecell.backends.kubernetes.vocabulary import MAIN_CONTAINER
from tidecell.messages.inputs import CANNOT_START, Cause
from tidecell.specs.quantities import format_seconds

Ending = tuple[Cause, int | None, str]  # With a remark for its log, if the pod's status has one.

_TIME_TO_MEND, _TIME_TO_START = 300.0, 3600.0
_NOT_FOUND = 127  # The exit code, as a shell gives it, of a command that is missing.
_MISSING = ("executable file not found", "no such file or directory")
_STARTING = ("", "ContainerCreating", "PodInitializing")
# A kubelet turns a pod away with these when its node has changed since the pod was placed.
_NOT_HERE = ("OutOf", "NodeAffinity", "NodePorts", "NodeShutdown", "TaintToleration", "Evicted")


def ending_of_guest(pod: Pod) -> Ending | None:
    if not pod.is_finished:
        return None
    if _was_taken_away(pod):
        return Cause.REMOVED, None, ""
    code = 0 if pod.status.phase == "Succeeded" else _failure_in(pod)
    return Cause.EXITED, code, ""


def ending_of_own(pod: Pod) -> Ending | None:
    main, status = main_status(pod), pod.status
    exit_ = main.state.terminated if main else None
    # Other containers would keep it running for ever.
    if not (pod.is_finished or (exit_ and len(pod.spec.containers) > 1)):
        return None
    remark = ": ".join(filter(None, (status.reason, status.message)))
    if status.reason == "DeadlineExceeded":
        return Cause.TIMED_OUT, exit_.exit_code if exit_ else None, ""
    if _was_taken_away(pod):
        return Cause.LOST, None, remark
    if exit_ and exit_.reason == "StartError":
        # containerd gives 128 for anything that it cannot start.
        is_missing = any(words in exit_.message for words in _MISSING)
        return Cause.EXITED, _NOT_FOUND if is_missing else CANNOT_START, exit_.message
    if exit_:
        cause = Cause.OVER_MEMORY if exit_.reason == "OOMKilled" else Cause.EXITED
        return cause, exit_.exit_code, exit_.message
    if status.reason.startswith(_NOT_HERE):
        return Cause.REFUSED, None, remark
    if status.reason == "UnexpectedAdmissionError":
        return Cause.NODE_FAULT, None, remark
    if status.reason:
        return Cause.EXITED, CANNOT_START, remark
    return Cause.EXITED, _failure_in(pod), "an init container failed"


def hitch_of(pod: Pod) -> Remark | None:
    """What keeps it from starting, unless it is only slow."""
    for each in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if each.state.waiting and each.state.waiting.reason not in _STARTING:
            return each.state.waiting
    return None


def overdue(pod: Pod, waited: float, hitched: float) -> Ending | None:
    """Given the seconds since it was launched, and since its first hitch."""
    if pod.status.phase != "Pending":
        return None
    every = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    if hitched > _TIME_TO_MEND and (hitch := hitch_of(pod)):
        why = hitch.message or hitch.reason
    elif waited > _TIME_TO_START and all(each.state.waiting for each in every):
        # A volume that cannot be mounted looks just like an image that is slow to come.
        why = f"no container has started in {format_seconds(_TIME_TO_START)}; see its events"
    else:
        return None
    return Cause.EXITED, CANNOT_START, f"its pod {pod.title} cannot start: {why}"


def ended_at(pod: Pod) -> float | None:
    """When its last container ended, by its node's clock."""
    states = (each.state.terminated for each in pod.status.container_statuses)
    last = max((s.finished_at.timestamp() for s in states if s and s.finished_at), default=0)
    # A kubelet gives whole seconds, so this is the latest that it can have been.
    return last + 1 if last > 0 else None


def was_killed(pod: Pod) -> bool:
    """Whether a container got SIGKILL, as at the end of a grace, and not for want of memory."""
    states = (each.state.terminated for each in pod.status.container_statuses)
    return any(s and s.exit_code == 128 + signal.SIGKILL and s.reason == "Error" for s in states)


def main_status(pod: Pod) -> ContainerStatus | None:
    return next((s for s in pod.status.container_statuses if s.name == MAIN_CONTAINER), None)


def _was_taken_away(pod: Pod) -> bool:
    """Deleted, or stopped by its kubelet for the node's sake."""
    disrupted = holds(pod.status.conditions, "DisruptionTarget")
    main = main_status(pod)
    is_unknown = main and main.state.terminated and "Unknown" in main.state.terminated.reason
    by_node = pod.status.phase == "Failed" and (disrupted or is_unknown)
    return bool(pod.metadata.deletion_timestamp or by_node)


def _failure_in(pod: Pod) -> int:
    every = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    codes = (each.state.terminated.exit_code for each in every if each.state.terminated)
    return next(filter(None, codes), 1)
