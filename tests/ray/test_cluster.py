"""Tidecell on three real Ray nodes of four pretended GPUs. The tests share one server."""

import json
import math
import signal
import textwrap
import time
from contextlib import suppress
from zipfile import ZipFile

import pytest

from tests.contract import Contract, Host
from tests.contract_machines import OnMachines
from tests.live import PATIENCE, eventually, is_gone, need, pid_in, until_exists
from tests.notebooks import evaluated
from tests.rays import OnRay, RayCluster, need_offline
from tests.serving import fetch
from tests.slurm_site import Site
from tidecell import InputError, ServerError

TENANTS = """
{kind: Tenant, name: a, guarantee: {cell: node, count: 2}}
---
{kind: Tenant, name: b, guarantee: {cell: node}}
---
{kind: Settings, resize_cooldown: 0}
"""
WHERE = """
    @ray.remote(num_cpus=0, num_gpus=1, max_calls=0)
    def where():
        id_ = ray.get_runtime_context().get_node_id()
        [name] = [node["NodeName"] for node in ray.nodes() if node["NodeID"] == id_]
        return [name, int(ray.get_gpu_ids()[0])]

    def gpus_of(group):
        bundles = [Inside(group, index) for index in range(group.bundle_count)]
        return sorted(ray.get([where.options(scheduling_strategy=b).remote() for b in bundles]))
"""


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    need_offline()
    cluster = RayCluster()
    server = OnRay(tmp_path_factory.mktemp("ray"), cluster)
    try:
        cluster.start(resources={"ssd": 1})
        server.up()
        eventually(lambda: len(ready(server)) == 3)
        server.apply(TENANTS)
        yield server
    finally:
        server.close()
        cluster.close()


@pytest.fixture
def tidecell(_server):
    yield _server
    print(_server.printed())  # Pytest shows it if the test failed.
    _server.clear()
    assert "Traceback" not in _server.printed()


def ready(tidecell):
    return [each["name"] for each in tidecell.client.nodes() if each["state"] == "ready"]


def booked(tidecell, job):
    replicas = tidecell.client.job(job)["replicas"]
    return sorted([each["node"], gpu] for each in replicas for gpu in each["gpus"])


class TestRay(Contract, OnMachines):
    @pytest.fixture
    def host(self, tidecell):
        return Host(tidecell, everything={"gpu": 4, "tenant": "b", "borrow": False})


def test_a_real_jupyter_server_is_reached_through_port_forward_and_as_a_notebook(tidecell):
    need("jupyter-server")
    options = {"cwd": tidecell.work, "preexec_fn": lambda: signal.signal(2, signal.SIG_DFL)}
    notebook = tidecell.spawn("notebook", "--name", "lab", "--tenant", "b", "--gpu", 1, **options)
    link = notebook.stdout.readline().strip()
    base, token = link.split("/?token=")
    code = "import os; print(os.environ['TIDECELL_JOB_NAME'], 'x' * 300_000)"
    assert evaluated(base, token, code) == f"lab {'x' * 300_000}\n"
    assert fetch(f"{base}/api/kernels")[0] == 403
    assert token not in tidecell.client.logs("lab") + json.dumps(tidecell.client.job("lab"))

    port = tidecell.client.job("lab")["replicas"][0]["address"].split(":")[1]
    forward = tidecell.spawn("port-forward", "lab", f":{port}")
    base = f"http://{forward.stdout.readline().split()[2]}"
    assert evaluated(base, token, "open('kept', 'w').write('42'); print(6 * 7)") == "42\n"
    with tidecell.client.notebook("lab") as again:
        assert again.url.endswith(token)

    notebook.send_signal(signal.SIGINT)
    assert notebook.wait(PATIENCE) == 128 + signal.SIGINT
    assert tidecell.finished("lab")["state"] == "cancelled"
    tidecell.client.cp("lab", "kept", tidecell.folder / "kept")
    assert (tidecell.folder / "kept").read_text() == "42"


def test_a_command_ends_with_its_nodes_actor_and_the_job_is_then_entered_again(tidecell, tmp_path):
    tidecell.reaches(job := tidecell.submit("entered", tenant="b"), "running")
    with tidecell.client.spawn(job, f"echo $$ > {tmp_path}/pid; exec sleep 600") as process:
        pid = pid_in(tmp_path / "pid")
        tidecell.cluster.actor(process.place["node"]).kill()
        with pytest.raises(ServerError, match="its node"):
            process.wait()
    eventually(lambda: is_gone(pid))

    def enters():
        with suppress(InputError):
            return tidecell.client.exec(job, "echo again")["stdout"] == "again\n"
        return False

    eventually(enters)


def test_an_owner_calls_back_a_loan_which_later_resumes_from_its_checkpoint(tidecell):
    script = """
        cd $TIDECELL_CHECKPOINT_DIR; trap 'echo saved > model; exit 1' TERM
        echo start $TIDECELL_RESTARTS $(cat model 2>/dev/null); sleep 600 & wait
    """
    tidecell.submit("seated", tenant="a", gpu=4, replicas=2)
    tidecell.submit("borrower", script, tenant="a", gpu=4)
    tidecell.writes("borrower", "start 0")
    [lent] = tidecell.client.job("borrower")["replicas"]
    assert lent["on_loan"]

    tidecell.submit("owner", tenant="b", gpu=4)
    tidecell.reaches("owner", "running")
    assert tidecell.nodes_of("owner") == [lent["node"]]
    assert tidecell.client.job("borrower")["reason"]["code"] == "call_back"

    tidecell.client.cancel("seated")
    tidecell.writes("borrower", "start 1")
    assert tidecell.client.logs("borrower") == "start 0\nstart 1 saved\n"


@pytest.mark.parametrize(
    ("strategy", "count", "on_each_node"),
    [
        ("PACK", 6, [2, 4]),
        ("SPREAD", 6, [2, 2, 2]),
        ("STRICT_PACK", 4, [4]),
        ("STRICT_SPREAD", 3, [1, 1, 1]),
    ],
)
def test_each_strategy_places_a_job_as_ray_would(tidecell, strategy, count, on_each_node):
    command = "echo $CUDA_VISIBLE_DEVICES; exec sleep 600"
    tidecell.submit("job", command, strategy=strategy, replicas=count, gpu=1)
    eventually(lambda: tidecell.client.logs("job").count("\n") == count)
    nodes = tidecell.nodes_of("job")
    assert sorted(map(nodes.count, set(nodes))) == on_each_node
    gpus = sorted(gpu for _, gpu in booked(tidecell, "job"))
    assert sorted(map(int, tidecell.client.logs("job").split())) == gpus
    if strategy.startswith("STRICT"):
        with pytest.raises(InputError, match="never"):
            tidecell.submit("more", strategy=strategy, replicas=count + 1, gpu=1)


def test_a_custom_resource_of_rays_is_counted(tidecell):
    tidecell.submit("three", replicas=3, custom={"ssd": 1})
    tidecell.reaches("three", "running")
    assert tidecell.nodes_of("three") == ["n1", "n2", "n3"]
    tidecell.submit("fourth", custom={"ssd": 1})
    assert "ssd" in tidecell.client.why("fourth")["reason"]["message"]
    tidecell.client.cancel("three")
    tidecell.reaches("fourth", "running")


def test_the_folder_is_uploaded_but_for_what_is_ignored(tidecell, tmp_path):
    files = {"run": "#!/bin/sh\nfind . ! -type d | sort; cat data/*", ".gitignore": "*.log\n"}
    files |= {"big.log": "", "venv/pyvenv.cfg": "", "pkg/code.py": "", "../shared/row": "linked\n"}
    for name, text in files.items():
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / name).write_text(text)
    (tmp_path / "job/run").chmod(0o755)
    (tmp_path / "job/data").symlink_to(tmp_path / "shared")
    ran = tidecell.cli("run", "--", "./run", cwd=tmp_path / "job")
    assert ran.stdout.split() == ["./.gitignore", "./data", "./pkg/code.py", "./run", "linked"]
    in_place = tidecell.cli("run", "--no-upload", "--", "pwd", cwd=tmp_path / "job")
    assert in_place.stdout.strip() == str(tmp_path / "job")

    # Each node is sent it once, and keeps it for the next job.
    def copies():
        nodes = tidecell.cluster.node_folders()
        return sorted(f.stat().st_ino for each in nodes for f in each.glob(f"archives/{digest}"))

    fields = {"workdir": tmp_path / "job", "replicas": 6, "strategy": "spread"}
    tidecell.finished(tidecell.submit("many", "./run", **fields))
    [digest] = {
        each.name
        for each in (tidecell.state / "archives").iterdir()
        if "pkg/code.py" in ZipFile(each).namelist()
    }
    assert len(sent := copies()) == 3
    assert tidecell.finished(tidecell.submit("again", "./run", **fields))["state"] == "succeeded"
    assert copies() == sent
    tidecell.client.cancel(tidecell.submit("at-once", **fields))
    eventually(lambda: not [f for n in tidecell.cluster.node_folders() for f in n.glob("work/*")])


def test_a_runtime_env_is_built_by_ray(tidecell, tmp_path):
    with ZipFile(tmp_path / "extra.zip", "w") as archive:
        archive.writestr("extra/greeting.py", "WORD = 'hello'")
    stated = {"py_modules": [f"file://{tmp_path}/extra.zip"], "env_vars": {"WHOM": "Ray"}}
    script = "import os, greeting; print(greeting.WORD, os.environ['WHOM'])"
    tidecell.submit("job", ["python3", "-c", script], runtime_env=stated)
    broken = {"runtime_env": {"py_modules": [f"file://{tmp_path}/missing.zip"]}}
    tidecell.submit("broken", replicas="1..2", **broken)
    service = {"kind": "Service", "name": "web", "command": "true", "upload": False}
    began = time.monotonic()
    tidecell.apply(json.dumps(service | {"resources": {"cpu": 0.01}} | broken))
    tidecell.finished("job")
    assert tidecell.client.logs("job") == "hello Ray\n"
    assert tidecell.finished("broken")["exit_code"] == 126
    assert "missing.zip" in tidecell.client.logs("broken")
    tidecell.writes("web", "missing.zip")
    # It backs off: the second try comes at once, and later ones after 1, 2, 4 s and so on.
    tries = tidecell.client.logs("web").count("cannot prepare")
    assert tries <= 2 + math.log2(1 + time.monotonic() - began)
    tidecell.client.delete("service", "web")
    with pytest.raises(InputError, match="not a file"):
        tidecell.submit("other", runtime_env={"pip": "requirements.txt"})


def test_plain_ray_gets_nothing_and_a_driver_gets_the_very_gpus_that_were_booked(tidecell):
    tidecell.submit("first", gpu=1, replicas=3, strategy="strict_spread")
    driver = tidecell.driver(
        WHERE
        + """
    say([ray.available_resources().get(name, 0) for name in ("GPU", "CPU", "ssd")])
    bundles = [{"GPU": 1, "CPU": 1}] * 3
    grant = client.placement_group(bundles, "STRICT_SPREAD", name="group", priority="P2")
    say(gpus_of(grant.wait()))
    hear()
    """
    )
    assert driver.says() == [0, 0, 0]
    assert driver.says() == booked(tidecell, "group")
    assert tidecell.nodes_of("group") == ["n1", "n2", "n3"]

    tidecell.down(signal.SIGKILL)
    tidecell.up()
    assert [tidecell.client.job("group")[key] for key in ("state", "starts")] == ["running", 1]
    assert not any(each["outside_gpus"] for each in tidecell.client.nodes())

    driver.process.kill()
    assert tidecell.finished("group")["state"] == "cancelled"
    tidecell.submit("rest", gpu=3, cpu=3, replicas=3)
    tidecell.reaches("rest", "running")


def test_a_range_of_bundles_is_told_before_it_shrinks_and_when_it_grows(tidecell):
    driver = tidecell.driver(
        WHERE.replace("num_gpus=1", "num_gpus=4")
        + """
    def tell(what):
        return lambda group: say([what, gpus_of(group)[0][0]])

    listeners = {"on_grow": tell("grew"), "on_shrink": tell("shrinks")}
    with client.placement_group([{"GPU": 4}], up_to=3, tenant="a", name="range", **listeners):
        hear()
    say(client.job("range")["state"])
    """
    )
    assert sorted(driver.says() for _ in range(3)) == [["grew", f"n{i}"] for i in (1, 2, 3)]

    tidecell.submit("owner", tenant="b", gpu=4)
    told = driver.says()  # Its task still ran there, so it had the bundle as it was told.
    tidecell.reaches("owner", "running")
    assert told == ["shrinks", *tidecell.nodes_of("owner")]
    tidecell.client.cancel("owner")
    assert driver.says() == ["grew", told[1]]
    driver.go_on()
    assert driver.says() == "cancelled"
    assert "did not start" not in tidecell.printed()


def test_groups_share_nodes_and_come_again_if_preempted_or_removed(tidecell):
    tidecell.submit("seated", tenant="a", gpu=4, replicas=2)
    driver = tidecell.driver(
        WHERE
        + """
    import queue
    came = queue.Queue()
    fields = {"tenant": "a", "on_grow": came.put}
    bundles = [{"GPU": 1, "CPU": 0.75}] * 2
    grants = [client.placement_group(bundles, name=name, **fields) for name in ("one", "two")]
    for _ in range(2):
        came.get(), came.get()
        say([gpus_of(each.wait()) for each in grants])
        hear()
    ray.util.remove_placement_group(grants[0].group)
    say(gpus_of(came.get()))
    hear()
    for each in grants:
        each.close()
    rows = ray.util.placement_group_table().values()
    say([row["name"] for row in rows if "grant" in row["name"] and row["state"] != "REMOVED"])
    """
    )
    assert driver.says() == [booked(tidecell, "one"), booked(tidecell, "two")]
    driver.go_on()
    assert tidecell.finished(tidecell.submit("owner", "true", tenant="b", gpu=4))["starts"] == 1
    assert driver.says() == [booked(tidecell, "one"), booked(tidecell, "two")]
    driver.go_on()
    assert driver.says() == booked(tidecell, "one")
    driver.go_on()
    assert driver.says() == []
    eventually(lambda: not any(each["outside_gpus"] for each in tidecell.client.nodes()))


@pytest.fixture
def _one_commons(tidecell):
    for tenant in ("a", "b"):
        tidecell.client.delete("tenant", tenant)
    yield
    tidecell.clear()
    tidecell.apply(TENANTS)


@pytest.mark.usefixtures("_one_commons")
def test_an_unmodified_ray_program_stays_inside_what_it_was_granted(tidecell):
    (tidecell.work / "program.py").write_text(
        textwrap.dedent("""
        import os, time, ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside

        ray.init()
        while ray.cluster_resources()["GPU"] < 4:
            time.sleep(0.1)
        group = ray.util.placement_group([{"GPU": 2}] * 2, "STRICT_SPREAD")
        task = ray.remote(num_gpus=2, num_cpus=0)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        calls = [task.options(scheduling_strategy=Inside(group, i)).remote() for i in (0, 1)]
        print("gpus", *sorted(",".join(ray.get(calls)).split(",")))
        print("of", ray.cluster_resources()["GPU"], ray.cluster_resources()["CPU"])
        print("more", ray.util.placement_group([{"GPU": 1}]).wait(1))
        for count in (1, 2):
            while sum(node["Alive"] for node in ray.nodes()) != count:
                time.sleep(0.1)
            print("nodes", count)
        """)
    )
    tidecell.submit("first", gpu=2, replicas=3, strategy="strict_spread", priority="P1")
    tidecell.submit("second", gpu=2, priority="P1")
    options = ["--name", "own", "--ray", "--replicas", "1..2", "--gpu", 2, "--cpu", 1]
    tidecell.cli("run", "-d", *options, "--", "python3", "program.py", cwd=tidecell.work)
    tidecell.writes("own", "more ")
    gpus = " ".join(sorted(str(gpu) for _, gpu in booked(tidecell, "own")))

    tidecell.submit("urgent", gpu=2, priority="P0")
    tidecell.writes("own", "nodes 1")
    tidecell.client.cancel("default/urgent")
    assert tidecell.finished("own")["state"] == "succeeded", tidecell.client.logs("own")
    assert f"gpus {gpus}\nof 4.0 2.0\nmore False\n" in tidecell.client.logs("own")


def test_a_killed_server_and_a_killed_actor_adopt_what_runs(tidecell, tmp_path):
    wait = until_exists(tmp_path / "go")
    script = f"echo $$ >> {tmp_path}/pid; echo before; {wait}; echo after; exit 3"
    tidecell.submit("job", script)
    tidecell.submit("stays", f"echo $$ >> {tmp_path}/stays; exec sleep 600", gpu=1)
    tidecell.writes("job", "before")
    for node in {*tidecell.nodes_of("job"), *tidecell.nodes_of("stays")}:
        (actor := tidecell.cluster.actor(node)).kill()
        eventually(lambda: tidecell.cluster.actor(node) not in (None, actor))  # noqa: B023

    tidecell.down(signal.SIGKILL)
    (tmp_path / "go").touch()
    eventually(lambda: is_gone(pid_in(tmp_path / "pid")))
    tidecell.up()
    assert [tidecell.finished("job")[key] for key in ("exit_code", "starts")] == [3, 1]
    assert tidecell.client.logs("job") == "before\nafter\n"
    assert not is_gone(pid_in(tmp_path / "stays"))
    tidecell.client.cancel("stays")
    eventually(lambda: is_gone(pid_in(tmp_path / "stays")))


def test_a_learner_learns_where_its_actor_has_moved(tidecell):
    program = "import time, tidecell\nwhile 1: print(*tidecell.addresses('actor')); time.sleep(0.1)"
    roles = {
        "learner": {"resources": {"gpu": 4}, "leader": True, "command": ["python3", "-c", program]},
        "actor": {"resources": {"gpu": 4}},
    }
    job = tidecell.submit("rl", roles=roles)
    tidecell.reaches(job, "running")
    old = tidecell.client.job(job)["replicas"][0]
    tidecell.writes(job, old["address"])
    tidecell.client.mark(old["node"], broken=True)
    try:
        new = eventually(
            lambda: (
                (now := tidecell.client.job(job)["replicas"][0])["node"] != old["node"]
                and now["role"] == "actor"
                and now["address"]
            )
        )
        tidecell.writes(job, new)
        assert (new != old["address"], tidecell.client.job(job)["starts"]) == (True, 1)
    finally:
        tidecell.client.mark(old["node"], broken=False)


def test_a_killed_nodes_gang_resumes_elsewhere_and_the_node_may_join_again(tidecell, tmp_path):
    tidecell.client.cordon("n1")
    script = f"echo $$ > {tmp_path}/$TIDECELL_RESTARTS.$TIDECELL_REPLICA; exec sleep 600"
    tidecell.submit("gang", script, gpu=4, replicas=2)
    first = [pid_in(tmp_path / f"0.{replica}") for replica in (0, 1)]
    tidecell.client.uncordon("n1")

    tidecell.cluster.kill("n3")
    assert all(pid_in(tmp_path / f"1.{replica}") for replica in (0, 1))
    assert all(map(is_gone, first))
    assert tidecell.nodes_of("gang") == ["n1", "n2"]
    assert tidecell.client.job("gang")["failures"] == 0
    tidecell.writes("gang", "may be missing here, since n3 was lost")

    labels = {"nvidia.com/gpu.clique": "c1", "example.com/block": "b1"}
    tidecell.cluster.add("n3", resources={"ssd": 1}, labels=labels)
    tidecell.submit("later", gpu=4)
    tidecell.reaches("later", "running")
    assert tidecell.nodes_of("later") == ["n3"]

    # The labels that it came back with give its domains.
    assert [each["domains"] for each in tidecell.client.nodes() if each["rack"]] == [{"rack": "c1"}]
    tidecell.apply("{kind: Topology, levels: {block: example.com/block}}")
    [node] = (each for each in tidecell.client.nodes() if each["name"] == "n3")
    assert node["domains"] == {"block": "b1", "rack": "c1"}


@pytest.fixture
def site(tidecell, tmp_path):
    site = Site(tidecell)
    site.folder = tmp_path
    return site


def test_a_slurm_script_trains_with_torchrun_on_two_nodes(site):
    program = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        for _ in range(40):
            model.zero_grad()
            (model(torch.ones(1)) - 2.0 * dist.get_rank()).pow(2).backward()
            model.module.weight.data -= 0.25 * model.module.weight.grad
        print(f"{os.environ['TIDECELL_NODE']} learned {model.module.weight.item():.3f}")
        dist.destroy_process_group()
    """
    site.write("train.py", program)
    script = """
        #SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --account=a
        head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        srun torchrun --nnodes $SLURM_NNODES --nproc-per-node 1 --rdzv-id $SLURM_JOB_ID \\
            --rdzv-backend c10d --rdzv-endpoint $head:$((15000 + SLURM_JOB_ID)) train.py
    """
    id_ = site.sbatch(script)
    learned = dict(line.split(" learned ") for line in site.lines_of(id_) if " learned " in line)
    # Each rank alone would learn 0 or 2.
    assert list(learned.values()) == ["1.000", "1.000"]
    nodes, _, of_step = site.out(f"sacct -nP -j {id_} -o nodelist").split()
    assert site.out(["scontrol", "show", "hostnames", nodes]).split() == sorted(learned)
    assert of_step == nodes


def test_lightning_finds_its_ranks_in_a_slurm_job(site):
    program = """
        from lightning.fabric import Fabric
        fabric = Fabric(accelerator="cpu", strategy="ddp", num_nodes=2, devices=1)
        fabric.launch()
        kind = type(fabric.strategy.cluster_environment).__name__
        print("found", kind, fabric.node_rank, fabric.all_gather(fabric.global_rank).tolist())
    """
    site.write("train.py", program)
    lines = site.lines_of(site.sbatch("srun python train.py", "-N2 --ntasks-per-node=1 -A a"))
    found = sorted(line for line in lines if line.startswith("found"))
    assert found == [f"found SLURMEnvironment {rank} [0, 1]" for rank in (0, 1)]


def test_every_node_of_an_evicted_slurm_job_gets_its_signal_and_a_failure_ends_them_all(site):
    task = """
        rank=$SLURM_PROCID
        trap 'echo saved $rank; [ $rank = 0 ] || scontrol requeue $SLURM_JOB_ID' USR1
        echo up; while :; do sleep 600 & wait; done
    """
    site.write("task.sh", task)
    script = """
        [ "$SLURM_RESTART_COUNT" ] || srun bash task.sh
        last=$(scontrol show hostnames | tail -n 1)
        srun -N1 -n1 -w $last sh -c 'exit $((3 + TIDECELL_REPLICA))'
    """
    id_ = site.sbatch(script, "-N2 --gres=gpu:4 -A a --signal=USR1@100")
    site.says(id_, "up", 2)
    site.live.finished(
        site.live.submit("urgent", ["true"], gpu=4, priority="P0", tenant="a", replicas=2)
    )
    job = site.live.finished(id_)
    assert (job["exit_code"], job["starts"]) == (4, 2), site.story(id_)
    assert "saved 1" in site.output(id_)
    assert "killed" not in [each["kind"] for each in site.live.client.decisions(id_)]
