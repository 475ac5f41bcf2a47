import csv
import re
from pathlib import Path

import pytest

from tests.sim.replays import outputs_in
from tests.sim.slurm.exports import export

REAL = Path(__file__).parents[3] / "shared/data/slurm"
FIELDS = (
    "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,End,"
    "Elapsed,ExitCode,State,NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName"
)
IN_TURN = export({}, {"JobID": "1.batch"}, {"Start": "2027-01-08T10:05:00"})
OWN = """\
kind: NodeType
name: t
cpu: 64
memory: 1Ti
gpu: 8
---
kind: Nodes
names: g1
pool: training
---
kind: Nodes
names: g2
pool: serving
---
kind: Tenant
name: lab/vision
"""


def waits(folder):
    return list(csv.reader((folder / "waits.csv").read_text().splitlines()))[1:]


def test_by_itself_it_prints_a_trace_and_what_it_skipped(live):
    done = live.cli("import", "sacct", live.write(IN_TURN, "sacct.txt"), "--no-stops")
    assert (
        done.stdout.splitlines()[1] == "1-train,vision,,P1,2027-01-08 09:00:00,3600,,1,,2,,8,32Gi"
    )
    assert "imported 2 jobs from 3 records" in done.stderr
    assert "skipped 1: steps" in done.stderr


def test_one_command_estimates_the_cluster_and_compares_waits(live):
    arguments = ("import", "sacct", live.write(IN_TURN, "sacct.txt"), "--out", "out")
    done = live.cli(*arguments)
    assert "is an estimate, of 1 node and 2 GPUs" in done.stderr
    assert re.search(r"vision +2 +35m +30m +1h5m +1h", done.stdout)
    expected = [["1-train", "vision", "300", "0"], ["3-train", "vision", "3900", "3600"]]
    assert waits(live.folder / "out") == expected

    cluster = live.folder / "out/cluster.yaml"
    cluster.write_text(cluster.read_text().replace("'g1'", "g[1-2]"))
    assert "use it with --cluster" in live.cli(*arguments, code=2).stderr
    live.cli(*arguments, "--cluster", cluster)
    assert [row[3] for row in waits(live.folder / "out")] == ["0", "0"]


def test_accounts_and_partitions_find_their_places_in_a_sites_own_cluster(live):
    files = (live.write(IN_TURN, "sacct.txt"), "--cluster", live.write(OWN))
    notes = live.cli("import", "sacct", *files, "--out", "out").stderr
    assert "account 'vision' is tenant lab/vision" in notes
    runs = outputs_in(live.folder / "out").runs
    assert [(run["tenant"], run["node"]) for run in runs] == [("lab/vision", "g1")] * 2


def test_an_export_with_no_job_that_ran_exits_2_and_writes_nothing(live):
    file = live.write(export({"Start": "None"}), "sacct.txt")
    refusal = live.cli("import", "sacct", file, "--out", "out", code=2).stderr
    assert "skipped 1: jobs that never started" in refusal
    assert not (live.folder / "out").exists()


@pytest.mark.skipif(not REAL.exists(), reason="the exports of real sites are not here")
@pytest.mark.parametrize(
    ("name", "options", "jobs"),
    [("sacct-with-steps.txt", (), 2), ("sacct-no-header.txt.gz", ("--fields", FIELDS), 4024)],
)
def test_real_exports(live, name, options, jobs):
    done = live.cli("import", "sacct", REAL / name, *options, "--out", "out")
    assert "unreadable" not in done.stderr
    assert outputs_in(live.folder / "out").summary["outcomes"] == {"succeeded": jobs}
