"""The trace and the cluster that a history becomes, as the simulator reads them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sim.slurm.exports import RECORD, export, history_of
from tidecell.sim.inputs import read_inputs
from tidecell.sim.outputs import write_csv
from tidecell.sim.simulation import Simulation
from tidecell.sim.slurm.cluster import estimate_cluster
from tidecell.sim.slurm.trace import TRACE_COLUMNS, tenant_names, trace_rows
from tidecell.specs import Configuration
from tidecell.specs.files import parse_documents

LATER = {"Start": "2027-01-08T10:05:00"}


def imported(folder, *changes):
    return converted(folder, history_of(folder, export(*changes)).jobs)


def converted(folder, jobs):
    tenants = tenant_names(jobs)
    estimate = estimate_cluster(jobs, tenants)
    write_csv(folder / "trace.csv", TRACE_COLUMNS, trace_rows(jobs, tenants, estimate.pools, "P2"))
    documents = parse_documents(estimate.text)
    configuration = Configuration().applying(documents.declarations)
    return configuration, read_inputs(configuration, documents, folder / "trace.csv", None)


def jobs_of(folder, *changes):
    return [arrival.job for arrival in imported(folder, *changes)[1].arrivals]


def nodes_of(folder, *changes):
    configuration = imported(folder, *changes)[0]
    return {
        name: (node.pool, (kind := configuration.node_types[node.type]).gpu, kind.cpu)
        for name, node in configuration.nodes.items()
    }


def test_names_become_valid_and_stay_distinct(tmp_path):
    jobs = jobs_of(
        tmp_path,
        {"JobID": "1_2", "JobName": "my run|\u00e9t\u00e9", "Account": "r&d"},
        {"JobID": "2+0", "JobName": "\u5316", "Account": "r-d"},
        {"JobID": "300", "JobName": "", "Account": "\u5316"},
        {"JobID": "300", "JobName": "", "Account": ""} | LATER,
    )
    assert [(job.name, job.tenant) for job in jobs] == [
        ("1_2-my-run-ete", "r-d-2"),
        ("2.het0", "r-d"),
        ("300", "account"),
        ("300.run2", "default"),
    ]


def test_an_account_is_the_declared_tenant_that_ends_in_its_name(tmp_path):
    jobs = history_of(tmp_path, export({}, {"Account": "speech"})).jobs
    tenants = tenant_names(jobs, ["lab", "lab/Vision", "a/speech", "b/speech"])
    assert (tenants["vision"], tenants["speech"]) == ("lab/Vision", "speech")


def test_a_job_on_several_nodes_keeps_its_totals(tmp_path):
    even, uneven = jobs_of(
        tmp_path,
        {"AllocTRES": "cpu=10,gres/gpu=8,mem=64G,node=4", "NodeList": "g[1-4]"},
        {"AllocTRES": "cpu=6,gres/gpu=3,mem=3G,node=2", "NodeList": "g[1-2]"},
    )
    shapes = [
        (j.replicas.high, j.strategy, j.resources.gpu, j.resources.cpu) for j in (even, uneven)
    ]
    assert shapes == [(4, "strict_spread", 2, 2.5), (3, "pack", 1, 2)]
    assert (even.resources.memory, uneven.resources.memory) == (2**34, 2**30)


def test_only_a_model_that_was_asked_for_binds_a_job(tmp_path):
    got = {"AllocTRES": "cpu=1,gres/gpu:a100=1"}
    jobs = jobs_of(tmp_path, got | {"ReqTRES": "gres/gpu=1"}, got | {"ReqTRES": "gres/gpu:a100=1"})
    assert [job.resources.gpu_model for job in jobs] == ["", "a100"]


def test_a_time_limit_lets_a_job_run_as_long_as_it_did(tmp_path):
    limits = ("2-00:00:00", "00:59:00", "UNLIMITED", "Partition_Limit")
    jobs = jobs_of(tmp_path, *({"Timelimit": limit} for limit in limits))
    assert [job.time_limit for job in jobs] == [172800, 3600, None, None]


def test_like_nodes_are_as_large_as_the_most_seen_on_one(tmp_path):
    cpus = {"Partition": "cpu", "AllocTRES": "cpu=4", "NodeList": "c1"}
    nodes = nodes_of(tmp_path, {}, {}, LATER, {"NodeList": "g2"}, cpus)
    assert nodes == {"g1": ("gpu", 4, 16), "g2": ("gpu", 4, 16), "c1": ("cpu", 0, 4)}


def test_partitions_that_share_a_node_are_one_pool(tmp_path):
    places = (("long", "g1"), ("short", "g1"), ("short", "g2"), ("test", "g2"))
    jobs = jobs_of(tmp_path, *({"Partition": name, "NodeList": node} for name, node in places))
    assert {job.pool for job in jobs} == {"long"}


def test_without_node_lists_the_cluster_holds_the_peak(tmp_path):
    unlisted = {"NodeList": None}
    nodes = nodes_of(tmp_path, unlisted, unlisted, unlisted | LATER)
    assert nodes == {"node1": ("default", 2, 8), "node2": ("default", 2, 8)}


ODD = [
    *("", "Unknown", "0", "7", "null", "1_2", "|", "\n", "\u5316", "9-00:00:00", "g[1-3]", "a["),
    *("cpu=1,node=3", "cpu=3,gres/gpu:a=5,node=2,mem=1K", "cpu=1,mem=1000P", "1970-01-01T00:00:00"),
]
CHANGES = st.dictionaries(
    st.sampled_from([*RECORD, "Timelimit", "ReqTRES"]), st.sampled_from(ODD), max_size=3
)


@settings(max_examples=150, deadline=None)
@given(st.lists(CHANGES, max_size=3))
def test_whatever_is_imported_can_be_simulated(tmp_path_factory, changes):
    folder = tmp_path_factory.getbasetemp()
    jobs = history_of(folder, export({}, *changes)).jobs
    result = Simulation(*converted(folder, jobs), 60).run()
    assert len(result.ids) + len(result.skipped) == len(jobs) > 0
