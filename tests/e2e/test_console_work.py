"""A day's work with jobs and quota in the console, in a real browser."""

import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.browser import chromium, tab
from tests.e2e.test_console import MARKUP, enter
from tests.live import eventually, until_exists

LAB = """
{kind: Settings, share_account: true, sample_every: 0.2}
---
{kind: Tenant, name: lab, limit: {gpu: 2}}
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def fill_in_a_job(page, client, **fields):
    """Signs in and fills the form for a new job, given the label of each field."""
    enter(page, client)
    page.goto("/submit")
    for label, value in fields.items():
        page.get_by_role("textbox", name=label).fill(value)


def test_a_member_submits_with_cpu_and_memory_and_finds_their_own_jobs(browser, live):
    live.up().apply(LAB)
    ann = live.user("ann", tenant="lab")
    live.reaches(live.submit("hog", tenant="lab", gpu=2), "running")
    with tab(browser, live, timezone_id="Asia/Tokyo") as page:
        fill_in_a_job(page, ann, Name="fit", Command="true", GPUs="1", CPUs="0.5", Memory="lots")
        press(page, "Try it first")
        expect(page.locator("main output")).to_have_text(re.compile("^Memory: 'lots' is not"))
        page.get_by_label("Memory").fill("3Gi")
        press(page, "Try it first")
        press(page, "Submit")
        expect(page.locator("h1")).to_contain_text("waiting")
        expect(page.locator("#request tbody td")).to_have_text(["1", "1", "0.5", "3Gi", ""])
        expect(page.locator("#facts")).to_contain_text("Submitted byann")
        expect(page.locator("#story time")).to_have_text([re.compile(r"20\d\d.* GMT\+9")])

        page.get_by_role("link", name="Workloads").click()
        expect(page.locator("tbody tr")).to_have_text([re.compile("ann"), re.compile("owner")])
        page.get_by_role("link", name="My jobs").click()
        press(page, "Search")
        expect(page.locator("tbody tr")).to_have_text(
            [re.compile(r"fit.*ann\s*P2\s*1\s*3Gi", re.S)]
        )


def test_with_an_image_the_forms_folder_is_the_users_own(browser, shared):
    with tab(browser, shared) as page:
        fill_in_a_job(page, shared.client, Name="fit", Image="python:3.12", Folder="/srv")
        with page.expect_request("**/v1/jobs") as sent:
            press(page, "Try it first")
        job = {"name": "fit", "image": "python:3.12", "folder": "/srv"}
        assert sent.value.post_data_json["job"] == job


def test_a_plan_that_now_harms_more_is_shown_before_it_is_submitted(browser, shared):
    with tab(browser, shared) as page:
        fill_in_a_job(page, shared.client, Name="urgent", Command="true", GPUs="2")
        page.get_by_label("Priority").select_option("P1")
        press(page, "Try it first")
        expect(page.locator("main output")).to_contain_text("would start")
        shared.reaches(shared.submit("bystander", gpu=1, priority="P3"), "running")
        press(page, "Submit")
        expect(page.locator("main output")).to_contain_text(
            re.compile("not submit.*bystander", re.S)
        )
        assert [job["name"] for job in shared.client.jobs()][-1] == "bystander"
        assert shared.state_of("bystander") == "running"
        press(page, "Submit")
        expect(page.locator("h1")).to_contain_text("urgent succeeded")


def test_progress_bars_keep_their_own_lines_and_the_whole_log_downloads(browser, shared):
    step, go = "printf '\\r%s' $TIDECELL_REPLICA-", shared.folder / "go"
    command = f"echo '{MARKUP}'; {step}10%; {until_exists(go)}; {step}99%; exec sleep 600"
    bars = shared.submit("bars", command, replicas=2)
    long = shared.finished(shared.submit("long", ["seq", "300000"]))["id"]
    with tab(browser, shared) as page:
        enter(page, shared.client)
        page.goto(f"/workloads/{bars}")
        log = page.get_by_role("log")
        for share in ("10%", "99%"):
            eventually(lambda: log.inner_text().count(share) == 2)  # noqa: B023
            shown = sorted(line for line in log.inner_text().splitlines() if "%" in line)
            assert shown == [f"[0] 0-{share}", f"[1] 1-{share}"]
            go.touch()
        page.get_by_role("link", name="The whole log").click()
        expect(page.locator("body")).to_contain_text(f"[1] {MARKUP}")
        assert page.locator("img, script").count() == 0

        page.goto(f"/workloads/{long}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename == f"long-{long}.log"
        assert download.value.path().read_text().split() == [str(n + 1) for n in range(300_000)]


def test_leaving_work_is_not_idle_and_a_job_outside_the_queue_is_accounted_for(browser, live):
    slow = "trap '' TERM; echo ready; exec sleep 600"
    live.up().writes(live.submit("old", slow, gpu=2, grace="10m"), "ready")
    live.submit("new", gpu=1, priority="P1")
    live.reaches("old", "stopping")
    with tab(browser, live) as page:
        enter(page, live.client)
        expect(page.locator("#totals")).to_contain_text("In seats1On loan0Leaving1Idle0")
        assert sorted(page.locator("#map .gpu span b:visible").all_inner_texts()) == ["new", "old"]
        live.client.cancel("old")
        live.submit("then", after="new")
        page.get_by_role("link", name="Tenants").click()
        expect(page.locator("#queue")).to_contain_text("1 waiting job is not in the queue")
        expect(page.locator("#queue")).not_to_contain_text("No job waits")


def test_a_member_asks_for_quota_and_an_approval_shows_with_text_selected(browser, live):
    live.up().apply(LAB)
    with tab(browser, live, timezone_id="Asia/Tokyo") as page:
        enter(page, live.user("ann", tenant="lab"))
        page.get_by_role("link", name="Costs").click()
        page.get_by_role("link", name="Ask for quota").click()
        fields = {"Name": "launch", "How many": "1", "More GPUs": "2", "Duration": "soon"}
        for label, value in (fields | {"Start": "2099-01-01T09:00", "Reason": "demo"}).items():
            page.get_by_label(label).fill(value)
        press(page, "Ask")
        expect(page.locator("main output")).to_have_text(re.compile("^Duration: 'soon' is not"))
        page.get_by_label("Duration").fill("3d")
        press(page, "Ask")
        expect(page.locator("#requests")).to_contain_text("a guarantee of 1 GPU, 2 GPUs more")
        assert live.client.quota_request("launch")["spec"]["start"].startswith("2099-01-01T00:00")

        last = datetime.fromtimestamp(time.time(), UTC).date() - timedelta(weeks=2)
        week = f"{last - timedelta(days=6)} to {last}"
        page.get_by_role("link", name=week).click()
        expect(page.locator("body")).to_contain_text(f"The week from {week}")

    with tab(browser, live) as page:
        enter(page, live.client)
        page.get_by_role("link", name="Costs").click()
        page.locator("blockquote").select_text()
        press(page, "Approve")
        expect(page.locator("#requests")).to_contain_text("Judged by owner")


def test_a_member_holds_changes_releases_and_reruns_only_their_own_job(browser, live):
    live.up().apply(LAB)
    ann, others = live.user("ann", tenant="lab"), live.submit("others", tenant="lab")
    command = 'cd $TIDECELL_CHECKPOINT_DIR; echo run-$(ls | wc -l); mktemp -p "$PWD"; sleep 600'
    job = ann.submit(command, name="fit", cpu=0.01)["id"]
    with tab(browser, live) as page:
        enter(page, ann)
        page.goto(f"/workloads/{others}")
        expect(page.locator("#change")).to_have_count(0)
        page.goto(f"/workloads/{job}")
        said, log = page.locator("#change output"), page.get_by_role("log")
        expect(log).to_contain_text("/tmp.")
        expect(page.get_by_label("Priority").locator("option")).to_have_text(
            ["as it is", "P2", "P3"]
        )
        page.get_by_label("Memory").fill("lots")
        press(page, "Change")
        expect(said).to_have_text(re.compile("^Memory: 'lots' is not"))
        page.get_by_label("Memory").fill("2Gi")
        page.once("dialog", lambda dialog: dialog.accept())
        press(page, "Hold")
        expect(page.locator("h1")).to_contain_text("waiting held")
        press(page, "Change")
        expect(page.locator("#request")).to_contain_text("2Gi")
        press(page, "Release")
        expect(log).to_contain_text("run-1")

        page.get_by_label("Time limit").fill("2h")
        page.keyboard.press("Enter")
        expect(page.locator("#facts")).to_contain_text("Time limit2h")
        ann.cancel(job)
        page.get_by_label("Time limit").fill("3h")
        press(page, "Run it again")
        expect(said).to_have_text("It is queued again.")
        expect(page.locator("#facts")).to_contain_text("Time limit3h")
        expect(log).to_contain_text(re.compile("run-0.*run-1.*run-2", re.S))
