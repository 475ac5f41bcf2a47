import re

import pytest

from tests.sim.replays import inputs_of, replay
from tidecell.specs import InputError

BOTS = """\
kind: Service
name: bots
tier: gold
resources: {gpu: 1}
replicas: 1..8
capacity: 100
warmup: 10m
forecast: false
"""


def series(*rows):
    return "\n".join(["timestamp,value", *(f"2027-01-08 {at},{load}" for at, load in rows)])


def event(replicas, lead="30m"):
    wish = f"services: {{bots: {{replicas: {replicas}}}}}"
    when = f"start: 2027-01-08 20:00\nduration: 1h\nlead: {lead}"
    return f"{BOTS}---\nkind: Event\nname: raid\n{when}\n{wish}\n"


EVENING = series(("18:00", 100), ("19:00", 100), ("20:00", 400), ("21:00", 100), ("22:00", 0))


def test_a_replica_serves_from_its_warm_up_and_the_last_row_ends_the_stays(tmp_path):
    out = replay(tmp_path, more=BOTS, traffic=series(("10:00", 100), ("11:00", 300), ("12:00", 7)))
    assert out.stays["bots"] == [(0, 7200, "cancelled")] + [(3600, 7200, "cancelled")] * 2
    assert out.summary["services"]["default/bots"] == {
        "replica_hours": 4,
        "least_replica_hours": 4,
        "most_replicas": 3,
        "unserved": (100 + 200) * 600 / (400 * 3600),
    }


def test_a_trainer_shrinks_for_an_event_and_the_report_reviews_it(tmp_path):
    trace = "job,submit,duration,gpu,replicas\ntrain,2027-01-08 18:00,9h,1,1..7\n"
    shared = 'kind: Nodes\nnames: n3\nlabels: {allow-co-locate: "true"}\n'
    out = replay(tmp_path, trace, f"{event(8)}---\n{shared}", traffic=EVENING)
    [review] = out.result.reviews
    assert {each.name for each in review.evictions} == {"train"}
    assert (out.jobs["train"]["stops"], out.jobs["train"]["outcome"]) == ("0", "succeeded")
    assert "The preparation was excessive" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("replicas", "failures", "verdict"),
    [
        (4, None, "as_planned"),
        (2, None, "forecast_wrong"),
        (8, None, "excessive"),
        (4, "node,start,end\nn[1-2],2027-01-08 19:20,2027-01-08 19:55\n", "scaling_late"),
    ],
)
def test_a_review_names_what_went_wrong(tmp_path, replicas, failures, verdict):
    out = replay(tmp_path, more=event(replicas), traffic=EVENING, failures=failures)
    assert [each.code for each in out.result.reviews[0].verdicts] == [verdict]


def test_an_event_that_cannot_be_booked_or_never_comes_is_pointed_out(tmp_path):
    out = replay(tmp_path, more=event(9), traffic=series(("10:00", 100), ("11:00", 0)))
    assert out.result.notes == [
        "not approved: event raid: bots has at most 8 replicas, not 9",
        "event raid lies outside the simulation",
    ]


def test_a_calendar_that_repeats_does_not_keep_a_stranded_job_waiting_for_ever(tmp_path):
    window = "kind: Window\nname: night\nstart: 00:00\nduration: 6h\npools: default\n"
    trace, failures = "job,submit,duration,gpu,replicas\ngang,5,9,4,2\n", "node,start\nn2,0\n"
    assert replay(tmp_path, trace, window, failures=failures).jobs["gang"]["outcome"] == "waiting"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,5", "needs at least two rows"),
        ("0,5\n60,-1", ":3: value: '-1' is not a load"),
        ("0,5\n60,nan", ":3: value: 'nan' is not a load"),
        ("41821,5\n41821.02,6", "41821.02 is a spreadsheet's number for a date"),
        ("0,5\n0,6", ":3: line 2 has another value for this time"),
    ],
)
def test_a_fault_in_a_series_is_told_with_its_line(tmp_path, rows, message):
    with pytest.raises(InputError, match=re.escape(message)):
        inputs_of(tmp_path, more=BOTS, traffic=f"timestamp,value\n{rows}\n")


def test_a_repeating_event_is_planned_anew_from_each_occurrence(tmp_path):
    def day(number, rush):
        loads = {"00:00": 100, "20:00": rush, "21:00": 100}
        return [f"2027-01-{number:02} {at},{load}" for at, load in loads.items()]

    rows = [row for n in range(1, 23) for row in day(n, 600 if n in (8, 15, 22) else 100)]
    raid = "name: raid\nstart: 2027-01-08 20:00\nduration: 1h\nrepeat: weekly\nservices: bots"
    traffic = "\n".join(["timestamp,value", *rows, "2027-01-23 00:00,0"])
    out = replay(tmp_path, more=f"{BOTS}---\nkind: Event\n{raid}\n", traffic=traffic)
    verdicts = [review.verdicts[0].code for review in out.result.reviews]
    assert verdicts == ["forecast_wrong", "as_planned", "as_planned"]


def test_points_that_may_group_thousands_are_not_guessed_at(tmp_path):
    with pytest.raises(InputError, match=re.escape(":2: value: '10.844' may be 10844")):
        inputs_of(tmp_path, more=BOTS, traffic="timestamp;value\n0;10.844\n60;8.127\n")
