import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidecell.slurm import values

GI = 2**30


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "90": 5400,
        "05:30": 330,
        "00:15.5": 15.5,
        "01:00:01": 3601,
        "2-12": 216000,
        "2-00:30": 174600,
        "10-13:27:06": 912426,
    }.items(),
)
def test_each_form_of_duration(text, seconds):
    assert values.parse_duration(text) == seconds


@given(st.integers(0, 10**9))
def test_a_printed_duration_reads_back(seconds):
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    assert values.parse_duration(f"{days}-{clock}" if days else clock) == seconds


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cpu=2K,mem=62.50G,node=8", values.Tres(8, 2048, int(62.5 * GI))),
        ("gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G", values.Tres(gpu=2, gpu_models=["a100"])),
        ("gres/gpu:a=1,gres/gpu:b=2", values.Tres(gpu=3, gpu_models=["a", "b"])),
        ("billing=4,mem=1024,license/ansys=1", values.Tres(memory=GI, others=["license/ansys"])),
    ],
)
def test_a_list_of_resources_counts_each_gpu_once(text, expected):
    assert values.parse_tres(text) == expected


@pytest.mark.parametrize(
    ("text", "total"), {"4G": 4, "4Gn": 8, "4Gc": 24, "0?": 0, "2147484672Mn": 6}.items()
)
def test_requested_memory_is_for_the_job_a_node_or_a_cpu(text, total):
    assert values.parse_requested_memory(text, nodes=2, cpus=6) == total * GI


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "gpu": (1, []),
        "gpu:2,mic:1": (2, []),
        "PER_NODE:gpu:v100:2": (2, ["v100"]),
        "gpu:2080ti": (1, ["2080ti"]),
        "gpu:k80:4(IDX:0-3)": (4, ["k80"]),
    }.items(),
)
def test_the_older_list_of_gpus(text, expected):
    assert values.parse_gres(text) == expected


@pytest.mark.parametrize("parse", [values.parse_duration, values.parse_count, values.parse_memory])
@given(text=st.text("0129:.-KkP\u212a", max_size=12))
def test_any_text_is_refused_or_a_number_in_bounds(parse, text):
    try:
        number = parse(text)
    except ValueError:
        return
    assert 0 <= number <= 2**60
