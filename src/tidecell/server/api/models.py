"""The bodies of the API's requests and answers. Times are seconds since the epoch."""

import json
import os
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, model_validator

from tidecell.messages.reasons import Blocker, Reason
from tidecell.messages.states import Outcome, Phase, State
from tidecell.specs import Document, Job
from tidecell.specs.base import Spec
from tidecell.specs.fields import Count, Seconds
from tidecell.specs.ray import LONGEST_INVITATION

T = TypeVar("T")


def _fit_for_a_process(environment: dict[str, str]) -> dict[str, str]:
    names, values = "".join(environment), "".join(environment.values())
    # All are checked at once, since every submission has dozens.
    if "" in environment or _is_unfit(names, values):
        name = next(k for k, value in environment.items() if not k or _is_unfit(k, value))
        raise ValueError(f"variable {name!r} cannot be given to a process")
    return environment


def _is_unfit(name: str, value: str) -> bool:
    return "=" in name or b"\0" in os.fsencode(name + value)


class RequestBody(Spec):
    """The base of every request, which refuses unknown keys."""

    @model_validator(mode="before")
    @classmethod
    def _check_text(cls, data: Any) -> Any:
        """JSON can spell what UTF-8 cannot, and that would fail the commit of a whole batch."""
        if isinstance(data, dict):
            try:
                json.dumps(data | {"environment": None}, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise ValueError("some of its text is not valid UTF-8") from None
        return data


class Submitting(RequestBody):
    """The base of a request that may start processes."""

    environment: Annotated[dict[str, str], AfterValidator(_fit_for_a_process)] | None = Field(
        None, description="The submitter's variables. A job's own `env` goes on top."
    )
    dry_run: bool = False


class SubmitRequest(Submitting):
    """A job to submit."""

    job: Job


class ApplyRequest(Submitting):
    """Documents to apply: all of them, or none."""

    documents: list[Document]


class HealthRequest(RequestBody):
    """Marks a node, or some of its GPUs, as broken or mended."""

    broken: bool
    gpus: tuple[Count, ...] = Field((), description="None of them means the whole node.")


class InvitationRequest(RequestBody):
    """A line to make, with which machines join."""

    expires: Annotated[Seconds, Field(gt=0, le=LONGEST_INVITATION)] = Field(
        3600.0, description="From now, and at most 30 days."
    )


class Invitation(BaseModel):
    """What `tidecell join` takes."""

    url: str = Field(description="Whoever has it can run anything on every machine.")
    expires_at: float


class Removal(BaseModel):
    """A machine that has left."""

    name: str


class Page(BaseModel, Generic[T]):
    """Part of a list, and where the next part begins."""

    items: list[T]
    next: int | None = Field(description="The `cursor` of the next page, if there is one.")


class Problem(BaseModel):
    """An error, with a code that programs can rely on."""

    code: str
    message: str
    facts: dict[str, int | float | str] = {}
    subject: tuple[str, ...] | None = Field(None, description="The kind and name at fault.")


class ServerStatus(BaseModel):
    """The server's version and back end, and whether evictions are paused."""

    version: str
    backend: str
    paused: bool
    takes_archives: bool = Field(description="A workdir must be uploaded, for nodes to have it.")


class ReplicaView(BaseModel):
    """Where one replica runs."""

    role: str
    replica: int
    node: str
    gpus: list[int]
    phase: Phase
    on_loan: bool
    address: str | None = Field(description="HOST:PORT, or a bundle's PLACEMENT_GROUP:INDEX.")


class Usage(BaseModel):
    """Of one resource by all of a workload's replicas, in GPUs, CPUs or bytes."""

    resource: str = Field(description="`gpu`, `gpu_memory`, `cpu` or `memory`.")
    requested: float
    used: float | None = Field(description="Now if it runs, else the mean. None if unmeasured.")


class JobView(BaseModel):
    """A job as lists show it."""

    id: int
    name: str
    tenant: str
    owner: str | None = Field(description="Who submitted it, if that was a user.")
    state: State
    priority: str
    pool: str
    array: str | None
    array_index: int | None
    after: list[int] = Field(description="The jobs that it still waits for.")
    held: bool = Field(description="Whether it stays out of the queue until it is released.")
    gpu: float = Field(description="The GPUs that it has now.")
    replicas: list[ReplicaView]
    outcome: Outcome | None
    exit_code: int | None
    reason: Reason | None = Field(description="Why it last stopped, shrank or finished.")
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    run_time: float
    starts: int
    evictions: int
    failures: int
    usage: list[Usage] | None = Field(None, description="Only in a list that asks for it.")


class JobDetail(JobView):
    """A job with its whole document."""

    spec: Job = Field(description="As submitted, with the values of `env` hidden.")
    checkpoint_dir: str
    loan_grace: float | None = Field(description="Its grace on loan, if that is shorter.")
    resumable: bool = Field(description="Whether it may be stopped for fairness or to defragment.")
    resumable_because: str = Field(description="Why it counts as resumable, or does not.")
    goodput: float | None = Field(
        description="The share of its time not waiting, starting or lost."
    )


class Why(BaseModel):
    """Why a workload waits or last stopped, and what would help."""

    id: int
    name: str
    tenant: str
    state: State | Literal["idle"]
    reason: Reason
    blockers: list[Blocker]
    remedy: Reason | None
    estimated_start: float | None
    last_stop: Reason | None


class DecisionView(BaseModel):
    """One step in a workload's story, or a notice about the cluster."""

    id: int | None = Field(description="Its number, unless it is only part of a dry run.")
    time: float
    kind: str
    workload: int | None = Field(description="The id of the job or service that it is about.")
    tenant: str | None = Field(description="That workload's. Another tenant's has neither.")
    message: str
    reason: Reason | None
    outcome: Outcome | None
    loans: int


class OutputView(BaseModel):
    """Some output of one replica."""

    role: str
    replica: int
    stream: str
    data: str = Field(description="Base64, since output need not be text.")
    gap: bool = Field(description="Output is missing here, and `data` is a line that says why.")


class LogPage(BaseModel):
    """A stretch of a log, and where to read on from."""

    items: list[OutputView]
    start: int = Field(description="Where it was read from. Only 0 is the start of the log.")
    next: int = Field(description="The `cursor` from which to read on.")
    more: bool = Field(description="There is more to read already.")
    complete: bool = Field(description="The job has finished, and nothing more will come.")


class Receipt(BaseModel):
    """What applying one document did."""

    kind: str
    name: str
    result: Literal["created", "changed", "unchanged", "deleted"]
    tenant: str | None = None
    id: int | None = Field(None, description="A workload's id. An array's follow its first.")
    count: int = 1


class Change(BaseModel):
    """What a request did or, in a dry run, would do."""

    documents: list[Receipt]
    warnings: list[Reason] = Field([], description="The alerts that it raised, and other cautions.")
    dry_run: bool = False
    plan: list[DecisionView] = Field(
        [], description="In a dry run: what would start, move and stop."
    )
    waits: list[Why] = Field([], description="In a dry run: why the first new jobs would wait.")


class Assessment(BaseModel):
    """Whether a request would start now, and whom it would displace."""

    fits: bool
    reason: Reason | None = Field(None, description="Why not.")
    plan: list[DecisionView] = Field([], description="Who would be affected, if it began now.")


class Affected(BaseModel):
    """The jobs that a request acted on."""

    jobs: list[int]


class ArchiveView(BaseModel):
    """Whether the server has an uploaded folder."""

    digest: str
    present: bool
