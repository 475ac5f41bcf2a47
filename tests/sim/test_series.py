"""Exports and logs give the same series as a plain table."""

import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tidecell.sim.series import read_series
from tidecell.sim.timeline import Timeline
from tidecell.specs import InputError

NOON = 1_799_409_600  # 2027-01-08 12:00 UTC.
BERLIN, AUTUMN = ZoneInfo("Europe/Berlin"), 1_792_879_200  # Three hours before its clocks go back.
LOADS = [(0, 0.05), (60, 0), (120, 0.1), (180, 0)]


def answer(*series, name=None):
    metric = {"__name__": name} if name else {}
    values = ([[NOON + at, str(load)] for at, load in each] for each in series)
    result = [{"metric": metric | {"pod": f"p{i}"}, "values": own} for i, own in enumerate(values)]
    return {"status": "success", "data": {"resultType": "matrix", "result": result}}


def rows(header, each, loads=LOADS):
    return "\n".join([header, *(each(at, load) for at, load in loads)])


def read(tmp_path, content, zone=UTC):
    path = tmp_path / ("load.csv" if isinstance(content, str) else "load.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    timeline = Timeline(zone)
    return read_series(path, timeline).series(), timeline.epoch


REQUESTS = [(at, 512) for at in (125, 0, 0, 41.5, 121, 122, 140, 170, 179)]
HALVES = [(at, load / 2) for at, load in LOADS]
FILES = {
    "Grafana": rows(
        'sep=,\n"Time","sum(rate(hits{job=""bots""}[5m]))"',
        lambda at, load: f"2027-01-08 12:0{at // 60}:00,{load}",
        [*LOADS, (240, ""), (300, "NaN")],
    ),
    "Grafana, unformatted": rows("Time,bots", lambda at, load: f"{(NOON + at) * 1000},{load}"),
    "Grafana, joined with an overlap": rows(
        "Time,bots", lambda at, load: f"{(NOON + at) * 1000},{load}", [*LOADS[:2], *LOADS[1:]]
    ),
    "Prometheus": answer(HALVES, [*HALVES, (240, "NaN")]),
    "promtool": answer(LOADS)["data"]["result"],
    "a log": rows(
        "TIMESTAMP,ContextTokens",
        lambda at, tokens: f"2027-01-08 12:0{at // 60:.0f}:{at % 60:06.3f},{tokens}",
        REQUESTS,
    ),
}


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_each_format_gives_the_same_series(tmp_path, content):
    assert read(tmp_path, content) == (LOADS, NOON)


def in_berlin(header, loads):
    def row(at, load):
        return f"{datetime.fromtimestamp(AUTUMN + at, BERLIN):%Y-%m-%d %H:%M:%S},{load}"

    return rows(header, row, loads)


@pytest.mark.parametrize("header", ["Time,bots", "timestamp,value"])
@pytest.mark.parametrize(("step", "order"), [(300, 1), (1800, -1), (3600, 1)])
def test_an_export_in_local_time_keeps_the_hour_that_comes_twice(tmp_path, header, step, order):
    loads = [(at, at + 1) for at in range(0, 6 * 3600, step)]
    content = in_berlin(header, loads[::order])
    assert read(tmp_path, content, BERLIN) == (loads, AUTUMN)
    with pytest.raises(InputError, match="has another value for this time"):
        read(tmp_path, content)


def test_a_log_in_local_time_keeps_the_hour_that_comes_twice(tmp_path):
    # A log has each request when it ends, so their times are a little out of order.
    times = [minute + at for minute in range(0, 6 * 3600, 60) for at in (0, 31, 24)]
    series, _ = read(tmp_path, in_berlin("time,path", [(at, "/") for at in times]), BERLIN)
    assert [load for _, load in series] == [0.05] * 360 + [0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rows("Time,a,b", lambda at, load: f"{at},{load},1"), "export one series"),
        ("time\n1970-01-01 00:00\n2027-01-08 12:00", "load.csv:2: this is 20,826 days before"),
        (answer(LOADS, name="hits_total"), r"query sum\(rate\(hits_total"),
        (answer([(0, 1), (60, -1)]), "-1, at 1799409660, is not a load"),
        (answer(), "at least two rows"),
        ({"status": "error", "error": "parse error"}, "the query failed: parse error"),
        ({"data": {"result": [{"metric": {}, "value": [1, "1"]}]}}, "not the answer to a range"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)
