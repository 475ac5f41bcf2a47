"""Ray's own programs, inside what Tidecell grants them."""

import signal
import textwrap

import pytest

from tests.live import eventually
from tests.ray.cluster.bookings import TENANTS, booked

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
