import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from queue import SimpleQueue

from prometheus_client.parser import text_string_to_metric_families

from tests.live import PATIENCE, eventually, need

ALERTS = Path(__file__).parents[2] / "deploy/alerts.yaml"
QUICK = "{kind: Settings, sample_every: 0.1s, log_limit: 1Mi}\n---\n"


def alerts_of(live):
    return [each["reason"]["code"] for each in live.client.decisions() if each["kind"] == "alert"]


def test_a_budget_warns_once_and_holds_back_new_p2_work_until_it_is_raised(live):
    budget = "{kind: Tenant, name: lab, budget: {monthly: %s, warn: 1%%, hold: true}}"
    live.up(gpus=4).apply(QUICK + "{kind: Prices, gpu: 3600}\n---\n" + budget % 3)
    live.submit("spender", tenant="lab", gpu=1)
    eventually(lambda: "budget_spent" in alerts_of(live))
    for name, tenant, priority in (
        ("held", "lab", "P2"),
        ("p1", "lab", "P1"),
        ("x", "default", "P2"),
    ):
        live.submit(name, tenant=tenant, gpu=1, priority=priority)
    live.reaches("p1", "running")
    live.reaches("x", "running")
    assert "budget" in live.client.why("held")["reason"]["message"]
    assert live.state_of("spender") == "running"

    live.down()
    live.up(gpus=4)
    assert live.state_of("held") == "waiting"
    live.apply(budget % 10**6)
    live.reaches("held", "running")
    assert alerts_of(live).count("budget_spent") == 1


def test_a_weekly_report_goes_to_its_webhook_once(live):
    received = SimpleQueue()

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            page = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.send_response(200 if self.path == "/good" else 500)
            self.end_headers()
            received.put((self.path, self.headers["Tidecell-Tenant"], "<h1>lab</h1>" in page))

    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        tenant = "{kind: Tenant, name: lab, report: {webhook: 'http://127.0.0.1:%d/%s'}}"
        live.up().apply(tenant % (hook.server_port, "bad"))
        eventually(lambda: alerts_of(live) == ["report_failed"])
        live.apply(tenant % (hook.server_port, "good"))
        deliveries = [received.get(timeout=PATIENCE) for _ in range(2)]
        assert deliveries == [("/bad", "lab", True), ("/good", "lab", True)]
        eventually(lambda: b'"reported":{"lab"' in (live.state / "tidecell.db-wal").read_bytes())
        hook.shutdown()


def test_logs_and_history_are_bounded_and_the_bill_is_not_changed(live):
    live.up().apply(QUICK + "{kind: Prices, gpu: 1000, cpu: 1000, memory: 1000}")
    job = live.submit("chatty", "seq 1000000; sleep 2", gpu=1)
    live.finished(job)
    log = live.state / f"jobs/{job}/log"
    eventually(lambda: log.stat().st_blocks * 512 < 3 * 2**20)
    mark, *kept = live.client.logs(job).splitlines()
    assert mark == "tidecell: output is missing here: the log was trimmed to its last log_limit"
    assert kept == [str(n) for n in range(int(kept[0]), 1000001)]
    assert 1 < int(kept[0]) < 990000

    bill = live.client.bill(workloads=True)
    assert float(bill["total"]) > 0.5
    live.apply("{kind: Settings, history: 0.1s}")
    eventually(lambda: not log.exists() and not live.client.decisions(job))
    assert "this job's log is gone" in live.client.logs(job)
    assert live.client.bill(workloads=True) == bill


def test_metrics_give_each_sla_and_the_alert_rules_use_only_those(live):
    live.up().apply(QUICK + "{kind: Tenant, name: lab}")
    live.submit("victim", gpu=2)
    live.reaches("victim", "running")
    for name in ("first", "second"):
        live.submit(name, gpu=2, priority="P0")
    live.reaches("first", "running")
    page = live.http("GET", "/metrics").text
    families = {each.name: each for each in text_string_to_metric_families(page)}

    def value(name, **labels):
        samples = families[f"tidecell_{name}"].samples
        return next(each.value for each in samples if each.labels == labels)

    assert (value("waiting_jobs", priority="P0"), value("recent_evictions")) == (1, 1)
    assert value("allocated", tenant="default", resource="gpu") == 2
    assert value("wait_seconds", priority="P0", percentile="50") > 0
    assert value("recent_lost_gpu_seconds") > 0
    assert "p0_waits" in alerts_of(live)
    assert "P0 wait" in live.cli("sla").stdout
    assert json.loads(live.cli("sla", "-o", "json").stdout)["evictions"] == 1
    assert set(re.findall(r"tidecell_\w+", ALERTS.read_text())) <= families.keys()

    need("promtool")
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    subprocess.run(["promtool", "check", "metrics"], input=page.encode(), check=True)
