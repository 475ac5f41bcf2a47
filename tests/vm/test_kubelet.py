"""The chart and Tidecell's pods under a real kubelet and containerd. They share one guest."""

from contextlib import closing
from shlex import quote

import pytest

from tests.vm.cluster import HARDWARE, Cluster, disk_in, eventually
from tests.vm.container_images import BUSYBOX, TIDECELL
from tests.vm.guest import Guest

# It takes longer to save than the two seconds that a kubelet gives to any container.
TRAIN = """
import os, pathlib, signal, sys, time
model = pathlib.Path(os.environ["TIDECELL_CHECKPOINT_DIR"], "model")
def save(*_):
    time.sleep(5)
    model.write_text("step 5")
    print("saved")
    sys.exit(0)
if model.exists():
    print("resumed from", model.read_text())
else:
    signal.signal(signal.SIGTERM, save)
    print("training as user", os.getuid())
    time.sleep(9999)
"""
ENTER = """
import contextlib, signal, time, urllib.request, tidecell
client = tidecell.Client()
def until(process, text, seen=b""):
    for _, data in process:
        if text in (seen := seen + data):
            return
    raise AssertionError(seen)

show = 'echo "$A" $TIDECELL_JOB_NAME; pwd; cat /sys/fs/cgroup/memory.max; wc -c >&2; exit 7'
done = client.exec("entered", show, env={"A": "a\\nb"}, workdir="/tmp/www", input=bytes(300_000))
assert done["stdout"].split() == ["a", "b", "entered", "/tmp/www", str(32 * 2**20)], done
assert (done["exit_code"], done["stderr"].strip()) == (7, "300000"), done
with client.spawn("entered", "echo ready; exec sleep 9999") as sleeper:
    until(sleeper, b"ready")
    sleeper.send_signal(signal.SIGUSR1)
    assert sleeper.wait() == 128 + signal.SIGUSR1, sleeper.exit_code
with client.spawn("entered", "echo $$; exec sleep 9999") as sleeper:
    pid = int(next(iter(sleeper))[1])
while client.exec("entered", f"kill -0 {pid}")["exit_code"] == 0:
    time.sleep(1)
with client.port_forward("entered", 8080) as there:
    assert urllib.request.urlopen(f"{there.url}/page").read() == b"served\\n"
with client.port_forward("entered", 8081) as there, contextlib.suppress(OSError):
    urllib.request.urlopen(there.url)
with client.spawn("entered", ["sh"], stdin=True, terminal=(31, 97)) as shell:
    shell.write(b"sleep 1; stty size\\n")
    until(shell, b"31 97")
    client.cancel("entered")
    client.wait("entered", 300)
print("all is well")
"""
DATASETS = "/var/lib/tidecell/datasets"
SPIN = "while :; do :; done"
# It uses all of its CPU while the node has the file /tmp/busy.
WEB = f"""
apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
spec:
  selector: {{matchLabels: &labels {{app.kubernetes.io/name: web}}}}
  template:
    metadata: {{labels: *labels}}
    spec:
      schedulerName: tidecell
      containers:
        - name: main
          image: {BUSYBOX}
          command: [sh, -c, "while :; do [ -e /node/busy ] || sleep 2; done"]
          resources: {{limits: {{cpu: 600m}}}}
          volumeMounts: [{{name: node, mountPath: /node}}]
      volumes: [{{name: node, hostPath: {{path: /tmp}}}}]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Guest(disk_in(tmp_path_factory.mktemp("cluster")), HARDWARE)) as guest:
        guest.wait_for_boot()
        cluster = Cluster(guest)
        cluster.start()
        try:
            cluster.install()
            yield cluster
        finally:
            cluster.run("kubectl get events -A")


def test_the_agent_finds_the_kubelets_groups(cluster):
    def checks():
        found = cluster.tidecell("/nodes/lab/checks")["items"]
        return (works := {c["name"]: c["works"] for c in found})["Node agent"] and works

    works = eventually(checks)
    for name in ("Pods' cgroups", "Pods' processes", "CPU priority", "CPU quotas", "Memory limits"):
        assert works[name], name


def test_a_job_gives_its_output_and_its_exit_code(cluster):
    script = "cat /sys/fs/cgroup/memory.max; seq 3000; head -c 40000 /dev/zero | tr '\\0' x; exit 3"
    run = f"run --name hello --cpu 0.1 --memory 32Mi --image {BUSYBOX} -- sh -c {quote(script)}"
    output = cluster.cli(f"{run} 2>/dev/null || echo ' code' $?")
    # containerd stores a long line in parts, and this last one has no end.
    assert output.split() == [str(32 * 2**20), *map(str, range(1, 3001)), "x" * 40000, "code", "3"]


def test_a_job_is_entered_and_its_port_is_reached(cluster):
    serve = "mkdir -p /tmp/www; echo served > /tmp/www/page; httpd -f -p 8080 -h /tmp/www"
    cluster.submit("entered", serve, grace=600, borrow=True)
    eventually(lambda: cluster.tidecell("/jobs/entered")["state"] == "running")
    python = f"kubectl -n tidecell exec deploy/tidecell -c main -- python3 -c {quote(ENTER)}"
    said = cluster.run(python)
    assert "it does not listen on port 8081" in said
    assert "all is well" in said
    assert cluster.finished("entered")["state"] == "cancelled"


def test_an_evicted_job_has_its_grace_and_resumes(cluster):
    # The shell stays, so the kubelet's own signal would never reach Python.
    command = f"python3 -c {quote(TRAIN)}; exit $?"
    cluster.submit("train", command, cpu=0.6, memory="64Mi", image=TIDECELL, grace=60)
    cluster.writes("train", "training")
    cluster.submit("urgent", "true", cpu=0.6, priority="P0")

    job = cluster.finished("train")
    assert cluster.logs("train") == "training as user 10001\nsaved\nresumed from step 5\n"
    assert [job[key] for key in ("state", "evictions", "failures")] == ["succeeded", 1, 0]
    assert cluster.finished("urgent")["state"] == "succeeded"


def test_a_job_that_ignores_its_stop_is_killed_when_its_grace_ends(cluster):
    cluster.submit("deaf", "trap '' TERM; echo ready; sleep 9999", grace=8)
    cluster.writes("deaf", "ready")
    cluster.tidecell("/jobs/deaf/cancel", {})
    assert cluster.finished("deaf")["state"] == "cancelled"
    story = cluster.tidecell("/jobs/deaf/decisions")["items"]
    assert [each["reason"]["facts"]["grace"] for each in story if each["kind"] == "killed"] == [8]


def test_any_user_can_save_in_a_job_that_comes_before_its_nodes_agent(cluster):
    cluster.run("kubectl -n tidecell delete pod -l app.kubernetes.io/name=tidecell-node")
    user = {"spec": {"securityContext": {"runAsUser": 1000}}}
    cluster.submit("early", "touch $TIDECELL_CHECKPOINT_DIR/model", pod=user)
    assert cluster.finished("early")["state"] == "succeeded"


def test_the_ways_in_which_a_container_fails_are_told_apart(cluster):
    cluster.submit("greedy", "head -c 200000000 /dev/zero | tail")
    cluster.submit("slow", "sleep 9999", time_limit=10)
    cluster.submit("typo", ["pyhton"])
    assert "memory" in cluster.finished("greedy")["reason"]["message"]
    assert cluster.finished("slow")["outcome"] == "timed_out"
    assert cluster.finished("typo")["exit_code"] == 127
    assert "executable file not found" in cluster.logs("typo")


def declare(cluster, name, fetch, image=BUSYBOX):
    dataset = {"kind": "Dataset", "name": name, "size": "1Mi", "fetch": fetch, "image": image}
    cluster.tidecell("/apply", {"documents": [dataset]})


def files_for(cluster, job, *datasets):
    """What a job that is not root finds of some datasets."""
    command = f"cd $TIDECELL_DATASETS_DIR; find {' '.join(datasets)} -type f 2>/dev/null; true"
    user = {"spec": {"securityContext": {"runAsUser": 1000}}}
    cluster.submit(job, command, datasets=datasets, pod=user)
    assert cluster.finished(job)["state"] == "succeeded"
    return sorted(cluster.logs(job).split())


def test_a_fetch_needs_no_root_and_reaches_no_other_dataset(cluster):
    cluster.run(f"mkdir -p {DATASETS}/curated/a; touch {DATASETS}/curated/a/precious")
    cluster.run(f"echo old > {DATASETS}/curated/a/index")
    # Only its owner can set a folder's mode, as tar and rsync do.
    declare(cluster, "plain", "chmod 755 . && touch by-$(id -u)", TIDECELL)
    search = "find / -name proc -prune -o -name sys -prune -o -name precious -print"
    declare(cluster, "curated", f"rm -f $({search}); mkdir a; echo new > a/index; touch .more")
    found = files_for(cluster, "look", "plain", "curated")
    assert found == ["curated/.more", "curated/a/index", "curated/a/precious", "plain/by-10001"]
    assert cluster.run(f"cat {DATASETS}/curated/a/index") == "new"


def test_a_fetch_that_fails_or_is_interrupted_leaves_nothing(cluster):
    fails = "mkdir a; touch a/half; chmod 555 a; echo no such bucket >&2; exit 3"
    declare(cluster, "broken", fails, TIDECELL)
    assert files_for(cluster, "without", "broken") == []
    log = cluster.run("kubectl -n tidecell logs deploy/tidecell -c main")
    assert "cannot fetch broken to lab: it exited with code 3: no such bucket" in log
    halves = f"find {DATASETS} -name half"
    assert cluster.run(halves) == ""

    declare(cluster, "changed", "touch half; sleep 9999")
    cluster.submit("patient", "ls -A $TIDECELL_DATASETS_DIR/changed", datasets=["changed"])
    cluster.guest.until(f"{halves} | grep .")
    declare(cluster, "changed", "touch whole")
    cluster.finished("patient")
    assert (cluster.logs("patient"), cluster.run(halves)) == ("whole\n", "")
    pods = "/api/v1/namespaces/tidecell-jobs/pods"
    eventually(lambda: "fetch-" not in str(cluster.kubernetes(pods)["items"]))


def test_the_agent_throttles_a_loan_while_the_service_needs_its_cpu(cluster):
    cluster.run(f"kubectl create --validate=false -f - <<'END'\n{WEB}\nEND")
    web = cluster.group_of(cluster.ready_pod("default", "web"))
    adopt = {"deployment": "default/web"}
    service = {"kind": "Service", "name": "web", "adopt": adopt, "autoscale": False}
    cluster.tidecell("/apply", {"documents": [service]})
    cluster.submit("loan", SPIN, cpu=0.5)
    loan = cluster.group_of(cluster.ready_pod("tidecell-jobs", "loan"))
    cluster.guest.until(f"grep -q 1 {loan}/cpu.idle")

    cluster.run("touch /tmp/busy")
    cluster.guest.until(f"grep -q '^nr_throttled [1-9][0-9]' {loan}/cpu.stat")
    quota, period = map(int, cluster.run(f"cat {loan}/cpu.max").split())
    assert quota / period < 0.5
    assert cluster.run(f"cat {web}/cpu.max {web}/cpu.idle").split() == ["60000", "100000", "0"]

    cluster.run("rm /tmp/busy")
    cluster.guest.until(f"grep -q max {loan}/cpu.max")
    assert cluster.tidecell("/jobs/loan")["starts"] == 1
    cluster.tidecell("/jobs/loan/cancel", {})
    cluster.run("kubectl delete deployment web --wait=false")


def test_the_gateway_reaches_a_services_pod(cluster):
    command = "echo hello > /tmp/index.html; httpd -f -p $TIDECELL_HOST:$PORT -h /tmp"
    service = {"kind": "Service", "name": "site", "image": BUSYBOX, "command": command}
    service |= {"port": 8080, "public": True, "probe": "/", "resources": {"cpu": 0.1}}
    cluster.tidecell("/apply", {"documents": [service]})
    eventually(lambda: cluster.tidecell("/services/site")["ready"])
    assert cluster.run(f"curl -sS http://{cluster.server}:8080/") == "hello"


def test_the_server_has_passed_its_probes_and_had_every_right_that_it_needed(cluster):
    [server] = cluster.pods("tidecell", "tidecell")
    assert [each["restartCount"] for each in server["status"]["containerStatuses"]] == [0]
    log = cluster.run("kubectl -n tidecell logs deploy/tidecell -c main")
    assert "listening on" in log
    assert "forbidden" not in log
    assert "Traceback" not in log


def test_a_job_outlives_the_servers_pod_and_loses_no_output(cluster):
    script = "echo before; until [ -e /tmp/go ]; do sleep 1; done; echo meanwhile; exit 4"
    cluster.submit("steady", script)
    cluster.writes("steady", "before")
    [pod] = cluster.pods("tidecell-jobs", "steady")
    cluster.run(f"""
        kubectl -n tidecell delete pod -l app.kubernetes.io/name=tidecell
        kubectl -n tidecell-jobs exec {pod["metadata"]["name"]} -- touch /tmp/go
    """)
    cluster.find_server()

    job = cluster.finished("steady")
    assert (job["exit_code"], job["starts"], cluster.logs("steady")) == (
        4,
        1,
        "before\nmeanwhile\n",
    )
