import pytest

from tidecell.specs import Service


@pytest.mark.parametrize(
    ("fields", "probe", "signal"),
    [
        ({}, "tcp", "requests"),
        ({"protocol": "gRPC"}, "grpc", "requests"),
        ({"protocol": "tcp"}, "tcp", "in_flight"),
        ({"protocol": "udp"}, "udp", "in_flight"),
        ({"protocol": "udp", "probe": "tcp", "scale_on": "cpu"}, "tcp", "cpu"),
    ],
)
def test_each_protocol_has_its_own_defaults(fields, probe, signal):
    service = Service(name="match", command="serve", **fields)
    assert (service.probe, service.scale_on) == (probe, signal)
    assert Service.model_validate_json(service.model_dump_json()) == service


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"protocol": "udp", "sticky": "Match"}, "udp has none"),
        ({"gateway": False, "sticky": "Match"}, "needs gateway: true"),
        ({"sticky": "a b"}, "a header's name"),
        ({"protocol": "grpc", "max_body": "1Mi"}, "max_body is for http"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Service(name="match", command="serve", **fields)
