from tests.backends.kubernetes.listed import Listed
from tests.kubernetes.objects import pod


def test_one_odd_object_or_listener_holds_up_no_other(caplog):
    listed, heard = Listed(), []
    listed.cache.pods.listeners += [
        lambda _, new: 1 / (new.metadata.name != "trips"),
        lambda _, new: heard.append(new.metadata.name),
    ]
    listed.show(pod("unreadable", hostNetwork="perhaps"), pod("trips"), pod("plain"))
    assert heard == ["trips", "plain"]
    assert "cannot read default/unreadable" in caplog.text
    assert "cannot follow default/trips" in caplog.text
