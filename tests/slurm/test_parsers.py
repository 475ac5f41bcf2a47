"""Options, scripts, times, arrays, host lists, patterns and layouts."""

import shlex
from datetime import datetime
from itertools import chain
from math import inf
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import World, nodes
from tidecell import InputError
from tidecell.slurm import amounts, arrays, scripts, times
from tidecell.slurm.arguments import Options
from tidecell.slurm.exporting import exported
from tidecell.slurm.hardware import Choice, Hardware, Size, hosts_in
from tidecell.slurm.jobs import parse_ids
from tidecell.slurm.layouts import lay_out
from tidecell.slurm.options import SBATCH, SRUN, merged, review
from tidecell.slurm.patterns import file_name
from tidecell.slurm.plans import Plan, take_plan
from tidecell.slurm.program import HelpAskedError
from tidecell.slurm.running.bookings import Bookings, Wish
from tidecell.slurm.running.steps import tasks_of, wish_of
from tidecell.slurm.running.variables import Node, host_list
from tidecell.slurm.submitting import Submission
from tidecell.specs import Nodes
from tidecell.specs.reading.arrays import indexes_of, written

# Each with its letter, and the shortest form of its name that Slurm takes.
SPELLINGS = {
    "job-name": ("J", "j"),
    "output": ("o", "ou"),
    "partition": ("p", "part"),
    "account": ("A", "acco"),
    "comment": ("", "comm"),
}
VALUES = st.text(st.characters(codec="utf-8", exclude_characters="\0\n\r\xa0"), min_size=1)
FOUR_NODES = [Size(gpus=8, cpus=64, memory=2**39)] * 4


@st.composite
def command_lines(draw):
    wanted, lines = draw(st.dictionaries(st.sampled_from(list(SPELLINGS)), VALUES)), []
    for name, value in wanted.items():
        letter, shortest = SPELLINGS[name]
        typed = name[: draw(st.integers(len(shortest), len(name)))]
        forms = [[f"--{typed}={value}"], [f"--{typed}", value]]
        forms += [[f"-{letter}{value}"], [f"-{letter}", value]] if letter else []
        lines.append(draw(st.sampled_from(forms)))
    return wanted, lines


@given(command_lines(), st.lists(VALUES))
def test_every_spelling_of_an_option_means_the_same_and_the_script_keeps_its_own(line, own):
    wanted, parts = line
    assert SBATCH.parse([*chain(*parts), "job.sh", *own]) == (wanted, ["job.sh", *own])


@given(command_lines(), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["", "\ufeff"]))
def test_a_script_says_what_a_command_line_does_however_it_was_saved(line, end, mark):
    wanted, parts = line
    lines = [f"#SBATCH\t{shlex.join(part)}  # It's a comment." for part in parts]
    text = end.join([f"{mark}#!/bin/sh", "", "##SBATCH -J off", *lines, "true", "#SBATCH -J late"])
    assert scripts.options_in(scripts.cleaned(text.encode())) == wanted


@given(st.lists(st.text("-=:,@%ancgpNG01 ") | st.sampled_from(["--gres", "--mem", "-N", "-n"])))
def test_any_words_give_a_layout_or_a_refusal(words):
    try:
        layout = lay_out(SBATCH.parse(words)[0], lambda: FOUR_NODES)
    except (InputError, HelpAskedError):
        return
    assert layout.tasks >= layout.nodes >= 1


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (b"#SBATCH -N1\ntrue", "must start with #!"),
        ("#!/bin/sh\ntrue".encode("utf-16"), "UTF-16"),
        (b" \n", "empty"),
        (b"#!/bin/sh\n#SBATCH -N1\n#SBATCH hetjob\n", "line 3 of the batch script: heterogeneous"),
        (b"#!/bin/sh\n#SBATCH --node=1\n", "'--nodefile' '--nodelist' '--nodes'"),
        (b"#!/bin/sh\n#SBATCH --mem = 4G\n", "Invalid directive found in batch script: 4G"),
        (b"#!/bin/sh\n#SBATCH -J 'open\n", "line 2 of the batch script: No closing quotation"),
        ("#!/bin/sh\n#SBATCH \u2013n 4\n".encode(), "its dash is not a plain -"),
        (b"#!/bin/sh\n#PBS -l nodes=2\n", "#PBS lines are not supported"),
        (b"#!/bin/sh\n#SBATCH --reservation=x\n", "--reservation is not supported"),
        (b"#!/bin/sh\n#SBATCH --container-image=x\n", "--container-image is not supported"),
        (b"#!/bin/sh\n#SBATCH --mem=1 --mem-per-cpu=1\n", "mutually exclusive"),
    ],
)
def test_a_bad_script_is_refused_with_its_cause(script, cause):
    with pytest.raises(InputError, match=cause):
        review(merged([scripts.options_in(scripts.cleaned(script))]), SBATCH)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("#SBATCh --nodes=1", "line 2 has no effect"),
        ("  #SBATCH --nodes=1", "line 2 has no effect"),
        ("#SBATCH -o ~/logs/$USER.out", "with nothing expanded"),
        ("cp data ${SLURM_TMPDIR}/", "$SLURM_TMPDIR, which Tidecell does not set"),
        ("cp data ${SLURM_TMPDIR:-/tmp}/", ""),
        ("#SLURM settings follow.", ""),
    ],
)
def test_what_a_script_counts_on_in_vain_is_told(line, warning, capsys):
    scripts.options_in(f"#!/bin/sh\n{line}\n")
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_a_list_of_nodes_or_of_exclusions_becomes_a_selector():
    hardware = Hardware(None)
    hardware.nodes = [{"name": f"n{n}", "pool": "p", "labels": {}} for n in range(1, 5)]
    choices = [
        Choice(hardware, Options(partition="p", **options), None)
        for options in ({"exclude": "n[1-2]"}, {"nodelist": "n[1-3]", "exclude": "n1"})
    ]
    assert [(each.selector, [n["name"] for n in each.nodes()]) for each in choices] == [
        ({"tidecell.io/not-nodes": "n[1-2]"}, ["n3", "n4"]),
        ({"tidecell.io/nodes": "n[2-3]"}, ["n2", "n3"]),
    ]


@given(st.integers(1, 400 * 86400), st.booleans())
def test_a_time_limit_reads_back_as_it_was_written(seconds, is_padded):
    assert times.parse_limit(times.format_limit(seconds, is_padded)) == seconds


@given(st.integers(0, 99), st.integers(0, 23), st.integers(1, 59), st.integers(0, 59))
def test_each_form_of_a_time_limit_has_slurms_units(d, h, m, s):
    forms = {f"{m}": m * 60, f"{m}:{s}": m * 60 + s, f"{h}:{m}:{s}": h * 3600 + m * 60 + s}
    forms[f"{d}-{m}"] = d * 86400 + m * 3600
    forms[f"{d}-{h}:{m}"] = d * 86400 + h * 3600 + m * 60
    forms[f"{d}-{h}:{m}:{s}"] = d * 86400 + h * 3600 + m * 60 + s
    assert {text: times.parse_limit(text) for text in forms} == forms
    assert {times.parse_limit(text) for text in ("0", "UNLIMITED", "infinite", "-1")} == {inf}


@pytest.mark.parametrize(
    ("text", "past", "future"),
    [
        ("now-2days", "01-06T12:00", "01-06T12:00"),
        ("now+120", "01-08T12:02", "01-08T12:02"),
        ("8:30", "01-08T08:30", "01-09T08:30"),
        ("4:00PM", "01-07T16:00", "01-08T16:00"),
        ("midnight", "01-08T00:00", "01-09T00:00"),
        ("2027-03-04T05:06", "03-04T05:06", "03-04T05:06"),
        ("0304", "03-04T00:00", "03-04T00:00"),
        ("03/04/27-05:06", "03-04T05:06", "03-04T05:06"),
    ],
)
def test_moments(text, past, future):
    now = datetime(2027, 1, 8, 12).timestamp()
    found = [times.parse_moment(text, is_past, now) for is_past in (True, False)]
    assert [times.format_moment(each, "")[5:16] for each in found] == [past, future]


@given(st.sets(st.integers(0, 60), min_size=1), st.none() | st.integers(1, 9))
def test_an_array_keeps_its_indexes_in_slurms_form_and_in_tidecells(indexes, limit):
    text = arrays.format_indexes(indexes) + (f"%{limit}" if limit else "")
    assert arrays.parse_array(text) == (sorted(indexes), limit)
    assert list(indexes_of(written(arrays.as_native(sorted(indexes))))) == sorted(indexes)
    assert parse_ids([f"7_[{text}],8"]) == [(7, indexes, None), (8, None, None)]


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 9))
def test_an_array_with_a_step_stops_at_or_before_its_end(first, more, step):
    indexes, _ = arrays.parse_array(f"{first}-{first + more}:{step}")
    assert indexes == [
        n for n in range(101) if first <= n <= first + more and not (n - first) % step
    ]


@pytest.mark.parametrize(
    "parse",
    [
        arrays.parse_array,
        times.parse_limit,
        amounts.parse_size,
        amounts.parse_gres,
        amounts.parse_notice,
    ],
)
@given(text=st.text("0123456789-:,%[]@.GgpuBUSR_ "))
def test_nonsense_is_refused_with_its_own_text(parse, text):
    try:
        parse(text)
    except ValueError as error:
        fault = str(error)
    else:
        fault = "'"
    assert "'" in fault or "at most" in fault


@given(
    st.lists(
        st.from_regex(r"(gpu-?|a1b|10\.0\.0\.)[0-9]{1,3}|login", fullmatch=True),
        min_size=1,
        unique=True,
    )
)
def test_a_host_list_keeps_its_nodes_in_order(hosts):
    assert hosts_in(host_list(hosts)) == hosts


def test_sizes_and_signals():
    sizes = {"500": 500, "4G": 4096, "32Gb": 32768, "1000MB": 1000, "1T": 2**20, "1536k": 2}
    assert {text: amounts.parse_size(text) >> 20 for text in sizes} == sizes
    assert amounts.parse_notice("B:SIGUSR1@90") == (10, 90, True)
    assert amounts.parse_notice("12") == (12, 60, False)


def test_file_patterns():
    variables = {"SLURM_JOB_ID": "128", "SLURM_JOB_NAME": "7", "SLURM_PROCID": "3"}
    assert file_name("%4j-%3x-%2t-%s-%%j-%a-%q", variables) == "0128-7-03-batch-%j-4294967294-%q"
    assert file_name("%J", variables | {"SLURM_STEP_ID": "0"}) == "128.0"
    assert file_name(r"a\%j-%j", variables) == "a%j-%j"


def test_export():
    own = {"A": "1", "HOME": "/h", "SLURM_X": "x"}
    assert exported("NONE", own) == {"HOME": "/h", "SLURM_X": "x"}
    assert exported("ALL,A=2,B='x,y'", own) == own | {"A": "2", "B": "x,y"}


def test_a_plan_of_several_parts_arrives_whole_and_leaves_no_trace():
    script = "".join(f"{hash(str(number))}\udcff" for number in range(20_000))
    packed = Plan("", {}, {}, 1, 1, None, False, 30, 0, script).packed()
    assert len(packed) > 1
    assert (take_plan(packed).script, packed) == (script, {})


@pytest.mark.parametrize(
    ("options", "nodes", "tasks", "gpus", "cpus", "gigabytes"),
    [
        ("", 1, 1, 0, 1, None),
        ("-N2 --gres=gpu:a100:4 -c 8 --mem=32G", 2, 2, 4, 8, 32),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=2 -c4 --mem-per-cpu=2G", 2, 8, 8, 16, 32),
        ("--gpus=24 --cpus-per-gpu=2 --mem-per-gpu=10G", 3, 3, 8, 16, 80),
        ("--gpus=10", 2, 2, 5, 1, None),
        ("-n 100", 2, 100, 0, 50, None),
        ("-n 16 --gpus-per-task=1", 2, 16, 8, 8, None),
        ("-n 6 --ntasks-per-node=2", 3, 6, 0, 2, None),
        ("-G 4 --ntasks-per-gpu=2", 1, 8, 4, 8, None),
        ("-G 16 --gpus-per-node=4", 4, 4, 4, 1, None),
        ("-N 4 -n 2", 2, 2, 0, 1, None),
        ("-N 2-4 -n 150", 3, 150, 0, 50, None),
        ("-n 200 -N 1 -O", 1, 200, 0, 1, None),
        ("--gpus-per-node=1 --mem=0", 1, 1, 1, 1, 512),
        ("-N 2 --exclusive", 2, 2, 8, 64, None),
    ],
)
def test_layouts_on_nodes_of_8_gpus_and_64_cpus(options, nodes, tasks, gpus, cpus, gigabytes):
    layout = lay_out(SBATCH.parse(options.split())[0], lambda: FOUR_NODES)
    assert layout == (nodes, tasks, gpus, cpus, gigabytes and gigabytes << 30)


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ("", "a:0:01 a:1:01 b:2:01 b:3:01"),
        ("-n3 -m cyclic", "a:0:01 a:2:01 b:1:01"),
        ("-N1 -n1 -w b", "b:0:01"),
        ("-N1", "a:0:01 a:1:01"),
        ("-x a --gpus-per-task=1", "b:0:0 b:1:1"),
        ("--ntasks-per-node=1 --gres=gpu:1", "a:0:0 b:1:0"),
        ("-n1 -r1 --gres=none", "b:0:"),
        ("--ntasks-per-gpu=1", "a:0:0 a:1:1 b:2:0 b:3:1"),
        ("-N1 --gpu-bind=map_gpu:1,0", "a:0:1 a:1:0"),
    ],
)
def test_steps_in_a_job_of_four_tasks_on_two_nodes(options, tasks):
    nodes, options = [Node(name, name, ["0", "1"]) for name in "ab"], SRUN.parse(options.split())[0]
    wish = wish_of(options, {"SLURM_NTASKS": "4"})
    step, shares = Bookings(nodes, cpus=2).book(wish, pytest.fail)
    found = tasks_of(step, shares, [nodes[each.node] for each in shares], wish, Options(options))
    names = ("SLURMD_NODENAME", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES")
    assert " ".join(":".join(map(t.variables.get, names)) for t in found).replace(",", "") == tasks


def test_steps_that_run_at_once_spread_over_the_nodes():
    bookings = Bookings([Node(name, name, ["0", "1"]) for name in "ab"], cpus=8)
    shares = [bookings.book(Wish(tasks=1, gpus=1), pytest.fail)[1][0] for _ in range(4)]
    assert [(each.node, *each.gpus) for each in shares] == [(0, "0"), (0, "1"), (1, "0"), (1, "1")]


def test_a_segment_keeps_its_nodes_in_one_rack():
    options = SBATCH.parse(["-N4", "--segment=2", "--gpus-per-node=1"])[0]
    job = Submission(SimpleNamespace(way_back=dict), options, "train", is_batch=True).job
    racks = {"a": "n[1-3]", "b": "n4", "c": "n[5-6]"}
    kind, _ = nodes(6, gpu=1)
    world = World([kind, *(Nodes(names=each, rack=rack) for rack, each in racks.items())])
    world.submit(**job | {"name": "train"})
    placed = sorted(world.nodes_of("train"))
    assert (set(placed[:2]) < {"n1", "n2", "n3"}, placed[2:]) == (True, ["n5", "n6"])
