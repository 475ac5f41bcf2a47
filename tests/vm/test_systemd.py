"""Whole scenarios under systemd, logind and cgroup v2. They share one guest."""

import json
import re
import shlex
from pathlib import PurePath

# It notes its process id, holds some shared memory, and exits with 0 when it is asked to.
HOLD = "echo $$ > {0}.pid; touch /dev/shm/{0}; until [ -e {0}.end ]; do sleep 2; done"
GRAB = "python3 -c 'import time; kept = [b\"x\" * 2**20 for _ in range({})]; time.sleep({})'"
SERVICE = "{kind: Service, name: idle, command: sleep 9999, gateway: false, probe: none, "
SERVICE += "resources: {cpu: 0.1}}"


def hold(guest, account, name, options=""):
    """Starts a job from a login that then ends. Returns its process id."""
    command = shlex.quote(HOLD.format(name))
    guest.run(f"tidecell run -d --name {name} --cpu 0.1 {options} -- sh -c {command}", account)
    guest.until(f"[ -s ~{account}/{name}.pid ]")
    return guest.run(f"cat ~{account}/{name}.pid")


def finish(guest, account, pids):
    """Each job is still its first process, and the server sees it succeed."""
    for name, pid in pids.items():
        assert guest.run(f"kill -0 {pid}; cat ~{account}/{name}.pid") == pid
        guest.run(f"test -e /dev/shm/{name}; touch ~{account}/{name}.end")
    guest.run(f"tidecell wait {' '.join(pids)}", account)


def group_of(guest, pid):
    return PurePath("/sys/fs/cgroup" + guest.run(f"cut -d: -f3 /proc/{pid}/cgroup"))


def checks_of(guest, account):
    checks = json.loads(guest.run("tidecell doctor -o json 2>/dev/null", account))
    return {each["name"]: each["works"] for each in checks}


def assert_weighed_together(guest, account, old, new):
    """A service that starts now puts an adopted job and a new one behind it, limits and all."""
    groups = [group_of(guest, pid) for pid in (old, new)]
    assert groups[0].parent == groups[1].parent
    assert (
        guest.run(f"cat {groups[0]}/memory.max {groups[1]}/memory.max").split() == [str(2**26)] * 2
    )
    guest.run(f"echo '{SERVICE}' > idle.yaml; tidecell apply -f idle.yaml", account)
    batch = groups[0].parent
    services = str(batch).removesuffix("batch") + "services"
    lead = f"[ $(cat {services}/cpu.weight) -ge $((32 * $(cat {batch}/cpu.weight))) ]"
    guest.until(f"[ -d {services} ] && (grep -q 1 {batch}/cpu.idle || {lead})")
    guest.run("tidecell delete service idle", account)


def test_the_lab_runs_each_members_jobs_under_their_own_account(guest, manual):
    login, train, shell, console = manual("administration.md", "train.py").splitlines()
    for account in ("ann", "bob"):
        script = "import getpass, os; print('trained by', getpass.getuser(), os.getuid())"
        printed = guest.run(f'echo "{script}" > train.py\n{login}\n{train}\nid -u', account)
        assert f"trained by {account} {printed.split()[-1]}" in printed
    typed = "echo shell of $(id -un); exit"
    assert "shell of ann" in guest.run(f"echo '{typed}' | script -qec '{shell}' /dev/null", "ann")
    assert ":7470/" in guest.run(console, "ann")
    checks = checks_of(guest, "root")
    assert [checks[name] for name in ("CPU priority", "CPU quotas", "Memory limits")] == [True] * 3


def test_jobs_outlive_a_logout_a_restart_a_stop_and_a_crash(guest):
    guest.run("tidecell login", "ann")
    old = hold(guest, "ann", "old", "--memory 64Mi")
    guest.until("! loginctl list-users | grep ann")
    guest.run("systemctl restart tidecell; systemctl stop tidecell; systemctl start tidecell")
    guest.run("kill -9 $(systemctl show --property=MainPID --value tidecell)")
    guest.until("systemctl show tidecell | grep -cxE 'NRestarts=1|SubState=running' | grep -x 2")
    new = hold(guest, "ann", "new", "--memory 64Mi")
    assert_weighed_together(guest, "ann", old, new)
    finish(guest, "ann", {"old": old, "new": new})


def test_stated_memory_is_a_limit_despite_swap_and_implied_memory_is_not(guest):
    assert "/swap" in guest.run("cat /proc/swaps")
    guest.run("tidecell login", "bob")
    code, printed = guest.attempt(f"tidecell run --memory 64Mi -- {GRAB.format(200, 0)}", "bob")
    assert code == 137
    assert "it used more than its 64Mi" in printed
    guest.run(f"tidecell run --gpu 0.1 -- {GRAB.format(200, 0)}", "bob")


def test_when_memory_runs_out_the_job_furthest_over_its_booking_goes(guest):
    guest.run("tidecell login", "bob")
    # The kernel's own choice would be this one, which is the larger and has the lower priority.
    large = f"--name large --priority P3 --cpu 0.1 --memory 900Mi -- {GRAB.format(800, 9999)}"
    guest.run(f"tidecell run -d {large}", "bob")
    guest.until("ps -u bob -o rss= | sort -n | tail -1 | xargs test 800000 -lt")
    code, printed = guest.attempt(f"tidecell run --gpu 0.1 -- {GRAB.format(4000, 0)}", "bob")
    assert code == 137
    assert re.search(r"local ran out, and only \d+Mi was booked for it", printed)
    assert ") is running" in guest.run("tidecell why large; tidecell cancel large", "bob")


def test_an_ordinary_users_jobs_outlive_a_logout_and_a_restart(guest, manual):
    linger, up = manual("colocation.md", "systemd-run").splitlines()
    guest.run("useradd --create-home --shell /bin/bash cat")
    doctor = up.replace("tidecell up", "--quiet tidecell doctor")
    assert re.search("Outliving a logout +no +lingering is off", guest.run(doctor, "cat"))
    start = (
        f"{up} > up.log 2>&1 & echo $! > up.pid; until grep -q listening up.log; do sleep 2; done"
    )
    guest.run(f"{linger}; {start}", "cat")
    old = hold(guest, "cat", "before", "--memory 64Mi")
    guest.run("kill -HUP $(cat ~cat/up.pid)")  # As when its terminal closes.
    guest.until("! kill -0 $(cat ~cat/up.pid) && loginctl show-user cat | grep State=lingering")
    guest.run("sleep 15; rm ~cat/up.log")  # logind waits 10 s before it stops a user's units.
    guest.run(start, "cat")
    new = hold(guest, "cat", "after", "--memory 64Mi")
    assert_weighed_together(guest, "cat", old, new)
    checks = checks_of(guest, "cat")
    assert (checks["Outliving a logout"], checks["CPU priority"]) == (True, True)
    finish(guest, "cat", {"before": old, "after": new})
    assert "unconfined" not in guest.run(
        "tidecell run --memory 64Mi -- true; kill $(<up.pid)", "cat"
    )


def test_the_last_releases_unit_is_upgraded_with_a_job_running(guest, manual):
    guest.run("""
        systemctl stop tidecell
        systemctl kill --signal=KILL tidecell.slice; sleep 5; rm -r /var/lib/tidecell/*
        cp /opt/release/deploy/tidecell.service /etc/systemd/system/
        echo Environment=PYTHONPATH=/opt/release/src | sed '1i[Service]' \
            > /etc/systemd/system/tidecell.service.d/release.conf
        systemctl daemon-reload && systemctl start tidecell
    """)
    guest.until("[ -s /var/lib/tidecell/state/url ]")
    guest.run("export PYTHONPATH=/opt/release/src; tidecell login; tidecell user add ann", "root")
    guest.run("tidecell login; echo export PYTHONPATH=/opt/release/src > .bash_profile", "ann")
    old = hold(guest, "ann", "released", "--memory 64Mi")
    assert "system.slice/tidecell.service" in str(group_of(guest, old))
    guest.run("rm /etc/systemd/system/tidecell.service.d/release.conf ~ann/.bash_profile")
    guest.run(f"cd /root/tidecell\n{manual('administration.md', 'daemon-reload')}", "root")
    new = hold(guest, "ann", "upgraded", "--memory 64Mi")
    assert_weighed_together(guest, "ann", old, new)
    finish(guest, "ann", {"released": old, "upgraded": new})
