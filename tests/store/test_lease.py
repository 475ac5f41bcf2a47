import pytest

from tests.postgresql import Line
from tidecell.messages.events import Notice
from tidecell.messages.reasons import Reason
from tidecell.specs import InputError
from tidecell.store import Commit, DeposedError, Store, StoreError, postgresql_at
from tidecell.store.events import write_events


@pytest.fixture
def url(postgresql):
    return postgresql.new_database()


@pytest.fixture
def engines(url):
    engines = [postgresql_at(url) for _ in range(2)]
    yield engines
    for each in engines:
        each.dispose()


def takes(store, seat):
    return store.lease.take(store.lease.look()[0], "host", seat)


def saying(code):
    return Commit(events=[Notice(0.0, Reason(code, ""))])


def said(store):
    return [notice.reason.code for _, notice in store.story(None, 0, 9)]


def move_renewal(engine, seconds):
    with engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE lease SET renewed_at = renewed_at + {seconds}")


@pytest.mark.parametrize("seconds", [-60, 60])
def test_a_lease_is_taken_only_once_it_is_over_and_then_fences_its_last_holder(engines, seconds):
    old, new = map(Store, engines)
    assert takes(old, "one")
    assert not takes(new, "other")
    old.commit(saying("before"))
    with pytest.raises(DeposedError):
        new.commit(saying("too early"))

    move_renewal(engines[0], seconds)
    assert takes(new, "other")
    for deed in (lambda: old.commit(saying("late")), old.lease.renew, old.lease.give_up):
        with pytest.raises(DeposedError):
            deed()
    new.commit(saying("after"))
    assert said(new) == ["before", "after"]


def test_a_renewal_after_the_standby_has_looked_keeps_the_lease(engines):
    old, new = map(Store, engines)
    takes(old, "one")
    move_renewal(engines[0], -60)
    seen, is_over = new.lease.look()
    old.lease.renew()
    assert is_over
    assert not new.lease.take(seen, "host", "other")
    old.lease.give_up()
    assert takes(new, "other")


def test_a_leader_that_froze_in_a_commit_neither_finishes_it_nor_keeps_the_standby_out(engines):
    old, new = map(Store, engines)
    takes(old, "one")
    with engines[0].connect() as frozen:
        old.lease.fence(frozen)
        write_events(frozen, saying("late").events)
        old.lease.renew()
        move_renewal(engines[1], -60)
        assert takes(new, "other")
        with pytest.raises(Exception, match=r"terminating|closed"):
            frozen.commit()
    assert said(new) == []


def test_a_commit_whose_answer_is_lost_says_that_it_may_have_been_stored(postgresql, url):
    line = Line(postgresql, url)
    store = Store(postgresql_at(line.url))
    line.cuts_after = b"COMMIT\0"
    with pytest.raises(StoreError) as failure:
        store.commit(saying("unsure"))
    assert failure.value.may_have_stored
    assert said(store) == ["unsure"]
    line.close()
    with pytest.raises(StoreError) as failure:
        store.commit(saying("refused"))
    assert not failure.value.may_have_stored


@pytest.mark.parametrize(
    "address",
    [
        "hunter2",
        "mysql://u:hunter2@127.0.0.1/d",
        "postgresql://u:hunter2/d",
        "postgres://u:a@hunter2@/d",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(address):
    with pytest.raises(InputError, match="must be postgresql://") as failure:
        postgresql_at(address)
    assert "hunter2" not in str(failure.value)
