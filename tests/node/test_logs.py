from tests.live import output_in
from tidecell.node.logs import Output, read_log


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
