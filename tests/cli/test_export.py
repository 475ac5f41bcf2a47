import pytest
from ruamel.yaml import YAML

from tidecell.cli.export import quotas_for


def tenant(name, *namespaces, **limit):
    return {"name": name, "namespaces": namespaces, "limit": limit}


def exported(*tenants, pools=()):
    documents, remarks = quotas_for(list(tenants), list(pools))
    return {d["metadata"]["namespace"]: d["spec"]["hard"] for d in documents}, remarks


def test_the_servers_tenants_become_quotas_with_the_tightest_limit_above_them(live):
    nothing = live.up().cli("export", "quotas")
    assert (nothing.stdout, nothing.stderr) == ("", "tidecell: no tenant lists a namespace\n")
    live.apply("""
        kind: Tenant
        name: studio
        limit: {gpu: 8, cpu: 100, disk: 1GB}
        ---
        kind: Tenant
        name: studio/games/moba
        namespaces: [moba]
        limit: {gpu: 16, cpu: 2.5, memory: 64Gi, bandwidth: 1Gbit}
        ---
        kind: Tenant
        name: free
        namespaces: ["no", "1e3"]
    """)
    printed = live.cli("export", "quotas")
    reader = YAML(typ="safe", pure=True)
    reader.version = (1, 1)  # As kubectl reads it, where a bare `no` is false.
    number, moba, word = reader.load_all(printed.stdout)
    assert [each["metadata"]["namespace"] for each in (number, word)] == ["1e3", "no"]
    assert (moba["kind"], word["spec"]) == ("ResourceQuota", {"hard": {}})
    assert moba["spec"]["hard"] == {
        "requests.cpu": "2500m",
        "requests.memory": "64Gi",
        "requests.ephemeral-storage": "1000000000",
        "requests.nvidia.com/gpu": "8",
    }
    assert printed.stderr == "tidecell: moba: a quota cannot express the limit on bandwidth\n"


@pytest.mark.parametrize(
    ("others", "cpus"),
    [
        ([tenant("lab/b", "ns", cpu=3)], "5"),
        ([tenant("lab/b", "ns", cpu=3), tenant("lab", cpu=4)], "4"),
        ([tenant("lab/b", "ns"), tenant("lab", cpu=9), tenant("web", "ns", cpu=1)], "10"),
        ([tenant("lab", "ns", cpu=7)], "7"),
        ([tenant("lab/a/x", "ns", cpu=1)], "2"),
        ([tenant("lab/b", "ns")], None),
    ],
)
def test_tenants_that_share_a_namespace_get_what_they_may_use_together(others, cpus):
    quotas, remarks = exported(tenant("lab/a", "ns", cpu=2), *others)
    assert quotas["ns"].get("requests.cpu") == cpus
    assert remarks == ([] if cpus else ["ns: cpu has no quota: not all its tenants limit it"])


def test_custom_resources_get_their_kubernetes_names_where_those_can_be_told():
    custom = {"rdma.hca": 2, "mig-1g.10gb": 3, "hugepages-2Mi": 512, "amd.com.gpu": 4, "seats": 5}
    quotas, remarks = exported(tenant("a", "ns", memory=0, custom=custom))
    assert quotas["ns"] == {
        "requests.amd.com/gpu": "4",
        "requests.hugepages-2Mi": "512Mi",
        "requests.memory": "0",
        "requests.nvidia.com/mig-1g.10gb": "3",
        "requests.rdma/hca": "2",
    }
    assert remarks == [
        "ns: amd.com.gpu is taken to be amd.com/gpu",
        "ns: a quota cannot express the limit on seats",
    ]


def test_it_says_where_the_quotas_allow_more_than_the_limit():
    pools = [{"name": "train", "gpus": "exact"}, {"name": "default", "gpus": "plugin"}]
    tenants = tenant("lab", gpu=2.5), tenant("lab/a", "one"), tenant("lab/b", "two")
    quotas, remarks = exported(*tenants, pools=pools)
    assert quotas["one"] == quotas["two"] == {"requests.nvidia.com/gpu": "2"}
    assert remarks[1:] == [
        "two: a quota does not count the exact GPUs of train",
        "one, two share lab's limit, but are counted apart",
    ]
