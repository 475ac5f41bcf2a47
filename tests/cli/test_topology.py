"""From Slurm's topology to a server that shows it, and that places jobs by it."""

import csv
import json

from tidecell.specs.files import parse_documents

SLURM = "".join(f"BlockName=r{n} Nodes=n[{3 * n - 2}-{3 * n}]\n" for n in range(1, 5))
SLURM += "BlockSizes=3,6\n"
KIND = "# Ours.\nkind: NodeType\nname: gb200\ngpu: 4\ncpu: 64\nmemory: 1Ti\n"
LAB = "{kind: Tenant, name: lab, guarantee: [{cell: rack}, {cell: node, count: 2, within: rack}]}\n"


def imported(live, *options):
    return live.cli("import", "topology", live.write(SLURM, "topology.conf"), *options)


def table(live, *arguments):
    return [" ".join(line.split()) for line in live.cli(*arguments).stdout.splitlines()]


def test_a_cluster_keeps_its_documents_and_its_nodes_get_labels(live):
    gpus = "kind: Nodes\nnames: n[1-11]\npool: big\nrack: old\nlabels: {tier: '007'}\n"
    cluster = live.write("---\n".join([KIND, gpus, "{kind: Nodes, names: login}\n", LAB]))
    result = imported(live, "--cluster", cluster)
    assert result.stdout.startswith(f"{KIND}---\n{LAB}---\nkind: Topology")
    assert "left out: n12" in result.stderr
    assert "left as before: login" in result.stderr
    *_, last, login = parse_documents(result.stdout).items
    assert (last.names, last.pool, last.rack, login.labels) == ("n[10-11]", "big", None, {})
    assert last.labels == {"tier": "007", "tidecell.io/block": "r3-r4", "tidecell.io/rack": "r4"}
    assert imported(live, "--cluster", live.write(result.stdout)).stdout == result.stdout

    other = live.write(f"{KIND}---\nkind: Nodes\nnames: m[1-2]")
    refused = live.cli("import", "topology", "topology.conf", "--cluster", other, code=2)
    assert "the cluster has none of its nodes" in refused.stderr


def test_a_simulation_places_segments_in_the_imported_racks(live):
    levels = live.write(imported(live).stdout, "levels.yaml")
    trace = live.write(
        "job,submit,duration,replicas,gpu,segment,within\na,0,60,4,4,2,block", "t.csv"
    )
    live.cli("simulate", live.write(KIND), levels, "--trace", trace, "--out", "out")
    with (live.folder / "out" / "runs.csv").open() as file:
        racks = {int(r["replica"]): (int(r["node"][1:]) - 1) // 3 for r in csv.DictReader(file)}
    assert racks[0] == racks[1] != racks[2] == racks[3]
    assert racks[0] // 2 == racks[2] // 2


def test_the_commands_show_levels_domains_guarantees_and_segments(pretended):
    live = pretended
    live.start(live.write("---\n".join([KIND, LAB, imported(live).stdout])))
    assert table(live, "get", "topology") == [
        "LEVEL LABEL DOMAINS NODES",
        "block tidecell.io/block 2 12",
        "rack tidecell.io/rack 4 12",
    ]
    racks = json.loads(live.cli("get", "topology", "rack", "-o", "json").stdout)
    assert [(each["name"], each["within"], each["nodes"]) for each in racks][-1] == (
        "r4",
        {"block": "r3-r4"},
        "n[10-12]",
    )
    assert "r1 block=r1-r2 12 0 0 lab n[1-3]" in table(live, "describe", "topology", "rack")
    assert "did you mean 'rack'" in live.cli("get", "topology", "rak", code=2).stderr
    assert "domains block=r3-r4 rack=r3" in table(live, "describe", "node", "n7")

    guarantee = "1 rack, 2 nodes in one rack"
    assert any(
        row.startswith("lab 20 ") and guarantee in row for row in table(live, "get", "tenants")
    )
    assert {f"guarantee {guarantee}", "bound_to n[1-5]"} <= {
        *table(live, "describe", "tenant", "lab")
    }

    layout = ("--replicas=4", "--gpu=4", "--segment=2", "--segment-within=rack", "--within=block")
    live.cli("run", "--detach", "--name=train", *layout, "true")
    live.reaches("train", "running")
    assert {"within block", "segment 2", "segment_within rack"} <= {
        *table(live, "describe", "train")
    }
    rack_of = {node["name"]: node["rack"] for node in live.client.nodes()}
    ranks = {
        each["replica"]: rack_of[each["node"]] for each in live.client.job("train")["replicas"]
    }
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]

    assert "rack" in live.cli("delete", "topology", code=2).stderr  # The guarantee needs it.
    live.clear()
    live.cli("delete", "tenant", "lab")
    assert "Topology default deleted" in live.cli("delete", "topology").stdout
    assert "give the name" in live.cli("delete", "tenant", code=2).stderr


def test_one_machine_takes_a_topology(live):
    live.up()
    assert "no node is in a domain" in live.cli("get", "topology").stderr
    live.apply("{kind: Topology, levels: {row: example.com/row}}")
    assert table(live, "get", "topology")[1:] == ["row example.com/row 0 0"]
    live.cli("delete", "topology")
    assert live.client.documents("topology") == []
