from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidecell.specs.times.dates import parse_date, shows_day_first

DATES = st.datetimes(datetime(1970, 1, 1), datetime(2999, 1, 1))
ZONES = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d %H:%M:%S", "%Y/%-m/%-d %-H:%M:%S", "%Y%m%dT%H%M%S", "%d %b %Y %H:%M:%S"),
        *("%d-%b-%Y %H:%M:%S", "%A, %B %-d, %Y %-I:%M:%S %p"),
    ],
)
@given(date=DATES)
def test_every_clear_spelling_reads_back(spelling, date):
    assert parse_date(date.strftime(spelling)) == date.replace(microsecond=0)


@given(DATES, ZONES)
def test_an_offset_and_a_fraction_are_kept(date, zone):
    date = date.replace(tzinfo=zone)
    assert parse_date(date.isoformat()).isoformat() == date.isoformat()


@given(DATES, st.booleans())
def test_a_date_with_the_year_last_is_never_guessed_at(date, day_first):
    text = date.strftime("%d/%m/%Y" if day_first else "%m/%d/%Y")
    assert parse_date(text, day_first).date() == date.date()
    assert shows_day_first([text]) == (day_first if date.day > 12 else None)
    if date.day > 12 or date.day == date.month:
        assert parse_date(text).date() == date.date()
    else:
        with pytest.raises(ValueError, match=f"may be .*{date:%Y-%m-%d}"):
            parse_date(text)


def test_utc_may_be_named():
    assert parse_date("2027-01-08 20:00 UTC") == datetime(2027, 1, 8, 20, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        *("2027-02-30", "2027-01-08+08:00", "2027-01-08 20:00 CST", "2027-01-08 13:00 PM"),
        *("8 Foo 2027", "0027-01-08", "2027-01-08 123", "1701121200000"),
    ],
)
def test_what_is_not_quite_a_date_is_refused(text):
    with pytest.raises(ValueError, match="is not a date such as"):
        parse_date(text)


@given(
    st.lists(st.sampled_from(["2027", "1", "00", "31", "99", "jan", "pm", *"-/.:+ TZ"])).map(
        "".join
    )
)
def test_any_text_is_refused_or_a_date_with_a_unix_time(text):
    try:
        date = parse_date(text)
    except ValueError:
        return
    assert date.replace(tzinfo=date.tzinfo or UTC).timestamp() > -86400
