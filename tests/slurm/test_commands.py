"""Slurm's commands, as programs, against a real server."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.live import PATIENCE, TIDECELL, eventually, is_gone, pid_in, until_exists
from tests.slurm_site import CLUSTER
from tests.terminals import Terminal
from tidecell import Client, InputError, ServerError
from tidecell.slurm.commands import squeue
from tidecell.slurm.values import parse_duration

PAGE = Path(__file__).parents[2] / "docs/slurm.md"
WAIT = "sleep 600 & wait"


def spec_of(site, options):
    return site.live.client.job(site.sbatch("true", f"--hold {options}"))["spec"]


def test_a_script_from_another_site_runs_as_an_array_with_its_files_and_variables(site):
    script = """\
        #!/bin/bash -l
        #SBATCH --job="my sweep"   # Slurm's name for it
        #SBATCH -N1 -c 2 --mem-per-cpu=1G
        #SBATCH --gres=gpu:a100:2 --array=1-5:2%2
        #SBATCH -o logs/%x-%A_%3a.out --err logs/%j.err
        #SBATCH --mail-type=END

        #SBATCH -t 90
        echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $SLURM_GPUS_ON_NODE "$1" $SLURM_JOB_QOS
        echo ${RANK-none} ${PET_NPROC_PER_NODE-none} $MASTER_PORT $(greet) >&2
        #SBATCH --mem=1T
        exit $SLURM_ARRAY_TASK_ID
    """
    saved = site.write("job.sh", script)
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    env = {"BASH_FUNC_greet%%": "() { echo hello; }", "MASTER_PORT": "29500"}
    ran = site.run("sbatch --wait job.sh 'a b'", code=5, env=env)
    id_ = int(re.fullmatch(r"Submitted batch job (\d+)\n", ran.stdout)[1])
    assert "--mail-type has no effect" in ran.stderr
    assert "line 11 has no effect" in ran.stderr
    for position, index in enumerate((1, 3, 5)):
        output = site.folder / f"logs/my sweep-{id_}_00{index}.out"
        assert output.read_text() == f"{index}/3 2 a b normal\n"
        assert (site.folder / f"logs/{id_ + position}.err").read_text() == "none none 29500 hello\n"
    fields = "JobID,JobName,State,ExitCode,AllocTRES,NodeList,Timelimit"
    assert site.out(f"sacct -XnP -j {id_}_3 -o {fields}").split("|") == [
        *(f"{id_}_3", "my sweep", "FAILED", "3:0"),
        *("cpu=2,mem=2G,node=1,gres/gpu=2", "local", "01:30:00\n"),
    ]


def test_the_manuals_example_runs(site):
    page = PAGE.read_text()
    site.write("sweep.sh", re.search(r"(?s)```bash\n(.*?)```", page)[1])
    lines = re.search(r"(?s)```sh\n(sbatch.*?)```", page)[1].splitlines()
    assert [site.out(line) for line in lines][-1] == "seed 2 has 1 GPU\n"


def test_a_login_shell_keeps_the_commands_and_tasks_get_what_scripts_count_on(site):
    site.write(".bash_profile", "PATH=/usr/bin:/bin")
    env = {"HOME": str(site.folder), "BASH_ENV": str(site.write("modules", "module() { :; }"))}
    script = """
        #!/bin/bash -l
        #SBATCH --gpus-per-node=2 --ntasks-per-gpu=1 --mem=10M
        module load cuda
        scontrol show node $SLURMD_NODENAME | head -1
        srun sh -c 'echo $CUDA_VISIBLE_DEVICES $SLURM_LAUNCH_NODE_IPADDR $TMPDIR' | sort
    """
    site.write("job.sh", script)
    site.env.pop("TMPDIR", None)
    id_ = int(site.out("sbatch --parsable job.sh", env=env))
    assert site.lines_of(id_) == ["NodeName=local", "0 127.0.0.1 /tmp", "1 127.0.0.1 /tmp"]


def test_options_become_a_jobs_keys(site):
    spec = spec_of(site, "-p default -q P1 -C 'ib&nvlink&a100|h100' --tmp=1G --time=0 -G 2")
    assert (spec["pool"], spec["priority"], spec["time_limit"]) == ("default", "P1", None)
    assert spec["selector"] == {"fabric": "ib", "nvlink": "true"}
    assert [spec["resources"][key] for key in ("gpu", "gpu_model", "disk")] == [2, "a100", "1Gi"]
    whole = spec_of(site, "--exclusive --mem=0 --qos behaviour-analysis")
    assert [whole["resources"][key] for key in ("gpu", "cpu", "memory")] == [4, 16, "64Gi"]
    assert whole["time_limit"] == 12 * 3600
    named = spec_of(site, "-w local -x elsewhere --tres-per-task=cpu=3,gres/gpu:a100=2")
    assert named["selector"] == {"tidecell.io/nodes": "local"}
    assert [named["resources"][key] for key in ("gpu", "cpu")] == [2, 3]


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ("", (False, False, True)),
        ("--requeue", (None, True, True)),
        ("--signal=USR2@90", (None, True, True)),
        ("--signal=B:USR2@30 --no-requeue", (False, False, False)),
    ],
)
def test_only_a_script_that_expects_to_be_stopped_borrows(site, options, keys):
    spec = spec_of(site, options)
    assert (spec["borrow"], spec["resumable"], spec["requeue"]) == keys


def test_the_command_line_overrules_variables_and_those_the_script(site):
    script = "#SBATCH -J script -t 1 --mem=1G --gpus=1\ntrue"
    env = {"SBATCH_JOB_NAME": "variable", "SBATCH_TIMELIMIT": "2"}
    id_ = site.sbatch(script, "-H -J typed --mem-per-cpu=3G", env=env)
    assert site.out(f"squeue -h -j {id_} -o '%j %l %m %b'") == "typed 2:00 3G gres:gpu:1\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sbatch -p gpu --wrap true", "Invalid partition name specified: there is no pool 'gpu'"),
        ("sbatch --gres=gpu:v100 --wrap true", "no GPU here is 'v100'"),
        ("sbatch --gres=gpu:5 --wrap true", "Requested node configuration is not available"),
        ("sbatch -C skylake --wrap true", "Invalid feature specification"),
        ("sbatch -w gpu[1-2] --wrap true", "Invalid node name specified: gpu[1-2]"),
        ("sbatch -x local --wrap true", "all are excluded"),
        ("sbatch -d afterok:99999 --wrap true", "there is no job 99999"),
        ("sbatch -d after:1+5 --wrap true", "a time (+) in --dependency is not supported"),
        ("srun --mpi=pmix true", "--mpi=pmix is not supported"),
        ("srun -n1 true : -n2 true", "heterogeneous"),
        ("squeue -j 99999", "Invalid job id specified"),
        ("scancel -u ''", "--user is empty"),
        ("scontrol suspend 1", "'suspend' is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(site, line, cause):
    assert cause in site.refusal(line)


def test_export_and_chdir_choose_what_the_script_starts_with(site):
    (site.folder / "sub").mkdir()
    script = "#!/bin/sh\necho ${A-no} ${B-no} $C ${PWD##*/}; srun sh -c 'echo $SLURM_PROCID $B'"
    line = "sbatch -W -D sub -o out --export=B,C=3"
    site.run(line, input=script, env={"A": "1", "B": "2"})
    assert (site.folder / "sub/out").read_text() == "no 2 3 sub\n0 2\n"


def test_dependencies_wait_for_whole_arrays_and_for_namesakes(site):
    array = site.sbatch("exit $SLURM_ARRAY_TASK_ID", "-H -a 0-1 -J twin")
    kinds = [f"afterok:{array}", f"afternotok:{array}", f"afterok:{array}_0", "singleton"]
    ids = [site.sbatch("true", f"-J twin{'' if ':' not in k else 2} -d {k}") for k in kinds]
    assert site.out("squeue -h -o '%i %r'").splitlines() == [
        *(f"{id_} Dependency" for id_ in ids),
        f"{array}_[0-1] JobHeldUser",
    ]
    site.run(f"scontrol release {array}")
    states = [site.live.finished(id_)["state"] for id_ in ids]
    assert states == ["cancelled", "succeeded", "succeeded", "succeeded"]


def test_a_job_waits_for_its_begin_and_another_for_its_start(site):
    began = int(time.time())
    first = site.sbatch(WAIT, "--begin=now+1hour")
    second = site.sbatch("true", f"-d after:{first}")
    env = {"SQUEUE_FORMAT2": "Reason:12,StartTime", "SLURM_TIME_FORMAT": "%s"}
    reason, start, *rest = site.out("squeue -h", env=env).split()
    assert (reason, rest) == ("BeginTime", ["Dependency", "N/A"])
    assert began <= int(start) - 3600 <= site.live.client.job(first)["submitted_at"] + 1
    site.run(f"scontrol update JobId={first} StartTime=now")
    assert site.live.finished(second)["state"] == "succeeded"
    # A pipeline goes on though its first job was too quick for the next line's `sbatch`.
    doomed = site.sbatch("true", f"-d afternotok:{second}")
    assert (
        site.out(f"sacct -nPj {doomed} -o state,reason") == "CANCELLED|DependencyNeverSatisfied\n"
    )
    site.run(f"scancel {first}", env={"SCANCEL_STATE": "PENDING"})
    assert site.live.state_of(first) == "running"


def test_squeue_refuses_the_id_of_a_job_that_ended_long_ago(site, monkeypatch):
    site.live.finished(id_ := site.live.submit("over", ["true"]))
    monkeypatch.setenv("TIDECELL_STATE", str(site.live.state))
    assert squeue.main([f"-j{id_}"]) == 0
    monkeypatch.setattr(squeue, "KEPT_FOR", 0)
    with pytest.raises(InputError, match="Invalid job id"):
        squeue.main([f"-j{id_}"])


def test_sacct_has_the_steps_and_srun_appends_if_its_job_does(site):
    script = f"""
        #SBATCH -n2 --open-mode=append --output=log
        echo $SLURM_JOB_NAME
        srun -o log -n1 -J load {sys.executable} -Sc 'print(len(b"x" * 2**26))'
        srun sh -c 'kill -9 $$' 2>&-
        sacct -nPj $SLURM_JOB_ID -o state | xargs
        exit 139
    """
    id_ = site.sbatch(script, "-W -J données", code=139, env={"LC_ALL": "C"})
    seen = ["données", str(2**26), "RUNNING RUNNING COMPLETED CANCELLED"]
    assert (site.folder / "log").read_text().splitlines() == seen
    fields = "JobID,JobName,State,ExitCode,NTasks,MaxRSS,TotalCPU"
    shown = site.out(f"sacct -nPj {id_} --units=M -o {fields}", env={"LC_ALL": "C"})
    rows = [line.split("|") for line in shown.splitlines()]
    assert [row[:5] for row in rows] == [
        [str(id_), "données", "FAILED", "139:0", ""],
        [f"{id_}.batch", "batch", "FAILED", "139:0", "1"],
        [f"{id_}.0", "load", "COMPLETED", "0:0", "1"],
        [f"{id_}.1", "sh", "CANCELLED", "0:9", "2"],
    ]
    assert float(rows[3][5][:-1]) < 64 < float(rows[2][5].removesuffix("M")) < 128
    total, *parts = (parse_duration(row[6]) for row in rows)
    assert 0 < total == pytest.approx(sum(parts))
    assert site.out(f"sacct -nPj {id_}.0 -o jobname") == "load\n"


def test_cancelling_the_waiting_jobs_of_an_array_spares_the_one_that_runs(site):
    array = site.sbatch(f"echo up; {WAIT}", "-a 0-3%1")
    site.live.reaches(array, "running")
    site.run(f"scancel -t PD {array}")
    assert site.out("squeue -ho '%i %t'") == f"{array}_0 R\n"
    site.run(f"scancel {array}")
    assert site.live.finished(array)["state"] == "cancelled"


def test_the_manuals_names_are_given_their_meaning(site):
    [declared] = re.findall(r"(?s)```yaml\n(.*?)```", PAGE.read_text())
    site.live.apply(declared)
    try:
        script = "echo $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT; squeue -ho %l"
        id_ = site.sbatch(script, "-p gpu -A vision -q debug -C infiniband")
        assert site.lines_of(id_) == ["gpu vision", "30:00"]
        assert "Invalid account" in site.refusal("sbatch -A visoin --wrap true")
    finally:
        site.live.apply(CLUSTER)


def test_aftercorr_pairs_the_jobs_of_two_arrays(site):
    first = site.sbatch("exit $SLURM_ARRAY_TASK_ID", "-H -a 0-2")
    site.run(f"scancel {first}_2")
    second = site.sbatch("true", f"-a 0-2 -d aftercorr:{first}")
    assert site.out(f"squeue -hj {second} -o '%K %r'") == "0-1 Dependency\n"
    site.run(f"scontrol release {first}")
    states = [site.live.finished(second + index)["state"] for index in range(3)]
    assert states == ["succeeded", "cancelled", "cancelled"]


def test_the_queue_and_the_nodes_are_shown_and_changed_as_in_slurm(site):
    id_ = site.sbatch(f"echo up; {WAIT}", "-J long-name-here -G 4 -t 1-2")
    site.says(id_, "up")
    array = site.sbatch("true", "-G 1 -a 0-9%3 -J sweep")
    native = site.live.submit("native", gpu=1, hold=True)
    user = site.out(f"squeue -hj{id_} -o %u").strip()
    assert re.sub(r" \d:\d\d ", " 0:00 ", site.out(f"squeue -u {user}")).splitlines() == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        *(
            f"{job:>18}   default {name:>8} {user:>8.8} {state:>2}       0:00      1 {place}"
            for job, name, state, place in [
                (f"{array}_[0-2%3]", "sweep", "PD", "(Resources)"),
                (f"{array}_[3-9%3]", "sweep", "PD", "(JobArrayTaskLimit)"),
                (native, "native", "PD", "(JobHeldUser)"),
                (id_, "long-nam", "R", "local"),
            ]
        ),
    ]
    assert site.out("sinfo").splitlines() == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "default*     up   infinite      1    mix local",
    ]
    assert (
        site.out("sinfo -hN -O NodeList:6,GresUsed:11,CPUsState:9")
        == "local gpu:a100:4 1/15/0/16\n"
    )
    assert "Gres=gpu:a100:4" in site.out("scontrol show node local")
    site.run(f"scontrol update JobId={id_} TimeLimit=+30 Comment=more")
    shown = site.out(f"scontrol show job {id_}").split()
    wanted = ["TimeLimit=1-02:30:00", "Comment=more", f"StdOut={site.folder}/slurm-{id_}.out"]
    assert set(shown) >= {*wanted, "JobState=RUNNING", f"Command={site.folder}/job.sh"}
    site.run(f"scancel {array}_[1-8]")
    assert site.out("squeue -hr -n sweep -o %K").split() == ["0", "9"]
    site.run(f"scancel {array + 9}")
    assert site.out("squeue -hr -n sweep -o %K").split() == ["0"]
    site.run("scancel --me -t PENDING")
    assert site.out("squeue -ho %A").split() == [str(id_)]
    site.run(f"scancel {id_}")
    site.live.finished(id_)
    assert site.out(f"sacct -Xbj {id_}").splitlines() == [
        "JobID             State ExitCode ",
        "------------ ---------- -------- ",
        f"{id_:<12}  CANCELLED      0:0 ",
    ]
    assert f"*** JOB {id_} ON" in site.output(id_)


def test_srun_gives_tasks_their_ranks_gpus_input_and_exit_codes(site):
    script = """
        #SBATCH -n 2 --gpus-per-task=2
        ulimit -Sn 123
        srun -l sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $CUDA_VISIBLE_DEVICES $(ulimit -n)' | sort
        echo in | srun -o 'task-%s.%t' cat; cat task-1.0 task-1.1
        srun sh -c 'exit $((SLURM_PROCID * 7))' 2>&-; echo $?
        srun -K sh -c '[ $SLURM_PROCID = 0 ] || sleep 600; exit 1' 2>/dev/null; echo $?
        srun -n1 missing 2>&1 | grep -o 'execve.*'
        srun -n3 true 2>&1 | grep -o 'More processors'
    """
    assert site.lines_of(site.sbatch(script)) == [
        *("0: 0/2 0,1 123", "1: 1/2 2,3 123", "in", "in", "7", "143"),
        *("execve(): missing: No such file or directory", "More processors"),
    ]


def test_steps_share_out_the_gpus_and_wait_for_them(site):
    task = f"echo gpu $CUDA_VISIBLE_DEVICES; {until_exists('go')}"
    script = f"""
        #SBATCH -n 3 --gres=gpu:2
        for name in a b c; do
            srun -n1 --gres=gpu:1 --exact sh -c '{task}' &
        done
        wait
    """
    id_ = site.sbatch(script)
    site.says(id_, "gpu", 2)
    site.says(id_, "step creation temporarily disabled")
    assert len(set(seen := re.findall(r"gpu \d", site.output(id_)))) == len(seen) == 2
    (site.folder / "go").touch()
    assert sum("gpu" in line for line in site.lines_of(id_)) == 3


def test_tasks_and_the_jobs_token_outlast_a_restart_of_the_server(site):
    task = f"echo up; {until_exists('go')}; echo down; {until_exists('back')}"
    script = f"""
        srun sh -c '{task}; squeue -ho %T -j $SLURM_JOB_ID' &
        {until_exists("go")}; srun --overlap echo another; wait
    """
    id_ = site.sbatch(script)
    site.says(id_, "up")
    site.live.down(signal.SIGKILL)
    (site.folder / "go").touch()
    eventually(lambda: {"down", "another"} <= set(site.output(id_).split()))
    (site.folder / "back").touch()
    site.live.up(gpus=4)
    assert site.lines_of(id_)[-1] == "RUNNING"


def test_the_shell_is_warned_of_its_time_limit_and_requeues_with_a_whole_new_one(site):
    script = f"""
        #SBATCH --signal=B:USR1@60 --time=10
        [ "$SLURM_RESTART_COUNT" ] && exec squeue -ho %L -j $SLURM_JOB_ID
        trap 'echo warned; scontrol requeue $SLURM_JOB_ID; exit 0' USR1
        echo up; {WAIT}
    """
    id_ = site.sbatch(script)
    site.says(id_, "up")
    site.live.client.update(id_, time_limit=site.live.client.job(id_)["run_time"] + 60)
    lines = site.lines_of(id_)
    assert lines[:2] == ["up", "warned"]
    assert re.fullmatch(r"\d+:\d\d", lines[-1])
    assert site.live.client.job(id_)["starts"] == 2


def test_scancel_signals_tasks_and_a_cancelled_job_gets_sigterm_and_not_its_signal(site):
    task = f'trap "echo usr" USR1; trap "echo term; exit" TERM; echo up; {WAIT}; {WAIT}'
    id_ = site.sbatch(f"srun bash -c '{task}'", "--signal=USR1@0")
    site.says(id_, "up")
    site.run(f"scancel --signal USR1 {id_}")
    site.says(id_, "usr")
    site.run(f"scancel {id_}")
    site.live.finished(id_)
    assert re.findall("(?m)^(usr|term)$", site.output(id_)) == ["usr", "term"]


def test_a_job_that_runs_out_of_time_is_a_timeout(site):
    late = site.sbatch(WAIT, "-t 0:01")
    site.live.finished(late)
    assert site.out(f"sacct -nPj {late} -o state") == "TIMEOUT\nCANCELLED\n"


def test_an_evicted_job_that_says_no_requeue_ends(site):
    id_ = site.sbatch(f"echo up; {WAIT}", "--no-requeue -G 4")
    site.says(id_, "up")
    assert "disabled" in site.refusal(f"scontrol requeue {id_}")
    site.live.finished(site.live.submit("urgent", ["true"], gpu=4, priority="P0"))
    assert site.out(f"sacct -XnPj {id_} -o state,restarts") == "PREEMPTED|0\n"
    assert "DUE TO PREEMPTION" in site.output(id_)


def test_srun_and_salloc_hold_nodes_only_while_they_run(site):
    ran = site.run("srun -n2 -G2 sh -c 'cat; echo $SLURM_GPUS_ON_NODE; exit 3'", 3, input="in\n")
    assert sorted(ran.stdout.split()) == ["2", "2", "in", "in"]
    ran = site.run("salloc -n2 sh -c 'srun printenv SLURM_PROCID | sort'")
    assert ran.stdout == "0\n1\n"
    id_ = re.search(r"Granted job allocation (\d+)", ran.stderr)[1]
    assert site.live.finished(id_)["state"] == "succeeded"
    command = ["srun", "sh", "-c", "echo $$ > pid; sleep 600"]
    with subprocess.Popen(command, env=site.env, cwd=site.folder, stdin=subprocess.DEVNULL) as srun:
        task = pid_in(site.folder / "pid")
        srun.kill()
    assert site.live.finished(int(id_) + 1)["state"] == "failed"
    assert is_gone(task)


def test_salloc_gives_a_shell_on_a_terminal_with_the_jobs_gpus(site, monkeypatch):
    monkeypatch.setattr(site.live, "program", site.commands / "salloc")
    with Terminal(site.live, "-G2", "-n2", env=site.env | {"SHELL": "/bin/sh"}) as terminal:
        terminal.types("echo gpus=$SLURM_GPUS_ON_NODE $(stty size)\n", "gpus=2 31 97")
        terminal.types("echo tasks=$(srun hostname </dev/null | wc -l)\n", "tasks=2")
        terminal.types("exit 6\n", "Relinquishing")
        assert terminal.exit_code() == 6


def test_native_jobs_see_nothing_of_slurm_and_run_refuses_a_batch_script(site):
    probe = "command -v srun; env | grep ^SLURM; echo clean"
    id_ = site.sbatch(f"{TIDECELL} run -- sh -c '{probe}'")
    assert site.lines_of(id_) == ["clean"]
    site.write("train.sh", "#!/bin/bash\n#SBATCH --gpus=1\ntrue").chmod(0o755)
    for command in (["./train.sh"], ["bash", "-l", "train.sh"]):
        assert "sbatch" in site.live.cli("run", *command, code=2, cwd=site.folder).stderr
    assert "other files" in site.live.cli("slurm", "install", site.folder, code=2).stderr


def test_a_jobs_token_is_its_submitters_for_jobs_alone_and_ends_with_it(site):
    live, url = site.live, (site.live.state / "url").read_text().strip()
    theirs, ann = live.submit("theirs", hold=True), live.user("ann", tenant="lab/bots")
    try:
        show_token = "grep -o 'tcj_[0-9a-f_]*' $TIDECELL_SLURM_FILE"
        env = {"TIDECELL_URL": url, "TIDECELL_TOKEN": ann.token}
        script = f"{show_token}; srun env > env; echo $SLURM_JOB_ACCOUNT up; {WAIT}"
        site.says(id_ := site.sbatch(script, "-A bots", env=env), "up")
        token, account, _ = site.output(id_).split()
        assert account == "lab/bots"
        printed = (site.folder / "env").read_text()  # As many scripts print it.
        secrets = json.loads(Path(re.search("TIDECELL_SLURM_FILE=(.*)", printed)[1]).read_text())
        assert [each for each in (ann.token, *secrets.values()) if each in printed] == []
        assert token not in f"{ann.token} {live.client.job(id_)}"
        assert site.out("squeue -ho '%i %u'", env=env) == f"{id_} ann\n"
        with Client(url, token) as job, Client(url, token[:-1] + "01"[token[-1] == "0"]) as forger:
            assert job.job(id_)["id"] == id_
            for refused in (job.create_token, job.console_link, lambda: job.logs(id_)):
                with pytest.raises(InputError, match="a job's own token"):
                    refused()
            with pytest.raises(InputError):
                job.job(theirs)
            with pytest.raises(InputError):
                job.submit(["true"], priority="P0")
            with pytest.raises(ServerError):
                forger.whoami()
            ann.requeue(id_)
            site.says(id_, "up", 2)
            with pytest.raises(ServerError):
                job.whoami()
        with Client(url, re.findall(r"tcj_\w+", site.output(id_))[-1]) as job:
            assert job.whoami()["name"] == "ann"
            live.client.remove_user("ann")
            with pytest.raises(ServerError):
                job.whoami()
    finally:
        live.clear()
        live.client.delete("tenant", "lab/bots")


def test_even_an_admins_job_changes_only_its_submitters_jobs_and_reads_no_secrets(site):
    live, bob = site.live, site.live.user("bob")
    own, theirs = live.submit("own", hold=True), bob.submit(["true"], name="bobs", hold=True)["id"]
    show_token = "grep -o 'tcj_[0-9a-f_]*' $TIDECELL_SLURM_FILE"
    id_ = site.sbatch(f"scancel {own}; scancel {theirs}; scancel -u bob; {show_token}; {WAIT}")
    site.says(id_, "tcj_")
    *lines, token = site.output(id_).splitlines()
    assert [live.state_of(each) for each in (own, theirs)] == ["cancelled", "waiting"]
    assert lines == [f"scancel: error: bobs ({theirs}) is not (owner)'s"] * 2
    live.apply("{kind: Profile, name: keyed, defaults: {env: {KEY: sesame}}}")
    path, as_job = "/v1/documents/Profile", {"Authorization": f"Bearer {token}"}
    assert "sesame" in live.http("GET", path).text
    assert "sesame" not in live.http("GET", path, headers=as_job).raise_for_status().text


def test_the_commands_load_nothing_heavy():
    program = """
import sys
import tidecell.slurm.running.agent
from tidecell.slurm.commands import sacct, salloc, sbatch, scancel, scontrol, sinfo, squeue, srun
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=PATIENCE)
    assert not {*loaded.split()} & {"pydantic", "httpx", "typer", "rich", "aiohttp", "asyncio"}
