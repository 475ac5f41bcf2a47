"""Random histories that once broke a property, with all that is not needed left out."""

from tests import test_properties


def test_a_job_starts_beside_a_booking_that_only_the_held_cells_would_break():
    state = test_properties.Histories()
    state.build(
        homes=("a/y", "a/x"),
        declared=[],
        ceiling=1,
        big=4,
        small=2,
        lending=True,
        prompt_exits=False,
    )
    state.sweep(
        array="3%1",
        fields={"priority": "P0"},
        size={"roles": {"learner": {"resources": {"gpu": 3}}, "actor": {"replicas": "0..2"}}},
    )
    state.deploy(fields={"replicas": "2", "reserve": 3, "name": "bots", "gpu": 2})
    state.deploy(fields={"capacity": 100, "name": "chat", "gpu": 1})
    state.sweep(
        array="4%2",
        fields={"strategy": "spread", "priority": "P1"},
        size={
            "roles": {
                "actor": {"resources": {"gpu": 3}, "replicas": "1..4"},
                "learner": {"resources": {"gpu": 4}},
            }
        },
    )
    state.deploy(fields={"grace": "10m", "name": "chat", "gpu": 1})
    state.sweep(array="4%2", fields={}, size={"resources": {"gpu": 1}})
    state.sweep(
        array="3%1",
        fields={},
        size={
            "roles": {
                "actor": {"replicas": "2", "resources": {"cpu": 1, "gpu": 8, "gpu_model": "H"}},
                "learner": {},
            }
        },
    )
    state.submit(
        after=None,
        jobs=[
            ({}, {"resources": {"gpu": 8}}, 2),
            ({"priority": "P0", "within": "numa"}, {}, 1),
            ({}, {}, 2),
        ],
    )
    state.deploy(fields={"gpu": 1, "tier": "gold", "slo": {"p99": 0.01}, "name": "chat"})
    state.submit(
        after=None, jobs=[({"priority": "P1"}, {"resources": {"gpu": 1}, "replicas": "3"}, 2)]
    )
    state.nothing_that_could_start_is_left_waiting()
