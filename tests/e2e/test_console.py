"""The console in a real browser, on a real server."""

import re
import signal
import socket
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser import chromium, tab
from tests.live import TWO_TENANTS, eventually

PAGES = ("/", "/workloads", "/submit", "/tenants", "/services", "/calendar", "/costs", "/ask")
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
FUTURE = f"""
kind: Settings
sample_every: 0.2s
---
kind: Prices
gpu: 3600
---
kind: Tenant
name: lab
limit: {{gpu: 2}}
budget: {{monthly: 9000}}
---
kind: Service
name: bots
tenant: lab
command: exec python3 -m http.server --bind 127.0.0.1 $PORT
resources: {{gpu: 0.5, cpu: 0.01}}
replicas: 1..4
capacity: 10
version: v1
---
kind: Event
name: battle
start: +1d
duration: 2h
services: {{bots: {{replicas: 2}}}}
---
kind: Event
name: siege
start: +2d
duration: 2h
services: {{bots: {{replicas: 2}}}}
---
kind: Event
name: skirmish
start: +1s
duration: 1s
services: {{bots: {{replicas: 1}}}}
---
kind: QuotaRequest
name: more
tenant: lab
limit: {{gpu: 1}}
duration: 1d
reason: {MARKUP}
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def enter(page, client):
    page.goto(client.console_link())
    expect(page.get_by_role("heading", name="The cluster")).to_be_visible()


def test_sign_in_submit_read_the_log_and_see_an_eviction(browser, live):
    live.up().apply(TWO_TENANTS + "---\n{kind: Settings, sample_every: 0.2s}")
    with tab(browser, live) as page:
        page.goto(eventually(lambda: re.search(r"console is at (\S+)", live.printed()))[1])
        expect(page.locator("#totals")).to_contain_text("GPUs2")
        page.get_by_role("link", name="Workloads").click()
        page.get_by_role("link", name="Submit a job").first.click()
        page.get_by_label("Name").fill("<script>")
        page.get_by_label("Command").fill(f"echo '{MARKUP}'; exec sleep 600")
        page.get_by_label("Profile").select_option("rl-training")
        page.get_by_label("Tenant").select_option("lab/a")
        page.get_by_label("Replicas").fill("2")
        page.get_by_role("button", name="Try it first").click()
        expect(page.locator("main output")).to_contain_text("'<script>' is not a")
        page.get_by_label("Name").fill("train")
        page.keyboard.press("Enter")
        expect(page.locator("main output")).to_contain_text("would start with 2 replicas on loan")
        assert live.client.jobs() == []
        page.get_by_role("button", name="Submit").click()

        expect(page.get_by_role("log")).to_contain_text(f"[1] {MARKUP}")
        expect(page.locator("#usage")).to_contain_text(re.compile(r"2, not measured.* of 2", re.S))
        assert page.locator("main img, main script").count() == 0
        live.submit("owner", tenant="lab/b", gpu=1)
        expect(page.locator("#story")).to_contain_text("was stopped: its loan was called back")
        expect(page.locator("#why")).to_contain_text("Why it is waiting")
        expect(page.locator("#why")).to_contain_text("owner")

        page.get_by_role("link", name="Tenants").click()
        expect(page.locator("#queue tbody tr")).to_have_text([re.compile("train")])
        page.get_by_role("link", name="Workloads").click()
        page.get_by_label("Name or id").fill("OWN")
        page.keyboard.press("Enter")
        expect(page.locator("tbody a")).to_have_text(["owner"])
        page.get_by_role("link", name="owner").click()
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Cancel the job").click()
        expect(page.locator("h1")).to_contain_text("cancelled")


def test_the_end_of_a_long_log_is_shown_as_that(browser, shared):
    with tab(browser, shared) as page:
        enter(page, shared.client)
        for lines, first in ((3, "^1\n"), (50_000, "^tidecell: earlier output is not shown")):
            job = shared.finished(shared.submit(f"lines-{lines}", ["seq", str(lines)]))
            page.get_by_role("link", name="Workloads").click()
            page.goto(f"{page.url.partition('?')[0]}/{job['id']}")
            expect(page.get_by_role("log")).to_have_text(re.compile(f"{first}.*{lines}", re.S))


def test_approve_an_event_and_a_quota_request_and_read_a_service(browser, live):
    live.up(gpus=4).apply(FUTURE)
    eventually(lambda: live.client.resolve("bots"))
    live.apply(FUTURE.replace("v1", "v2"))
    with tab(browser, live) as page:
        enter(page, live.client)
        page.get_by_role("link", name="Calendar").click()
        expect(page.locator(".chart")).to_contain_text("if all were approved")
        battle = page.locator("#event-battle")
        battle.get_by_label("Replicas of bots").fill("9")
        battle.get_by_role("button", name="Approve").click()
        expect(battle.get_by_role("alert")).to_contain_text("at most 4 replicas")
        battle.get_by_label("Replicas of bots").fill("3")
        battle.get_by_role("button", name="Approve").press("Enter")
        expect(battle).to_contain_text("to 3 replicas (GPUs: 1.5), as approved")
        expect(page.locator("main")).to_be_focused()
        page.get_by_role("link", name="Review skirmish").click()
        expect(page.locator("h1")).to_have_text("How skirmish went")

        page.get_by_role("link", name="Services").click()
        page.get_by_role("link", name="bots").click()
        expect(page.locator(".chart")).to_contain_text(re.compile("load.*ready.*rollout"))
        expect(page.locator("#rollout")).to_contain_text("Rolling out v2 in place of v1")
        live.apply(FUTURE.replace("exec python3", "exit 3; python3"))
        expect(page.locator("#rollout")).to_contain_text(
            re.compile("Rolled back to.*keep failing", re.S)
        )
        expect(page.locator(".chart li").last).to_have_text("rollback")
        expect(page.locator("#story .rolled-back")).to_have_count(1)

        page.get_by_role("link", name="Costs").click()
        expect(page.locator("blockquote")).to_have_text(MARKUP)
        page.get_by_role("button", name="Does it fit?").click()
        expect(page.locator("main output")).to_contain_text("It fits")
        page.get_by_label("Note").fill(MARKUP)
        live.apply(FUTURE.rpartition("---")[2].replace("gpu: 1", "gpu: 2"))
        expect(page.locator("#requests")).to_contain_text("2 GPUs more")
        expect(page.locator("main output")).to_be_empty()
        expect(page.get_by_label("Note")).to_be_focused()
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("#requests")).to_contain_text(f"Judged by owner: {MARKUP}")
        assert live.client.quota_request("more")["state"] == "active"
        expect(page.locator("#bill")).to_contain_text("% of 9,000")
        page.goto("/costs?period=2020-01..2099-12")
        expect(page.locator("#bill")).not_to_contain_text("% of")
        page.get_by_role("link", name="report of lab").click()
        expect(page.locator("#cost")).to_contain_text("USD")


def test_the_map_tells_each_kind_apart_and_works_by_keyboard(browser, live):
    live.up(gpus=4).apply(TWO_TENANTS.removesuffix("1}\n") + "2}")
    live.client.mark("local", True, [3])
    live.submit("seated", tenant="lab/a", gpu=1)
    live.submit("half", tenant="lab/b", gpu=0.5)
    live.submit("borrower", tenant="lab/a", gpu=1)
    with tab(browser, live) as page:
        enter(page, live.client)
        expect(page.locator("#map .broken")).to_have_attribute("aria-label", "local, GPU 3: broken")
        looks = {}
        for name in ("lab/a/seated, P2, in a seat", "lab/b/half", "on loan"):
            piece = page.locator("#map").get_by_role("link", name=name)
            style = piece.evaluate("piece => getComputedStyle(piece).backgroundImage")
            looks[name] = ("gradient" in style, round(piece.bounding_box()["width"]))
        assert len(set(looks.values())) == 3

        page.get_by_role("button", name="lab/b").focus()
        page.keyboard.press("Enter")
        expect(page.locator("#map a:not(.dim)")).to_have_text([re.compile("half")])
        for key in ("Tab", "Tab", "End", "Home", "ArrowRight"):
            page.keyboard.press(key)
        second = page.locator("#map a").nth(1)
        expect(second).to_be_focused()
        name = second.locator("b").inner_text()
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text(name)


def test_the_map_nests_domains_and_a_nodes_page_names_its_own(browser, pretended):
    documents = [
        "{kind: NodeType, name: g, gpu: 4, cpu: 8, memory: 1Gi}",
        "{kind: Topology, levels: {zone: z, block: b, rack: r}}",
        "{kind: Nodes, names: login}",
        "{kind: Nodes, names: 'cpu[1-40]', labels: {z: a}}",
    ]
    for z, b, r in (("b", 1, 1), ("b", 1, 2), ("a", 1, 10), ("a", 1, 9), ("a", 2, 1)):
        labels = f"{{z: {z}, b: {b}, r: {r}}}"
        documents.append(f"{{kind: Nodes, names: '{z}{b}r{r}n[1-6]', labels: {labels}}}")
    pretended.start(pretended.write("\n---\n".join(documents)))
    with tab(browser, pretended) as page:
        enter(page, pretended.client)
        outer = page.locator("#map > section")
        expect(outer.locator("> h2")).to_have_text(["zone a", "zone b, block 1", "other nodes"])
        inside = ["zone a", "block 1", "rack 9", "rack 10", "block 2, rack 1", "other nodes"]
        expect(outer.first.locator("h2")).to_have_text(inside)
        racks = page.locator("#map .domain .domain .rack")
        expect(racks.first.locator(".node > b")).to_have_text([re.compile("^a1r9n")] * 6)
        one, other = (each.bounding_box() for each in racks.all())
        assert one["y"] == other["y"]
        assert outer.first.locator(".loose").bounding_box()["width"] > 3 * one["width"]

        page.set_viewport_size({"width": 360, "height": 800})
        for size in ("small", "medium", "large"):
            page.get_by_label("Size").select_option(size)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.goto("/nodes/a1r9n1")
        expect(page.locator("#domains")).to_have_text("In zone a, block 1, rack 9.")


def test_the_map_leads_to_a_nodes_record_and_a_job_shows_its_goodput(browser, live):
    job = live.up().submit("fails", "exit 4")
    live.finished(job)
    live.client.mark("local", True, [1])
    with tab(browser, live) as page:
        enter(page, live.client)
        page.locator("#unwell").get_by_role("link", name="local").click()
        expect(page.locator("#faults")).to_contain_text("GPU 1 of local is broken")
        expect(page.locator("#failures")).to_contain_text("exited with code 4")
        page.goto(f"/workloads/{job}")
        expect(page.locator("#facts")).to_contain_text("Goodput0%")


def test_empty_pages_say_what_to_do_and_fit_a_phone_in_the_dark(browser, live):
    phone = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
    with tab(browser, live.up(), **phone) as page:
        enter(page, live.client)
        for path in PAGES:
            page.goto(path)
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            assert path in ("/submit", "/ask") or page.locator("p.empty").count()
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 26)"
        assert page.goto(f"/workloads/{MARKUP.replace('/', '')}").status == 404
        expect(page.locator("#problem")).to_contain_text("There is no job '<img")


def test_a_viewer_signs_in_by_token_outlasts_a_restart_and_is_told_when_out(browser, live):
    viewer = live.up().user("vi", role="viewer")
    with tab(browser, live) as page:
        page.goto("/workloads?search=late")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("output")).to_contain_text("not valid")
        page.get_by_label("Token").fill(viewer.token)
        page.keyboard.press("Enter")
        expect(page.locator("#list")).to_contain_text("Nothing matches")
        expect(page.get_by_role("link", name="Submit a job")).to_have_count(0)

        port = (live.state / "url").read_text().strip().rpartition(":")[2]
        live.down(signal.SIGKILL)
        expect(page.locator("#banner")).to_contain_text("cannot be reached")
        live.up("--port", port).submit("later")
        expect(page.locator("tbody a")).to_have_text(["later"])
        expect(page.locator("#banner")).to_be_hidden()
        live.client.remove_user("vi")
        expect(page.get_by_label("Token")).to_be_focused()
        expect(page.locator("body")).not_to_contain_text("later")


def test_every_tab_shows_the_sign_in_page_once_its_session_has_ended(browser, shared):
    with tab(browser, shared) as page:
        enter(page, shared.client)
        other = page.context.new_page()
        other.goto("/submit")
        page.get_by_role("button", name="Sign out").click()
        expect(other.get_by_label("Token")).to_be_visible()

        ann = shared.user("ann")
        other.get_by_label("Token").fill(ann.token)
        other.keyboard.press("Enter")
        expect(other.get_by_role("button", name="Try it first")).to_be_visible()
        ann.revoke_token(ann.whoami()["token"])
        expect(other.get_by_label("Token")).to_be_visible()


def test_on_a_new_port_one_signs_out_or_in_and_a_lost_answer_submits_once(browser, live):
    with tab(browser, live.up()) as page:
        enter(page, live.client)
        cookies, port = page.context.cookies(), urlsplit(page.url).port
    live.down()
    with socket.create_server(("127.0.0.1", port)), tab(browser, live.up()) as page:
        page.context.add_cookies(cookies)
        page.goto("/submit", wait_until="commit")
        expect(page.get_by_label("Token")).to_be_visible()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("button", name="Sign out")).to_have_count(0)

        def lose_the_answer(route):
            if route.request.post_data_json.get("dry_run"):
                route.continue_()
                return
            route.fetch()
            live.finished("once")
            route.abort()

        enter(page, live.client)
        page.goto("/submit")
        page.get_by_label("Name").fill("once")
        page.get_by_label("Command").fill("true")
        page.get_by_role("button", name="Try it first").click()
        submit = page.get_by_role("button", name="Submit")
        expect(submit).to_be_visible()
        page.route("**/v1/jobs", lose_the_answer, times=2)
        submit.click()
        expect(page.locator("h1")).to_contain_text("succeeded")
        assert len(live.client.jobs()) == 1
