"""Waiting for a job to start."""

import time

from tidecell.client.connection import log, patiently
from tidecell.client.governing import Data
from tidecell.client.workloads import Workloads, growing_pauses
from tidecell.messages.states import FINISHED


def until_running(client: Workloads, job: int) -> Data:
    """Or until it has finished. If it has to wait, the reason is logged."""
    pauses, has_told = growing_pauses(), False
    while (found := patiently(lambda: client.job(job)))["state"] not in ("running", *FINISHED):
        if found["state"] == "waiting" and not has_told:
            why, has_told = patiently(lambda: client.why(job)), True
            if why["state"] == "waiting":
                title = f"{why['tenant']}/{why['name']} ({job})"
                log.warning("%s is waiting: %s", title, why["reason"]["message"])
        time.sleep(next(pauses))
    return found
