import msgspec
import pytest

from tests.kubernetes.objects import pod
from tidecell.backends.kubernetes.client.back_off import BackOff
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.pods import endings
from tidecell.messages.inputs import Cause


def with_status(state=None, **status):
    main = {"containerStatuses": [{"name": "main", "state": state}]} if state else {}
    return msgspec.convert(pod("own") | {"status": {"phase": "Failed"} | main | status}, Pod)


def ended(code, reason="Error"):
    return {"terminated": {"exitCode": code, "reason": reason}}


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (with_status(ended(3)), Cause.EXITED),
        (with_status(ended(137, "OOMKilled")), Cause.OVER_MEMORY),
        (with_status(ended(137, "ContainerStatusUnknown")), Cause.LOST),
        (
            with_status(ended(1), conditions=[{"type": "DisruptionTarget", "status": "True"}]),
            "lost",
        ),
        (with_status(reason="OutOfcpu"), Cause.REFUSED),
        (with_status(reason="Evicted"), Cause.REFUSED),
        (with_status(reason="NodeAffinity"), Cause.REFUSED),
        (with_status(reason="UnexpectedAdmissionError"), Cause.NODE_FAULT),
        (with_status(reason="SysctlForbidden"), Cause.EXITED),
    ],
)
def test_only_a_pods_own_fault_is_a_failure(own, cause):
    assert endings.ending_of_own(own)[0] == cause


@pytest.mark.parametrize(
    ("error", "code"),
    [
        ('exec: "pyhton": executable file not found in $PATH', 127),
        ('exec: "./train": stat ./train: no such file or directory', 127),
        ('exec: "/tmp": permission denied', 126),
    ],
)
def test_a_command_that_cannot_be_run_has_a_shells_code(error, code):
    message = f"runc create failed: unable to start container process: {error}: unknown"
    state = {"terminated": {"exitCode": 128, "reason": "StartError", "message": message}}
    assert endings.ending_of_own(with_status(state)) == (Cause.EXITED, code, message)


@pytest.mark.parametrize(
    ("reason", "times", "is_given_up"),
    [
        ("ImagePullBackOff", (200, 200), False),
        ("ImagePullBackOff", (400, 400), True),
        ("ContainerCreating", (400, 0), False),
        ("ContainerCreating", (4000, 0), True),
    ],
)
def test_a_pod_that_never_starts_is_given_up(reason, times, is_given_up):
    own = with_status({"waiting": {"reason": reason}}, phase="Pending")
    assert bool(endings.overdue(own, *times)) == is_given_up


def test_a_slow_init_container_is_waited_for():
    running = [{"name": "init", "state": {"running": {}}}]
    waiting = {"waiting": {"reason": "PodInitializing"}}
    own = with_status(waiting, phase="Pending", initContainerStatuses=running)
    assert not endings.overdue(own, 10**6, 0)


def test_pauses_grow_once_for_each_round_of_failures_and_are_forgotten():
    back_off = BackOff()
    assert [back_off.failed(now) for now in (10, 10, 11, 13, 500)] == [0.5, 0.5, 1, 2, 0.5]
