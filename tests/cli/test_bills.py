import csv
import json
from decimal import Decimal

import pytest

from tidecell import InputError

DOCUMENTS = """
kind: Prices
currency: EUR
gpu: 36000
---
kind: Profile
name: brief
defaults: {resources: {gpu: 1}, command: sleep 0.2}
---
kind: Tenant
name: lab/a
"""


def test_a_bill_is_the_same_as_a_table_csv_and_json_and_in_the_report(live):
    live.up().apply(DOCUMENTS)
    live.cli("run", "--tenant", "lab/a", "--name", "nap", "--profile", "brief", "--", "sleep", 0.2)
    total = Decimal(json.loads(live.cli("bill", "lab", "-o", "json").stdout)["total"])
    assert total >= 2
    for more in ([], ["--workloads"]):
        rows = csv.DictReader(live.cli("bill", "-o", "csv", *more).stdout.splitlines())
        assert sum(Decimal(row["amount"]) for row in rows) == total
        assert live.cli("bill", *more).stdout.split()[-2:] == ["total", f"{total:,}"]
    assert live.client.bill(period="2020-01")["total"] == "0.00"
    assert "did you mean 'lab'" in live.cli("bill", "lob", code=2).stderr
    live.cli("report", "lab", "--out", "lab.html")
    assert f"{total:,} EUR" in (live.folder / "lab.html").read_text()


@pytest.mark.parametrize("name", ["=cmd()", "<script>", "+1", "@a", "-a", "a\tb"])
@pytest.mark.parametrize(
    "document",
    [
        "{kind: Job, name: %s, command: 'true'}",
        "{kind: Job, name: j, command: 'true', tenant: %s}",
        "{kind: Job, name: j, command: 'true', roles: {%s: {}}}",
        "{kind: Service, name: %s, command: 'true', autoscale: false}",
        "{kind: Tenant, name: %s}",
        "{kind: Prices, currency: %s}",
    ],
)
def test_a_name_that_could_be_run_is_refused(shared, document, name):
    with pytest.raises(InputError, match="is not a"):
        shared.apply(document % json.dumps(name))
    with pytest.raises(InputError):
        shared.client.add_user(name)
