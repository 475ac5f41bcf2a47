import resource
import signal
from types import SimpleNamespace

from tests.live import output_in
from tidecell.node.logs import Output, Part, append, read_log, trim


def test_an_entry_that_is_half_written_is_left_for_the_next_read(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"1.0 main 0 stdout P a\n1.1 main 0 stdout F b\n1.2 actor 3 std")
    first = read_log(log, 0)
    assert first.outputs == [Output("main", 0, "stdout", b"ab\n")]
    with log.open("ab") as file:
        file.write(b"err F c\n")
    assert read_log(log, first.end).outputs == [Output("actor", 3, "stderr", b"c\n")]


def test_a_damaged_entry_costs_only_itself(tmp_path):
    (tmp_path / "log").write_bytes(b"\0" * 2**21 + b"\n1.0 main 0 stdout F whole\n")
    assert output_in(tmp_path / "log") == b"whole\n"


def test_a_negative_offset_reads_whole_entries_from_the_end(tmp_path):
    (tmp_path / "log").write_bytes(b"".join(b"10.5 main 0 stdout F %d\n" % n for n in range(10)))
    tails = [read_log(tmp_path / "log", -size).outputs[0].data for size in (46, 68, 10**6)]
    assert tails == [b"8\n9\n", b"8\n9\n", b"0\n1\n2\n3\n4\n5\n6\n7\n8\n9\n"]


def long_log(path):
    path.write_bytes(b"".join(b"10.5 main 0 stdout F %0106d\n" % n for n in range(2**15)))
    return path  # Of 4 MiB, in entries of 128 bytes.


def test_a_reader_is_told_of_what_was_trimmed_before_it_got_there(tmp_path):
    log = long_log(tmp_path / "log")
    early = read_log(log, 0)
    trim(log, 2**20)
    for offset in (0, early.end, -(2**21)):
        mark, kept = read_log(log, offset).outputs
        assert (mark.gap, kept.gap) == (True, False)
        assert b"trimmed to its last log_limit" in mark.data
    assert [each.gap for each in read_log(log, 3 * 2**20).outputs] == [False]


def test_unread_output_is_spared_until_it_takes_more_than_the_disk_has_left(tmp_path, monkeypatch):
    log = long_log(tmp_path / "log")
    trim(log, 2**20, unread=2**20)
    assert [read_log(log, at).outputs[0].gap for at in (0, 2**20)] == [True, False]
    monkeypatch.setattr("tidecell.node.logs.disk_usage", lambda _: SimpleNamespace(free=2**21))
    trim(log, 2**20, unread=2**20)
    assert read_log(log, 2**20).outputs[0].gap


def test_what_could_not_be_added_leaves_a_mark_in_its_place(tmp_path):
    log, before = tmp_path / "log", resource.getrlimit(resource.RLIMIT_FSIZE)
    append(log, b"1.0 main 0 stdout F first\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, before[1]))
    try:
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
        for _ in range(2):
            append(log, b"1.0 main 0 stdout F lost\n" * 2**22)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [each.gap for each in read_log(log, 0).outputs] == [False, True]
    append(log, b"1.0 main 0 stdout F last\n")
    first, mark, last = read_log(log, 0).outputs
    assert (first.data, mark.gap, last.data) == (b"first\n", True, b"last\n")


def tail_of(path, **part):
    excerpts = [read_log(path, 0, Part(**part))]
    while excerpts[-1].more:
        excerpts.append(read_log(path, excerpts[-1].end, Part(**part | {"tail": None})))
    return b"".join(output.data for each in excerpts for output in each.outputs)


def test_a_tail_is_found_across_pages_and_counts_whole_lines(tmp_path):
    path, filler = tmp_path / "log", b"1 main 0 stdout F " + b"x" * 999 + b"\n"
    append(path, b"1 main 1 stdout F a\n1 main 1 stdout P b\n" + filler * 2500)
    append(path, b"1 main 1 stdout F c\n" + filler * 1500 + b"1 main 1 stdout P d\n")
    tails = [tail_of(path, replica=1, tail=lines) for lines in range(5)]
    assert tails == [b"", b"d", b"bc\nd", b"a\nbc\nd", b"a\nbc\nd"]
    assert tail_of(path, replica=0, tail=3000).count(b"\n") == 3000
