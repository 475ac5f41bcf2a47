"""What a second `up` does with the files that the first was given."""

import shutil
import signal

from tests.live import eventually
from tidecell.server import startup
from tidecell.specs.files import read_documents

JOBS = """
{kind: Job, name: good, command: echo good >> ran}
---
{kind: Job, name: many, command: echo many >> ran, array: 2}
---
{kind: Job, name: deleted, command: echo deleted >> ran}
---
{kind: Job, name: then, command: echo then >> ran, after: good}
---
{kind: Job, name: bad, command: echo bad >> ran; exit 3}
---
{kind: Job, name: held-up, command: echo held-up >> ran, after: bad}
---
{kind: Job, name: cancelled, command: sleep 600}
"""
THE_REST = """
{kind: Tenant, name: lab, weight: 1, limit: {gpu: 1}}
---
{kind: Service, name: bots, tenant: lab, command: sleep 600, replicas: 0..4, autoscale: false,
 gateway: false, probe: none, resources: {cpu: 0.01}, version: v1}
---
{kind: Service, name: gone, tenant: lab, command: sleep 600, replicas: 0..1, autoscale: false,
 gateway: false}
---
{kind: Event, name: raid, start: +1h, duration: 1h, services: {bots: {replicas: 2}}}
---
{kind: QuotaRequest, name: more, tenant: lab, limit: {gpu: 1}, duration: 1d}
"""


def settled(live):
    eventually(lambda: not live.client.jobs(states=["waiting", "starting", "running", "stopping"]))
    return sorted((live.folder / "ran").read_text().split())


def test_a_restart_runs_no_finished_job_again_but_a_change_or_an_apply_does(live, database):
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    live.up(file := live.write(JOBS)).client.cancel("cancelled")
    once = settled(live)
    assert once == ["bad", "deleted", "good", "many", "many", "then"]
    live.client.delete("job", "deleted")
    jobs = live.client.jobs()
    live.down(signal.SIGKILL)

    printed = live.cli("up", "--fake-gpus", 2, file, "--until-done", code=1).stdout
    assert "left alone 7 documents" in printed
    assert "all jobs have finished, and 1 failed" in printed
    live.up(live.write(JOBS.replace("; exit 3", "")))
    assert live.client.jobs()[: len(jobs)] == jobs
    assert settled(live) == sorted([*once, "bad", "held-up"])

    live.apply(JOBS.partition("---")[0])
    assert settled(live).count("good") == 2


def test_a_restart_undoes_nothing_that_users_have_done_since(live):
    client = live.up(file := live.write(THE_REST, "start.yaml")).client
    live.apply(
        "---".join(THE_REST.split("---")[:2]).replace("v1", "v2").replace("ght: 1", "ght: 5")
    )
    client.scale("bots", 1)
    client.delete("service", "gone")
    client.delete("event", "raid")
    client.refuse("more")
    live.down(signal.SIGKILL)

    live.up(file)
    (bots,) = client.services()
    assert (client.service("bots")["spec"]["version"], bots["wanted"]) == ("v2", 1)
    assert client.documents("Tenant")[-1]["weight"] == 5
    assert (client.events(), client.quota_request("more")["state"]) == ([], "refused")


def test_after_a_tear_down_the_files_run_anew(live):
    file = live.write(JOBS.partition("---")[0])
    for _ in range(2):
        live.cli("up", file, "--until-done", "--tear-down")
    assert (live.folder / "ran").read_text() == "good\ngood\n"


def test_a_copy_of_a_file_is_the_same_only_for_another_server(live):
    def note(server, file):
        (only,) = startup.notes_of(read_documents([file]), live.folder / server).values()
        return only

    file = live.write(JOBS.partition("---")[0])
    (live.folder / "elsewhere").mkdir()
    copy = live.folder / shutil.copy(file, live.folder / "elsewhere")
    assert startup.is_unchanged(note("leader", file), note("standby", copy))
    assert not startup.is_unchanged(note("leader", file), note("leader", copy))
