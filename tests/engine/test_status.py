from tests.harness import World, nodes, owns


def test_idle_guarantees_share_the_credit_for_loans():
    world = World(nodes(4, 4), owns("a", 1), owns("org/b", 1), owns("org/c", 2))
    world.submit("big", tenant="a", gpu=4, replicas="1..2")
    world.submit("small", tenant="org/b", gpu=2)
    figures = {
        t.name: (t.gpu_seated, t.gpu_borrowed, t.gpu_lent)
        for t in world.core.tenants(with_root=True)
    }
    assert figures == {
        "": (6, 4, 4),
        "a": (4, 4, 0),
        "org": (2, 0, 4),
        "org/b": (2, 0, 0.8),
        "org/c": (0, 0, 3.2),
    }


def test_the_layout_shows_what_is_held_for_the_first_in_the_queue():
    world = World(nodes(1, 4))
    world.submit("small", gpu=1)
    world.submit("whole", gpu=4)
    [(node, occupants)] = world.core.layout()
    assert [(each.name, each.kind, len(each.gpus)) for each in occupants] == [
        ("small", "seat", 1),
        ("whole", "held", 3),
    ]
    assert sorted(gpu for each in occupants for gpu in each.gpus) == [0, 1, 2, 3]
    assert (node.gpu_held, [each.name for each in world.core.waiters()]) == (3, ["whole"])
