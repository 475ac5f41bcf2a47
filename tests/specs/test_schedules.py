from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import at
from tidecell.specs import InputError
from tidecell.specs.files import parse_documents


def event(text):
    return parse_documents(
        f"kind: Event\nname: e\nduration: 1h\nservices:\n  bots:\n{text}"
    ).events[0]


@pytest.mark.parametrize(
    ("text", "starts"),
    [
        ("start: 2027-01-08 20:00\ntimezone: asia/shanghai", ["01-08 12:00"]),
        (
            "start: 2027-01-08T20:00+08:00\nrepeat: Weekly",
            ["01-08 12:00", "01-15 12:00", "01-22 12:00"],
        ),
        ("start: 2020-01-01 9:00\nrepeat: weekends", ["01-02 09:00", "01-03 09:00", "01-09 09:00"]),
        ("start: 6:30", ["01-01 06:30", "01-02 06:30", "01-03 06:30"]),
        ("start: 1999-03-01\nrepeat: FREQ=YEARLY;BYMONTH=1;COUNT=28", ["01-01 00:00"]),
        ("start: +90m", ["01-01 01:30"]),
        (
            "start: 2027-01-01 08:00\nrepeat: RRULE:FREQ=DAILY;UNTIL=20270102",
            ["01-01 08:00", "01-02 08:00"],
        ),
        ("start: 2027-01-01 08:00\nrepeat: FREQ=DAILY;UNTIL=20270102T070000Z", ["01-01 08:00"]),
        (
            "start: 20:00\nrepeat: FREQ=MONTHLY;BYDAY=-1FR",
            ["01-29 20:00", "02-26 20:00", "03-26 20:00"],
        ),
    ],
)
def test_starts(text, starts):
    now = at("2027-01-01 00:00")
    assert list(islice(event(text).starts(now, now), 3)) == [at(f"2027-{each}") for each in starts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start: 01/02/2027", "may be 2027-02-01 or 2027-01-02"),
        ("start: 2027-01-01\nrepeat: FREQ=DAILY;COUNT=2;UNTIL=20280101", "not by both"),
        ("start: tomorrow", "is not a date such as"),
        ("start: 20:00\nrepeat: FREQ=DAILY;BYDAY=MO RRULE:FREQ=SECONDLY", "not a part of an RRULE"),
        ("start: 20:00\nrepeat: FREQ=DAILY;BYSETPOS=2", "MONTHLY or YEARLY"),
        (f"start: 20:00\nrepeat: FREQ=DAILY;BYHOUR={'1,' * 100}1", "at most 200 characters"),
        ("start: 20:00\ntimezone: Shanghai", "did you mean 'Asia/Shanghai'"),
        ("start: 20:00\ntimezone: ../../etc", "is not a time zone"),
        ("start: 20:00\nrepeat: weekly", "needs a date as well"),
        ("start: 20:00\nrepeat: fortnightly", "is not daily, weekdays"),
        ("start: 20:00\nrepeat: FREQ=SECONDLY", "DAILY or less often"),
        ("start: 2027-01-01\nrepeat: FREQ=DAILY;INTERVAL=0", "INTERVAL is a whole number"),
        ("start: 2027-01-01\nrepeat: FREQ=DAILY;BYDAY=XX", "not a valid RRULE"),
        ("start: 2027-01-01\nrepeat: FREQ=DAILY;UNTIL=soon", "not a valid RRULE"),
        ("start: 2027-01-01\nrepeat: FREQ=DAILY;BYMONTH=2;BYMONTHDAY=30", "no day ever matches"),
        ("start: 20:00\napproved: true", "must give each service's replicas"),
    ],
)
def test_a_schedule_that_is_unclear_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        event(text)


RULE_PARTS = st.dictionaries(
    st.sampled_from(
        ["INTERVAL", "COUNT", "UNTIL", "BYDAY", "BYHOUR", "BYMONTHDAY", "BYSETPOS", "X"]
    ),
    st.sampled_from(
        ["", "0", "1", "-1", "2,20", "99", "MO", "9FR", "20280101", "20280101T000000Z"]
    ),
    max_size=3,
)


@settings(deadline=None)
@given(
    st.sampled_from(["2027-03-14 02:30", "31 Jan 2027", "1:30", "+1h"])
    | st.text("0129:-+h ", max_size=10),
    st.sampled_from(["DAILY", "WEEKLY", "MONTHLY", "YEARLY"]),
    RULE_PARTS,
)
def test_a_rule_is_refused_or_gives_starts_in_order(start, frequency, parts):
    rule = ";".join(map("=".join, ({"FREQ": frequency} | parts).items()))
    try:
        schedule = event(f"start: '{start}'\ntimezone: America/New_York\nrepeat: {rule}")
    except InputError:
        return
    now = at("2027-01-01 00:00")
    starts = list(islice(schedule.starts(now, now), 5))
    assert starts == sorted({each for each in starts if each >= now})
