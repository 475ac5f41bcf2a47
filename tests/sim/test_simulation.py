import pytest

from tests.sim.replays import replay

OWNERS = """\
kind: Tenant
name: a
guarantee: {cell: node}
---
kind: Tenant
name: b
guarantee: {cell: node}
"""
HEADER = "job,submit,duration,gpu"


def test_a_stopped_job_keeps_its_progress_and_pays_for_its_restart(tmp_path):
    trace = f"{HEADER},tenant\nhome,0,5000,4,a\nguest,0,1000,4,a\nowner,400,100,4,b\n"
    out = replay(tmp_path, trace, OWNERS)
    assert out.stays["guest"] == [(0, 400, "preempted"), (500, 1160, "succeeded")]
    assert (out.jobs["guest"]["wait"], out.jobs["guest"]["stops"]) == ("160", "1")
    assert out.summary["tenants"]["a"]["gpu_hours_borrowed"] == round(4 * 1060 / 3600, 3)


@pytest.mark.parametrize(
    ("cells", "option", "lost"),
    [
        (",,", 0, 0),
        (",,", 300, 100),
        (",,2m", 300, 40),
        (",,200", 0, 0),
        (",,0", 300, 0),
        (",,1h", 0, 400),
        (",false,10", 0, 400),
    ],
)
def test_a_stop_throws_away_the_work_since_the_last_checkpoint(tmp_path, cells, option, lost):
    trace = f"{HEADER},tenant,priority,resumable,checkpoint_every\nhome,0,5000,4,a,,,\n"
    trace += f"guest,0,1000,4,a,{cells}\nowner,400,100,4,b,,,\n"
    out = replay(tmp_path, trace, OWNERS, checkpoint_every=option)
    assert out.stays["guest"] == [(0, 400, "preempted"), (500, 1160 + lost, "succeeded")]
    assert float(out.jobs["guest"]["gpu_hours_lost"]) == round(4 * lost / 3600, 6)
    assert out.summary["cluster"]["gpu_hours_lost"] == round(4 * lost / 3600, 3)
    assert float(out.jobs["guest"]["goodput"]) == round(1000 / (1160 + lost), 4)


def test_a_fault_loses_work_and_a_killed_job_all_of_it_but_a_time_limit_none(tmp_path):
    trace = f"{HEADER},priority,time_limit\nsaves,0,9000,2,,\nkilled,0,9000,2,P3,\n"
    failures = "node,start,end\nn[1-2],4500,4600\n"
    trace += "late,0,9000,2,,1000\n"
    out = replay(tmp_path, trace, failures=failures, checkpoint_every=3600)
    lost = {name: job["gpu_hours_lost"] for name, job in out.jobs.items()}
    assert lost == {"saves": "0.5", "killed": "2.5", "late": "0"}
    assert (out.jobs["killed"]["goodput"], out.jobs["late"]["goodput"]) == ("0", "1")


def test_a_health_check_keeps_no_node_out_of_a_simulation(tmp_path):
    check, failures = "kind: HealthCheck\ncommand: nvidia-smi\n", "node,start,end\nn[1-2],0,50\n"
    out = replay(tmp_path, f"{HEADER}\njob,10,60,1\n", check, failures=failures)
    assert (out.jobs["job"]["end"], out.jobs["job"]["goodput"]) == ("110", "0.6")


@pytest.mark.parametrize(("command", "lost"), [("python3 play.py", 0), ("torchrun train.py", 400)])
def test_a_resize_loses_work_only_if_it_restarts_every_worker(tmp_path, command, lost):
    trace = f"{HEADER},replicas,resumable\nwide,0,1000,4,1..2,no\nother,200,460,4,,\n"
    out = replay(tmp_path, trace, f"kind: Job\nname: wide\ncommand: {command}\n")
    assert float(out.jobs["wide"]["end"]) == 1320 + lost
    assert float(out.jobs["wide"]["gpu_hours_lost"]) == round(8 * lost / 3600, 6)


def test_a_job_that_a_nightly_window_never_lets_finish_is_given_up(tmp_path):
    nightly = """\
{kind: Tenant, name: a, limit: {gpu: 0}}
---
{kind: Window, name: night, start: "22:00", duration: 8h, limits: {a: {gpu: 4}}}
"""
    trace = f"{HEADER},tenant,resumable\nlong,2027-01-01T12:00,9h,1,a,no\n"
    job = replay(tmp_path, trace, nightly).jobs["long"]
    assert job["outcome"] == "cancelled"
    assert "before it had saved anything" in job["reason"]


def test_a_replica_keeps_its_row_when_its_loan_becomes_a_seat(tmp_path):
    out = replay(tmp_path, f"{HEADER},tenant\nhome,0,900,4,a\nguest,0,1800,4,a\n", OWNERS)
    guest = out.jobs["guest"]
    assert out.stays["guest"] == [(0, 1800, "succeeded")]
    assert (guest["gpu_hours_borrowed"], guest["gpu_hours_seated"]) == ("1", "1")


def test_an_elastic_job_runs_in_proportion_to_its_replicas(tmp_path):
    out = replay(tmp_path, f"{HEADER},replicas\nwide,0,1000,4,1..2\nother,200,460,4,\n")
    # 200 s at full speed, 400 s at half after one resize, and the last 600 s after another.
    assert sorted(out.stays["wide"]) == [
        (0, 200, "shrunk"),
        (0, 1320, "succeeded"),
        (660, 1320, "succeeded"),
    ]


def test_jobs_that_cannot_run_are_reported_and_the_rest_go_on(tmp_path):
    trace = f"{HEADER},replicas,max_wait,time_limit\nhuge,0,9,5,,,\nfull,0,900,4,2,,600\n"
    out = replay(tmp_path, trace + "now,1,9,1,,0,\nlater,1,9,1,,,\n")
    outcomes = {name: job["outcome"] for name, job in out.jobs.items()}
    assert outcomes == {
        "huge": "skipped",
        "full": "timed_out",
        "now": "expired",
        "later": "succeeded",
    }
    assert "4 GPUs" in out.jobs["huge"]["reason"]


def test_a_trace_has_limits_on_arrays_and_every_kind_of_dependency(tmp_path):
    rows = (
        "s,0,100,1,3%1,,\nany,0,10,1,,s,\nmourn,400,10,1,,,s\nhuge,0,1,99,,,\nlate,5,1,1,,,huge\n"
    )
    out = replay(tmp_path, f"{HEADER},array,after_any,after_failure\n{rows}")
    starts = {name: float(row["start"]) for name, row in out.jobs.items() if row["start"]}
    assert starts == {"s-0": 0, "s-1": 100, "s-2": 200, "any": 300, "late": 5}


def test_a_job_follows_a_whole_array(tmp_path):
    out = replay(tmp_path, f"{HEADER},array,after\nsweep,0,100,4,3,\nreport,0,10,1,,sweep\n")
    assert [out.jobs[f"sweep-{i}"]["start"] for i in range(3)] == ["0", "0", "100"]
    assert out.jobs["report"]["start"] == "200"


def test_a_full_queue_delays_submissions_and_loses_none(tmp_path):
    out = replay(tmp_path, f"{HEADER},array\nsweep,0,100,4,9\n", "kind: Settings\nmax_queued: 2\n")
    assert (out.summary["outcomes"], out.summary["end"]) == ({"succeeded": 9}, 500)


def test_a_cold_node_spends_the_load_time_and_a_fetch_spends_it_before_the_gpus(tmp_path):
    trace = f"{HEADER},datasets\nwarm,0,500,4,d\ncold,0,500,4,d\n"
    dataset = "kind: Dataset\nname: d\nsize: 100GB\nnodes: n2\n"
    out = replay(tmp_path, trace, dataset)
    assert out.stays == {"warm": [(0, 500, "succeeded")], "cold": [(0, 600, "succeeded")]}
    out = replay(tmp_path, trace, dataset + "fetch: ./fetch.sh\n")
    assert out.stays["cold"] == [(100, 600, "succeeded")]


def test_work_on_a_broken_node_resumes_when_it_is_mended(tmp_path):
    failures = "node,start,end,gpus\nn1,100,300,\nn1,200,400,0\n"
    out = replay(tmp_path, f"{HEADER},replicas\ngang,0,500,4,2\n", failures=failures)
    assert out.stays["gang"] == [(0, 100, "lost")] * 2 + [(400, 860, "succeeded")] * 2


def test_a_job_that_broken_hardware_strands_says_why(tmp_path):
    out = replay(tmp_path, f"{HEADER},replicas\ngang,5,9,4,2\n", failures="node,start\nn2,0\n")
    assert out.jobs["gang"]["outcome"] == "waiting"
    assert "n2 (broken)" in out.jobs["gang"]["reason"]
