"""Schemathesis on the API. TIDECELL_TEST_EXAMPLES=200 tries that many new ones for each route."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.live import pretending
from tests.rays import need_offline

EXAMPLES = os.environ.get("TIDECELL_TEST_EXAMPLES")
WORLD = """
{kind: NodeType, name: t, cpu: 8, memory: 8Gi, gpu: 2}
---
{kind: Nodes, names: "0"}
---
{kind: Tenant, name: "0", limit: {gpu: 1}}
---
{kind: Job, name: "0", command: train}
---
{kind: Service, name: "00", command: serve, gateway: false, autoscale: false}
---
{kind: Event, name: "0", start: +0s, duration: 1h, services: ["00"]}
---
{kind: QuotaRequest, name: "0", tenant: "0", limit: {gpu: 1}, duration: 1h}
"""


def test_no_request_breaks_the_server_and_answers_are_as_documented(tmp_path):
    # Random commands start no process here, and random URLs reach nothing.
    need_offline()
    with closing(pretending(tmp_path)) as live:
        live.start().apply(WORLD)
        url, token = ((live.state / name).read_text().strip() for name in ("url", "token"))
        checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
        options = f"--checks {checks} --phases fuzzing --max-examples {EXAMPLES or 10}"
        options += " --suppress-health-check all" + " --seed 1" * (not EXAMPLES)
        options += " --exclude-operation-id put_archive"  # It cannot make a zip file.
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        headers = ["--header", f"Authorization: Bearer {token}"]
        run = subprocess.run(
            [*command, *headers, *options.split()], cwd=tmp_path, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + live.printed()
        assert "Traceback" not in live.printed()
        assert live.client.status()["backend"] == "local"
