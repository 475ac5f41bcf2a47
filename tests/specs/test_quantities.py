import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidecell.specs import quantities as q


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (q.parse_size, "512Mi", 512 * 2**20),
        (q.parse_size, "32 GB", 32 * 10**9),
        (q.parse_size, "1.5gib", 3 * 2**29),
        (q.parse_size, "0", 0),
        (q.parse_rate, "25Gbit", 25 * 10**9),
        (q.parse_rate, "100 Mbps", 10**8),
        (q.parse_seconds, "1h30m", 5400),
        (q.parse_seconds, "1h 30m", 5400),
        (q.parse_seconds, "1:30:00", 5400),
        (q.parse_seconds, "2-00:00:01", 172801),
        (q.parse_seconds, "20ms", 0.02),
        (q.parse_seconds, "1.5e3", 1500),
        (q.parse_amount, "500m", 0.5),
        (q.parse_count, "4.0", 4),
        (q.parse_fraction, "0.05%", 0.0005),
        (q.parse_range, "2..8", (2, 8)),
        (q.parse_range, "2 .. 8", (2, 8)),
        (q.parse_range, 3, (3, 3)),
    ],
)
def test_quantities_are_read_as_written(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (q.parse_size, "32", "has no unit"),
        (q.parse_size, "32Gx", "is not a size"),
        (q.parse_size, "1,5Gi", "is not a size"),
        (q.parse_rate, "25GB", "is not a rate"),
        (q.parse_seconds, "1:30", "may be 1h30m or 1m30s"),
        (q.parse_seconds, "-5s", "negative"),
        (q.parse_seconds, "1e99", "too large"),
        (q.parse_amount, "0.0001", "below the smallest"),
        (q.parse_amount, "inf", "is not a number"),
        (q.parse_count, "2.5", "not a whole number"),
        (q.parse_fraction, "80", "is not a share"),
        (q.parse_range, "8..2", "write 2..8"),
        (q.parse_range, "1:4", "such as 2..8"),
    ],
)
def test_what_could_be_misread_is_refused(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@given(st.integers(0, q.MAX_BYTES))
def test_a_stored_size_reads_back_the_same(size):
    assert q.parse_size(q.exact_size(size)) == size


@given(st.integers(0, 10**9))
def test_a_time_reads_the_same_in_every_spelling(seconds):
    minutes, second = divmod(seconds, 60)
    hours, minute = divmod(minutes, 60)
    spellings = (seconds, f"{minutes}m {second}s", f"{hours}:{minute:02}:{second:02}")
    assert set(map(q.parse_seconds, spellings)) == {seconds}


@given(st.integers(0, 1000 * q.MAX_AMOUNT), st.lists(st.integers(0, 10**9), min_size=2, max_size=2))
def test_amounts_and_ranges_read_back_the_same(thousandths, ends):
    amount = q.parse_amount(f"{thousandths}m")
    assert (q.thousandths(amount), q.parse_amount(amount)) == (thousandths, amount)
    assert q.parse_range(str(span := q.Range(*sorted(ends)))) == span


@pytest.mark.parametrize(
    "parse",
    [q.parse_size, q.parse_rate, q.parse_seconds, q.parse_amount, q.parse_count, q.parse_fraction],
)
@given(text=st.text("0123456789.:-+e%mhGib \u0663\u017f\u212a\u0130", max_size=12) | st.text())
def test_any_text_is_refused_or_a_number_in_bounds(parse, text):
    try:
        number = parse(text)
    except ValueError:
        return
    assert 0 <= number <= q.MAX_BYTES


def test_times_are_shown_in_their_two_largest_units():
    shown = [q.format_seconds(seconds) for seconds in (0.25, 59.7, 5400, 86400 + 59)]
    assert shown == ["0.2s", "1m", "1h30m", "1d"]
