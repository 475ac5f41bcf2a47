"""`--dependency`, as a job's `after`, `after_any`, `after_failure` and `after_start`."""

import re

from tidecell.slurm.api import Api, RefusalError
from tidecell.slurm.jobs import (
    UNFINISHED,
    JobId,
    change_jobs,
    find_jobs,
    narrowed,
    own_account,
    parse_ids,
)
from tidecell.specs.errors import InputError, quote

KEYS = {
    "after": "after_start",
    "afterok": "after",
    "afterany": "after_any",
    "afternotok": "after_failure",
}

BY_INDEX = "aftercorr"

_UNSUPPORTED = ("afterburstbuffer", "expand")


def dependencies_of(text: str, name: str, api: Api, is_array: bool = False) -> dict[str, list[str]]:
    """For a job of that name. An array's also has BY_INDEX, with ids for `pair_by_index`."""
    if "?" in text:
        raise InputError("a choice (?) in --dependency is not supported by Tidecell")
    if re.search(r"\+0*[1-9]", text):
        raise InputError("a time (+) in --dependency is not supported by Tidecell")
    text = re.sub(r"\+0+", "", text)
    found: dict[str, list[str]] = {}
    kind = "afterany"  # An id alone goes with the kind before it.
    for term in filter(None, text.replace(" ", "").split(",")):
        words = term.split(":")
        if words[0].lower() == "singleton":
            own = narrowed(find_jobs(api, users=[own_account()], state=UNFINISHED), name=[name])
            found.setdefault("after_any", []).extend(str(job["id"]) for job in own)
            continue
        kind = kind if term[0].isdecimal() else words.pop(0).lower()
        if kind in _UNSUPPORTED:
            raise InputError(
                f"--dependency={kind} is not supported by Tidecell, which has after, afterok, "
                "afterany, afternotok, aftercorr and singleton"
            )
        if kind not in (*KEYS, BY_INDEX) or not all(words or [""]):
            raise InputError(f"Job dependency problem: {quote(term)} is not such as afterok:12:13")
        for id_ in parse_ids(words):
            references = _references(id_, api)
            if kind == BY_INDEX and is_array and id_.indexes is None:
                found.setdefault(BY_INDEX, []).append(str(id_.number))
            else:
                found.setdefault(KEYS.get(kind, "after"), []).extend(references)
    return found


def pair_by_index(api: Api, array: int, earlier: list[str], after: list[str]) -> None:
    """Make each job of a held array wait, besides `after`, for its index in the earlier arrays."""
    others = [
        {job["array_index"]: str(job["id"]) for job in find_jobs(api, [JobId(int(number))])}
        for number in earlier
    ]
    for job in find_jobs(api, [JobId(array)]):
        index, needed = job["array_index"], list(after)
        for each in others:
            needed += [each[index]] if index in each else each.values()
        try:
            change_jobs(api, "update", [job], changes={"after": needed})
        except RefusalError as error:
            if error.code != "dependency_failed":
                raise InputError(f"job {array} is left held, since {error}") from None
            change_jobs(api, "cancel", [job])


def _references(id_: JobId, api: Api) -> list[str]:
    """A whole array goes by its name, since it has failed if any of its jobs has."""
    first = api.get("/job-summaries", id=id_.number, limit=1)["items"]
    if first and id_.indexes is None:
        [job] = first
        is_array = job["array_id"] == id_.number
        return [f"{job['tenant']}/{job['array']}" if is_array else str(id_.number)]
    if not (jobs := find_jobs(api, [id_])):
        raise InputError(f"Job dependency problem: there is no job {id_.number}")
    return [str(job["id"]) for job in jobs]
