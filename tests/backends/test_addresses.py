from tests.harness import World, nodes
from tidecell.backends.addresses import AddressBook


def test_the_last_replica_of_a_role_keeps_its_place_in_the_list():
    world, book = World(nodes(1, gpu=4)), AddressBook()
    actors = {"replicas": 2, "on_failure": "ignore"}
    world.submit("rl", roles={"learner": {"leader": True}, "actor": actors})
    last = [a for a, launch in world.alive.items() if (launch.role, launch.replica) == ("actor", 1)]
    world.exit(last, code=1)
    (record,) = book.changed(world.core.snapshot().workloads)
    assert (len(record.replicas), book.told[record.id]["actor"][1:]) == (2, [None])
