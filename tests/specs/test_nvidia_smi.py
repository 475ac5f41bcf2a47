import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidecell.specs import InputError, NodeType
from tidecell.specs.files import parse_documents
from tidecell.specs.reading.nvidia_smi import node_type_in

REAL = Path(__file__).parents[3] / "shared/data/nvidia"
BRIDGED = """\
\x1b[4m\tGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tNODE\tNV4\tNODE\t0-31\t0
GPU1\tNODE\t X \tNODE\tNV4\t0-31\t0
GPU2\tNV4\tNODE\t X \tNODE\t0-31\t0
GPU3\tNODE\tNV4\tNODE\t X \t0-31\t0

Legend:
  X    = Self
"""


@pytest.mark.skipif(not REAL.exists(), reason="the outputs of real machines are not here")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("topo-a100-8gpu-10nic", {"numa": 2}),
        ("topo-dgx1-v100-4mlx", {"switch": 2, "numa": 4}),
        ("topo-h100-8gpu-spaces", {"numa": 4}),
        ("topo-h200-8gpu-8nic", {"numa": 4}),
        ("topo-pcie-8gpu-1nic-ansi", {"numa": 4}),
        ("topo-rtx4090-8gpu-pcie", {"switch": 4}),
        ("topo-workstation-2gpu-2nic-spaces", {}),
        ("mig-a100-80gb-mixed", {"mig-1g.10gb": 2, "mig-2g.20gb": 1, "mig-3g.40gb": 1}),
        ("mig-a100-80gb-two-gpus", {"mig-1g.20gb": 1, "mig-2g.20gb": 3, "mig-7g.80gb": 1}),
    ],
)
def test_real_machines(name, expected):
    found = node_type_in((REAL / f"{name}.txt").read_text(), name)
    assert found["levels"] | found.get("custom", {}) == expected


@pytest.mark.parametrize("text", [BRIDGED, BRIDGED.expandtabs().replace("\n", "\r\n")])
def test_the_command_prints_a_node_type_that_can_be_applied(live, text):
    (live.folder / "topo").write_bytes(f"$ nvidia-smi topo -m\n{text}".encode())
    printed = live.cli("import", "topology", "topo", "--memory", "1Ti").stdout
    [kind] = parse_documents(printed).items
    assert (kind.gpu, kind.cpu, kind.memory) == (4, 32, 2**40)
    assert kind.levels == {"nvlink": ((0, 2), (1, 3))}


def test_a_list_that_was_copied_from_a_page_is_read():
    listed = "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-1)".replace(" ", "\xa0")
    assert node_type_in(listed, "list") == {"gpu": 1, "gpu_model": "A100"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello", "it is not the output of"),
        (BRIDGED[: BRIDGED.index("GPU3\tNODE")], "it names 4 GPUs, but has rows for 3"),
        (BRIDGED.replace("NV4\t0-31", "NV?\t0-31"), ":3: 'NV?' is no link to GPU3"),
        (BRIDGED + "GPU 0: A100 (UUID: x)", "its matrix has 4 GPUs, and its list 1"),
        (BRIDGED * 2, "give one machine's matrix"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        node_type_in(text, "topo")


@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from(["\t", "  "]))
def test_a_printed_machine_reads_back_with_its_levels(half_in_switches, switch, gap):
    numa = half_in_switches * switch
    gpus = range(2 * numa)

    def link(a, b):
        near = "PIX" if a // switch == b // switch else "NODE"
        return "X" if a == b else near if a // numa == b // numa else "SYS"

    rows = [
        ["", *(f"GPU{b}" for b in gpus)],
        *([f"GPU{a}", *(link(a, b) for b in gpus)] for a in gpus),
    ]
    found = node_type_in("\n".join(map(gap.join, rows)), "topo")
    assert (found["gpu"], set(found["levels"].values())) == (2 * numa, {switch, numa} - {1})


WORDS = BRIDGED.replace("\n", " \n ").replace("\t", " ").split(" ")
OTHERS = ["", "\n", "X", "SYS", "PIX", "NV1", "GPU1", "9-1", "\nGPU 0: A (UUID", "\nMIG 1g Device"]


@given(st.dictionaries(st.integers(0, len(WORDS) - 1), st.sampled_from(OTHERS), max_size=3))
def test_a_damaged_matrix_is_refused_or_gives_a_valid_type(changes):
    try:
        found = node_type_in(" ".join(changes.get(n, word) for n, word in enumerate(WORDS)), "topo")
    except InputError:
        return
    assert NodeType(**{"name": "t", "cpu": 1, "memory": 0} | found).gpu <= 4


def test_cpu_affinity_gives_numa_nodes_where_every_link_reads_sys():
    links = [["X" if other == gpu else "SYS" for other in range(8)] for gpu in range(8)]
    rows = [f"GPU{i} {' '.join(row)} {'0-31' if i < 4 else '32-63'}" for i, row in enumerate(links)]
    assert node_type_in("\n".join(rows), "matrix")["levels"] == {"numa": 4}
