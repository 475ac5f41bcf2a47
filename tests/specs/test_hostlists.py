import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidecell.specs.hostlists import compress_hosts, count_hosts, expand_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a[08-10,12],cpu", "a08 a09 a10 a12 cpu"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("a, b c", "a b c"),
    ],
)
def test_lists_expand_in_order(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a[1-3", "unmatched bracket"),
        ("a[3-1]", "bad range"),
        ("a[1-999999][1-999999]", "more than 100,000"),
        pytest.param("a" * 10**6 + "[1-99999]", "up to 253", id="long names"),
        ("a/b", "not a node name"),
        (" , ", "empty"),
    ],
)
def test_bad_lists_name_their_fault(text, cause):
    with pytest.raises(ValueError, match=cause):
        expand_hosts(text)


def test_runs_of_numbers_are_compressed():
    assert compress_hosts(["g10", "g08", "g09", "g12", "login", "c1"]) == "c1,g[08-10,12],login"


@given(st.sets(st.from_regex(r"[ab1]-?[019]{0,3}", fullmatch=True), min_size=1))
def test_a_compressed_list_expands_to_the_same_hosts(hosts):
    assert sorted(expand_hosts(compress_hosts(hosts))) == sorted(hosts)


@given(
    st.lists(st.sampled_from(["a", "[", "]", ",", "-", " ", "1", "07", "[1-3]", "/"])).map("".join)
)
def test_any_text_is_refused_or_expands_to_as_many_as_were_counted(text):
    try:
        count = count_hosts(text)
    except ValueError:
        return
    assert len(expand_hosts(text)) == count
