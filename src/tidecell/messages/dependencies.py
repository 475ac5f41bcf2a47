"""What a job needs of those that it runs after."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tidecell.messages.reasons import Reason

Ended = Mapping[int, bool]  # Whether each of some finished jobs succeeded, by id.


@dataclass(slots=True, frozen=True)
class Expectations:
    """How the jobs that one runs after are to end, if they need not all succeed."""

    may_fail: tuple[int, ...] = ()
    must_fail: tuple[tuple[int, ...], ...] = ()  # At least one job of each of these.
    need_only_start: tuple[int, ...] = ()  # These are in `may_fail` too.


class Awaited(NamedTuple):
    """The jobs that one runs after. It starts once none of them is left."""

    after: tuple[int, ...] = ()
    expects: Expectations | None = None

    @classmethod
    def of(cls, needs: Iterable[tuple[str, Iterable[int]]]) -> "Awaited":
        """From each key of a job, such as `after_any`, with the jobs that one name there means."""
        named = [(key, tuple(ids)) for key, ids in needs]
        after = tuple(dict.fromkeys(id_ for _, ids in named for id_ in ids))
        if all(key == "after" for key, _ in named):
            return cls(after)
        must_succeed = {id_ for key, ids in named if key == "after" for id_ in ids}
        may_fail = tuple(id_ for id_ in after if id_ not in must_succeed)
        must_fail = tuple(ids for key, ids in named if key == "after_failure")
        must_end = {id_ for key, ids in named if key != "after_start" for id_ in ids}
        need_only_start = tuple(id_ for id_ in after if id_ not in must_end)
        return cls(after, Expectations(may_fail, must_fail, need_only_start))

    def ruled_out_by(self, ended: Ended) -> int | None:
        """A job whose end means that this one can never start."""
        expects = self.expects or Expectations()
        failed = {id_ for id_, has_succeeded in ended.items() if not has_succeeded}
        if failed and (fatal := failed.intersection(self.after).difference(expects.may_fail)):
            return min(fatal)
        return next((ids[-1] for ids in expects.must_fail if all(map(ended.get, ids))), None)

    def without(self, ended: Ended) -> "Awaited":
        """What is left to wait for, if those have not ruled it out."""
        after = tuple([id_ for id_ in self.after if id_ not in ended])
        if not (after and self.expects):
            return Awaited(after)
        unmet = (ids for ids in self.expects.must_fail if all(ended.get(i, True) for i in ids))
        return Awaited(
            after,
            Expectations(
                tuple(id_ for id_ in self.expects.may_fail if id_ not in ended),
                tuple(tuple(id_ for id_ in ids if id_ not in ended) for ids in unmet),
                tuple(id_ for id_ in self.expects.need_only_start if id_ not in ended),
            ),
        )


def ruled_out(name: str, id_: int, has_succeeded: bool) -> Reason:
    """Why a job is cancelled, given the job that ruled it out."""
    if has_succeeded:
        message = f"it runs only after a failure of {name}, which succeeded"
    else:
        message = f"it runs after {name}, which did not succeed"
    return Reason("dependency_failed", message, {"job": id_})
