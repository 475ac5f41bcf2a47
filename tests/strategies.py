"""The random hardware, tenants, jobs and services that histories are made of."""

from hypothesis import strategies as st

from tests.harness import NodeType, Tenant

TYPES = [
    NodeType(
        name="big",
        cpu=32,
        memory="64Gi",
        gpu=8,
        gpu_model="H",
        gpu_memory="16Gi",
        levels={"switch": 2, "numa": [[0, 1, 4, 5], [2, 3, 6, 7]]},
        custom={"ssd": 2},
    ),
    NodeType(name="small", cpu=8, memory="16Gi", gpu=2, gpu_model="T", gpu_memory="8Gi"),
    NodeType(name="plain", cpu=8, memory="16Gi"),
]
CELL_GPUS = {
    ("big", "gpu"): 1,
    ("big", "switch"): 2,
    ("big", "numa"): 4,
    ("big", "node"): 8,
    ("small", "gpu"): 1,
    ("small", "node"): 2,
}
TENANTS = ["a", "a/x", "a/y", "b", "c"]
picks = st.integers(0, 1000)


def sometimes(strategy, default=None):
    return st.integers(0, 4).flatmap(lambda n: st.just(default) if n < 4 else strategy)


def stated(**strategies):
    drop_unset = lambda fields: {k: v for k, v in fields.items() if v is not None}  # noqa: E731
    return st.fixed_dictionaries(strategies).map(drop_unset)


cells = st.sampled_from([*CELL_GPUS, ("big", "rack"), ("plain", "node")])
guarantees = st.lists(
    st.builds(lambda c, n: {"type": c[0], "cell": c[1], "count": n}, cells, st.integers(1, 2)),
    max_size=2,
)
tenants = stated(
    name=st.sampled_from(TENANTS),
    guarantee=guarantees,
    pinned=sometimes(sometimes(st.sampled_from(["big0", "small0"]))),
    weight=sometimes(st.sampled_from([0, 2, 1e9])),
    limit=sometimes(st.builds(dict, gpu=st.integers(2, 16))),
).map(Tenant.model_validate)
resources = stated(
    gpu=st.sampled_from([1, 1, 2, 4, 8, 3, 0, 0.5, 0.3]),
    cpu=sometimes(st.sampled_from([0, 1, 6, 20])),
    gpu_model=sometimes(st.sampled_from("HT")),
    custom=sometimes(sometimes(st.just({"ssd": 1}))),
)
replicas = st.sampled_from(["1", "1", "1", "2", "3", "1..3", "2..6"])
policies = st.sampled_from(["replace", "restart", "ignore"])
roles = st.fixed_dictionaries(
    {
        "learner": stated(
            resources=resources, leader=st.booleans(), on_failure=sometimes(policies)
        ),
        "actor": stated(
            resources=resources,
            replicas=st.sampled_from(["2", "0..2", "1..4"]),
            on_failure=st.none() | policies,
        ),
    }
)
options = stated(
    tenant=st.sampled_from(TENANTS),
    priority=st.sampled_from(["P2", "P2", "P2", "P3", "P1", "P0"]),
    strategy=sometimes(st.sampled_from(["spread", "strict_spread", "strict_pack"])),
    within=sometimes(st.sampled_from(["rack", "node", "numa"])),
    selector=sometimes(sometimes(st.just({"zone": "0"}))),
    datasets=sometimes(sometimes(st.just("replays"))),
    borrow=sometimes(st.booleans()),
    resumable=st.sampled_from([True, True, True, None, False]),
    grace=sometimes(st.just("10m")),
    time_limit=sometimes(st.sampled_from([100, 3000])),
    max_wait=sometimes(sometimes(st.sampled_from([0, 1000]))),
    deadline=sometimes(st.just(600)),
    retries=sometimes(st.just(1)),
    online=sometimes(sometimes(st.just(True))),
).filter(lambda o: o.get("strategy") != "strict_spread" or o.get("within") in (None, "rack"))
sizes = st.one_of(*[stated(resources=resources, replicas=replicas)] * 4, stated(roles=roles))
changes = st.lists(
    st.one_of(
        st.builds(dict, priority=st.sampled_from(["P0", "P1", "P2", "P3"])),
        st.builds(dict, replicas=replicas),
        st.builds(dict, time_limit=st.sampled_from([None, 100, 3000, 50_000])),
        st.sampled_from(
            [
                *({"gpu": gpu} for gpu in (0.5, 1, 4)),
                *({"within": level} for level in (None, "rack")),
                *({key: flag} for key in ("borrow", "resumable") for flag in (True, False)),
                *({"max_wait": 1000}, {"deadline": 60}, {"array_limit": 3}, {"array_limit": 1}),
            ]
        ),
    ),
    min_size=1,
    max_size=2,
).map(lambda parts: {key: value for part in parts for key, value in part.items()})
SERVICES = ["bots", "chat"]
services = stated(
    name=st.sampled_from(SERVICES),
    tier=st.sampled_from(["gold", "silver", "bronze"]),
    gpu=st.sampled_from([1, 1, 2, 0.5, 0]),
    replicas=st.sampled_from(["1..8", "0..4", "2"]),
    version=st.sampled_from(["v1", "v1", "v2", "mute"]),
    capacity=st.just(100),
    slo=st.just({"p99": 0.01}),
    warmup=sometimes(st.just(60)),
    reserve=sometimes(st.just(3)),
    strategy=sometimes(st.sampled_from(["spread", "strict_spread"])),
    borrow=sometimes(st.booleans()),
    grace=sometimes(st.just("10m")),
    sessions=sometimes(st.sampled_from([{"per_replica": 2}, {"max_length": 30, "spare": 0}])),
    rollout=sometimes(st.sampled_from([{"canary": 0.2}, {"unavailable": 1}])),
)
