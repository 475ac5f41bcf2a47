"""The parts of a pod that say how it spreads and what it prefers."""

from tests.kubernetes.objects import selecting

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def spread(app, key, when="DoNotSchedule", **fields):
    constraint = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": when}
    return {"topologySpreadConstraints": [constraint | {"labelSelector": selecting(app)} | fields]}


def prefers_near(app, key, weight=100):
    term = {"labelSelector": selecting(app), "topologyKey": key}
    return {"podAffinity": {PREFERRED: [{"weight": weight, "podAffinityTerm": term}]}}


def prefers_away_from(app, key, weight=100):
    return {"podAntiAffinity": prefers_near(app, key, weight)["podAffinity"]}


def prefers_nodes(key, *values, weight=100):
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
    return {"nodeAffinity": {PREFERRED: [{"weight": weight, "preference": term}]}}
