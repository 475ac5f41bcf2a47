import pytest

from tidecell.specs import InputError
from tidecell.specs.hostlists import compress_hosts
from tidecell.specs.reading.slurm_levels import levels_of
from tidecell.specs.reading.slurm_topology import network_in

TREE = """\
# Two spines, each with two leaves.
SwitchName=l1 Nodes=n[1-2]
SwitchName=l2 Nodes=n[3,4] LinkSpeed=100
SwitchName=l3 Nodes=n5,n6
SwitchName=l4 Nodes=n7
SwitchName=s1 Switches=l[1-2]
SwitchName=s2 Switches=l[3-4]
SwitchName=top Switches=s1,s2
"""
UNTIDY = """
switchname = top   SWITCHES=s1,\\
    s2  # The core.
SwitchName=s1\tSwitches="l[1-2]"
SwitchName=s2 \\  # It goes on.
  Switches=l[3-4]
  SwitchName=l1 Nodes=n[1-\\
2]
SwitchName=l2 LinkSpeed=100 Nodes=n[3,4]
#SwitchName=l3 Nodes=n9
SwitchName=l3 Nodes=n5,n6
SwitchName=l4 Level=0 Nodes=n7 Switches="""
AS_YAML = """\
---
- topology: plain
  flat: true
- topology: other
  block: {blocks: [{block: b, nodes: n1}]}
- topology: fabric
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: s[1-2]
      - {switch: s1, children: "l[1-2]"}
      - {switch: s2, children: "l[3-4]"}
      - switch: l1
        nodes: n[1-2]
      - switch: l2
        nodes: n[3,4]
      - switch: l3
        nodes: n5,n6
      - switch: l4
        nodes: n7
"""
BLOCKS = "".join(f"BlockName=b{n} Nodes=n[{2 * n - 1}-{2 * n}]\n" for n in range(1, 6))


def domains(text):
    found = {}
    for level, tier in levels_of(network_in(text, "file")).items():
        members = {name: [n for n in tier if tier[n] == name] for name in tier.values()}
        found[level] = {name: compress_hosts(nodes) for name, nodes in members.items()}
    return found


@pytest.mark.parametrize("text", [TREE, UNTIDY, AS_YAML])
def test_leaves_are_racks_and_the_switch_above_all_is_no_level(text):
    assert list(domains(text).items()) == [
        ("block", {"s1": "n[1-4]", "s2": "n[5-7]"}),
        ("rack", {"l1": "n[1-2]", "l2": "n[3-4]", "l3": "n[5-6]", "l4": "n7"}),
    ]


def test_switches_that_share_nodes_are_one_domain():
    text = TREE + "SwitchName=twin Switches=l[1-2]\nSwitchName=rail Nodes=n[1-2]"
    assert domains(text) == domains(TREE)
    levels_of(network := network_in(text, "file"))
    assert "'l1' and 'rail'" in network.notes[0]
    assert "'s1' and 'twin'" in network.notes[1]


def test_a_leaf_beneath_the_top_is_a_block_of_its_own():
    text = TREE.replace("s1,s2", "s1,s2,l5") + "SwitchName=l5 Nodes=n[8-9]"
    assert domains(text)["block"] == {"s1": "n[1-4]", "s2": "n[5-7]", "l5": "n[8-9]"}


def test_blocks_are_racks_and_larger_sizes_join_them_in_order():
    assert list(domains(BLOCKS)) == ["rack"]
    levels = domains(f"BlockSizes=2,4,8,16\n{BLOCKS}")
    assert list(levels) == ["spine", "block", "rack"]
    assert levels["block"] == {"b1-b2": "n[1-4]", "b3-b4": "n[5-8]", "b5": "n[9,10]"}
    assert levels["spine"] == {"b1-b4": "n[1-8]", "b5": "n[9,10]"}
    spare = BLOCKS.replace("BlockName=b2", "BlockName=spare\nBlockName=b2") + "BlockSizes=2,4"
    assert domains(spare)["block"] == {
        "b1-spare": "n[1-2]",
        "b2-b3": "n[3-6]",
        "b4-b5": "n[7-9,10]",
    }


def test_blocks_in_yaml():
    listed = "".join(f"    - block: b{n}\n      nodes: n{n}\n" for n in (1, 2, 3))
    text = f"- topology: nvl\n  block:\n    block_sizes: [1, 2]\n    blocks:\n{listed}"
    assert domains(text)["block"] == {"b1-b2": "n[1-2]", "b3": "n3"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing.", "file: it has no switch or block with nodes"),
        ("\nSwitchName=a \\\n Node=n1", "file:2: the line cannot have 'Node'; did you mean"),
        ("Nodes=n1", "file:1: a line cannot begin with 'Nodes'"),
        ("SwitchName=a Nodes=n1, n2", "'n2' is not Key=value"),
        ("SwitchName=a Nodes=n1 Nodes=n2", "Nodes is given twice"),
        ("SwitchName= Nodes=n1", "the switch has no name"),
        ("SwitchName=a", "has neither nodes nor switches"),
        ("SwitchName=a Nodes=n[2-1]", "file:1: .* has a bad range"),
        (TREE + "SwitchName=l1 Nodes=n9", "file:9: switch 'l1' is also at file:2"),
        (TREE + "SwitchName=x Switches=l5", "file:9: there is no switch 'l5'"),
        (TREE.replace("l[1-2]", "l1,top"), "is beneath itself"),
        (TREE + BLOCKS, "both switches and blocks"),
        (BLOCKS + "BlockName=x Nodes=n3", "file:6: node n3 is also in block 'b2'"),
        (BLOCKS + "BlockSizes=2,6", "block size 6 is not 2 times"),
        (BLOCKS + "BlockSizes=0", "block sizes are numbers"),
        ("RingName=r Nodes=n[1-4]", "a ring has no levels"),
        (TREE + "Include more.conf", "file:9: Include is not followed"),
        ("".join(f"SwitchName=s{i} Nodes=n[1-99999]\n" for i in range(11)), "over 1,000,000"),
        ("- topology: t\n  flat: true", "it has no tree and no blocks"),
        ("- topology: t\n  tree: {switches: none}", "file:2: it needs a list of switches"),
        (AS_YAML.replace("nodes: n7", "node: n7"), "file:21: unknown key 'node'"),
        (AS_YAML.replace("nodes: n7", "nodes: [n7]"), "file:21: nodes is one word"),
    ],
    ids=lambda value: value[-24:],
)
def test_faults_name_their_line(text, message):
    with pytest.raises(InputError, match=message):
        domains(text)
