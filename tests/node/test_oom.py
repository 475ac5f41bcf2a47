"""The kernel kills the process with the most points, which `victims` works out as it does."""

import os
import subprocess
from pathlib import Path

from tidecell.node import oom
from tidecell.node.isolation import Confinement

TOTAL = 1000


def job(booked, used, processes=1, priority="P2", online=False):
    held = Confinement(online, priority=priority, memory=booked)
    return held, oom.Footprint(used, used // processes)


def victims(**jobs):
    held, footprints = ({name: each[part] for name, each in jobs.items()} for part in (0, 1))
    scores = oom.scores_of(held, footprints, TOTAL)
    assert all(0 <= score <= 1000 for score in scores.values())
    return sorted(jobs, key=lambda name: -scores[name] - footprints[name].largest)


def test_those_furthest_over_their_bookings_go_first_whatever_their_size_or_priority():
    assert victims(
        within=job(500, 500, priority="P3"),
        a_little=job(200, 210),
        far=job(10, 60, priority="P0"),
        furthest=job(20, 200, processes=10),
    ) == ["furthest", "far", "a_little", "within"]


def test_within_their_bookings_lower_priorities_go_first_and_services_last():
    jobs = {priority: job(100, 90, priority=priority) for priority in ("P1", "P3", "P0", "P2")}
    assert victims(service=job(400, 450, online=True), **jobs) == [
        "P3",
        "P2",
        "P1",
        "P0",
        "service",
    ]


def test_a_service_that_is_far_over_its_booking_goes_before_jobs_within_theirs():
    assert victims(job=job(500, 500), service=job(50, 400, online=True)) == ["service", "job"]


def test_the_order_reaches_a_replicas_processes_but_never_an_adopted_one():
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as own:
        held = {
            "own": Confinement(priority="P2", memory=2**40 // 4),
            "adopted": Confinement(online=True, adopts=True, priority="P0"),
        }
        before = Path("/proc/self/oom_score_adj").read_text()
        pids = {"own": [own.pid], "adopted": [os.getpid()]}
        oom.put_in_order(held, {"own": 2**20, "adopted": 2**39}, pids, 2**40)
        assert Path(f"/proc/{own.pid}/oom_score_adj").read_text() == "700\n"
        assert Path("/proc/self/oom_score_adj").read_text() == before
