import pytest

from tests.backends.kubernetes.listed import decoded
from tests.kubernetes.objects import HOST, RACK, away_from, near
from tidecell.backends.kubernetes.placement.constraints import (
    candidates_of,
    clash,
    constraints_of,
    layout_of,
    tightened,
)
from tidecell.messages.reasons import RefusedError


def ports(host_network=False, **port):
    main = {"ports": [{"containerPort": 80} | port]}
    return constraints_of(decoded(main=main, hostNetwork=host_network)).ports


def layout(count=2, stated=None, **fields):
    def selects(term, pod):
        return term.selects(pod, {})

    [role] = candidates_of([(decoded("gang", **fields), None)], selects)
    return tightened(stated or {}, layout_of([(role, count)], selects, lambda _: False))


def test_host_ports_clash_by_protocol_and_address():
    assert not clash(ports(), ports())
    assert clash(ports(host_network=True), ports(hostPort=80, hostIP="10.0.0.1"))
    assert not clash(ports(hostPort=80), ports(hostPort=80, protocol="UDP"))
    assert not clash(ports(hostPort=80, hostIP="10.0.0.2"), ports(hostPort=80, hostIP="10.0.0.1"))


def test_a_gangs_own_constraints_become_its_layout():
    assert layout(affinity=away_from("gang", HOST)) == {"strategy": "strict_spread"}
    assert layout(1, affinity=away_from("gang", "zone")) == {}
    assert layout(affinity=near("other", "zone")) == {}
    assert layout(stated={"within": "numa"}, affinity=near("gang", RACK)) == {"within": "numa"}
    with pytest.raises(RefusedError, match="both share a node and keep apart"):
        layout(affinity=near("gang", HOST) | away_from("gang", HOST))
