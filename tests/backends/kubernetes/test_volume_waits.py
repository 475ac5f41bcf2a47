"""A gang's pods are told which claim they wait for, at a cost that follows the changes."""

from tidecell.backends.kubernetes.volumes.waits import VolumeWaits


def test_only_changed_claims_are_looked_at_and_only_their_pods_are_told():
    progress, asked = {claim: f"{claim} waits" for claim in ("a1", "a2", "b")}, []

    def progress_of(claim):
        asked.append(claim)
        return progress.get(claim)

    def after(claim, now):
        progress[claim] = now
        asked.clear()
        waits.changed(claim)
        return waits.news()

    waits = VolumeWaits({"a": ["a1", "a2"], "b": ["b"], "none": []}, progress, progress_of)
    assert waits.news() == {"a": "a1 waits", "b": "b waits", "none": "a1 waits"}
    asked.clear()
    assert (waits.news(), asked) == ({}, [])
    assert (after("b", "b waits"), asked) == ({}, ["b"])
    assert (after("b", "b is further"), asked) == ({"b": "b is further"}, ["b"])
    assert after("a1", None) == {"a": "a2 waits", "none": "a2 waits"}
    assert after("a1", None) == {}
    assert after("b", None) == {"b": "a2 waits"}
    assert after("a2", None) == {}
