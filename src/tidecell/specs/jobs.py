"""The document that describes offline work."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from tidecell.specs import base
from tidecell.specs.containers import FromSecret, Image, PodTemplate, PullSecrets, Runtime, Volumes
from tidecell.specs.errors import quote
from tidecell.specs.fields import Amount, Count, Rate, Seconds, Size, Span
from tidecell.specs.hardware import Custom
from tidecell.specs.notices.wishes import Notify
from tidecell.specs.quantities import Range
from tidecell.specs.ray import Digest, Driver, RuntimeEnv
from tidecell.specs.reading import arrays

MAX_REPLICAS = 100_000
MAX_ROLES = 32
MAIN_ROLE = "main"
DEFAULT_GRACE = 30.0
MAX_ANNOTATIONS = 16_384  # Characters in all, since lists carry them.
DEPENDENCY_KEYS = ("after", "after_any", "after_failure", "after_start")

_ALL = slice(None)
_NO_MINIMUM = "a job needs a minimum of at least 1 replica"
_SIZE = re.compile(r"[Cc]([0-9]{1,6})-([0-9]{1,6})(?:-([0-9]{1,9}))?")
_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.run")

OnFailure = Literal["replace", "restart", "ignore"]
WarningSignal = Literal["USR1", "USR2", "TERM"]
Strategy = Literal["pack", "spread", "strict_pack", "strict_spread"]


def _whole_or_fraction(gpu: float) -> float:
    if gpu > 1 and gpu % 1:
        raise ValueError(f"{gpu:g} is neither a whole number of GPUs nor a fraction below 1")
    return gpu


def _replica_counts(counts: Range) -> Range:
    if not 0 < counts.high <= MAX_REPLICAS:
        raise ValueError(f"there must be from 1 to {MAX_REPLICAS:,} replicas")
    return counts


def _variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f"{quote(name)} cannot name an environment variable")
    return name


def _as_signal(name: object) -> object:
    return name.upper().removeprefix("SIG") if isinstance(name, str) else name


def _few_enough(annotations: dict[str, str]) -> dict[str, str]:
    if sum(len(key) + len(value) for key, value in annotations.items()) > MAX_ANNOTATIONS:
        raise ValueError(f"they have over {MAX_ANNOTATIONS:,} characters")
    return annotations


def size_named(name: str) -> dict[str, str] | None:
    """`C4-8-100` is 4 CPUs, 8Gi of memory and 100Gi of disk."""
    if not (match := _SIZE.fullmatch(name)):
        return None
    return {"cpu": match[1], "memory": f"{match[2]}Gi", "disk": f"{match[3] or 0}Gi"}


class FromFile(base.Spec):
    """A variable's value, read from a file on the node when a replica starts."""

    file: base.Text


def _source_of(value: object) -> str:
    """So that a fault is told of the form that was meant."""
    if not isinstance(value, dict | base.Spec):
        return "as_text"
    return "from_secret" if dict(value).keys() & {"secret", "key"} else "from_file"


_Value = Annotated[
    Annotated[base.Text, Tag("as_text")]
    | Annotated[FromFile, Tag("from_file")]
    | Annotated[FromSecret, Tag("from_secret")],
    Discriminator(_source_of),
]
_References = Annotated[tuple[str, ...], BeforeValidator(base.as_list)]
Replicas = Annotated[Span, AfterValidator(_replica_counts)]
Environment = dict[Annotated[base.Text, AfterValidator(_variable_name)], _Value]


class Resources(base.Spec):
    """What one replica needs. What is left out follows from its GPUs."""

    gpu: Annotated[Amount, AfterValidator(_whole_or_fraction)] = 0.0
    gpu_model: Annotated[str, BeforeValidator(base.joined_by("|"))] = ""
    gpu_memory: Size | None = None
    cpu: Amount | None = None
    memory: Size | None = None
    disk: Size = 0
    bandwidth: Rate = 0
    custom: Custom = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_size(cls, data: object) -> object:
        if isinstance(data, str) and not size_named(data):
            raise ValueError(f"{quote(data)} is neither a mapping nor a size such as C4-8-100")
        return size_named(data) if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_gpu_memory(self) -> Self:
        if self.gpu_memory and not self.gpu:
            raise ValueError("gpu_memory needs a share of a GPU too, such as gpu: 0.5")
        return self


class Role(base.Spec):
    """One group of a job's replicas. With no `command` it runs the job's."""

    command: base.Command | None = None
    replicas: Replicas = Range(1, 1)
    resources: Resources = Resources()
    env: Environment = Field(default_factory=dict)
    leader: bool = False
    on_failure: Annotated[OnFailure, BeforeValidator(base.as_word)] | None = None
    image: Image | None = None
    pod: PodTemplate = Field(default_factory=dict)


class Job(base.Spec):
    """Work that runs until it finishes."""

    kind: Literal["Job"] = "Job"
    name: base.Name
    tenant: base.TenantName = base.DEFAULT_TENANT
    priority: base.Priority = "P2"
    pool: base.Name | None = None
    command: base.Command | None = None
    workdir: base.Text | None = None
    env: Environment = Field(default_factory=dict)
    replicas: Replicas = Range(1, 1)
    resources: Resources = Resources()
    roles: Annotated[dict[base.Name, Role], Field(max_length=MAX_ROLES)] = Field(
        default_factory=dict
    )
    strategy: Annotated[Strategy, BeforeValidator(base.as_word)] = "pack"
    within: base.Name | None = None
    segment: Annotated[Count, Field(ge=1, le=MAX_REPLICAS)] | None = None
    segment_within: base.Name | None = None  # By default, the lowest level above the node.
    selector: base.Selector = Field(default_factory=dict)
    datasets: Annotated[tuple[base.Name, ...], BeforeValidator(base.as_list)] = ()
    borrow: bool | None = None  # By default, if a loan would leave it its whole grace.
    resumable: bool | None = None  # By default, once it has written a checkpoint.
    time_limit: Annotated[Seconds, Field(gt=0)] | None = None
    time_limit_each_start: bool = False
    warn_before: Seconds | None = None  # Before the end of its time limit.
    warn_signal: Annotated[WarningSignal, BeforeValidator(_as_signal)] = "USR1"
    delay: Seconds | None = None  # From its submission until it joins the queue.
    max_wait: Seconds | None = None
    max_silence: Annotated[Seconds, Field(ge=1)] | None = None
    deadline: Seconds | None = None
    grace: Seconds = DEFAULT_GRACE
    retries: Count = 0
    requeue: bool = True  # After an eviction or a loss.
    array: Annotated[str, BeforeValidator(arrays.written)] | None = None
    array_limit: Annotated[Count, Field(ge=1)] | None = None  # Of its jobs at once.
    hold: bool = False  # It is submitted as held.
    after: _References = ()
    after_any: _References = ()
    after_failure: _References = ()
    after_start: _References = ()
    notify: Notify = Field(default_factory=dict)
    annotations: Annotated[base.Labels, AfterValidator(_few_enough)] = Field(default_factory=dict)
    own_token: bool = False  # Its replicas get a token that ends with them.
    image: Image | None = None
    pull_secrets: PullSecrets = ()
    volumes: Volumes = Field(default_factory=dict)
    pod: PodTemplate = Field(default_factory=dict)
    folder: base.Text | None = None  # The user's own, for a replica in an image to see.
    runtime: Runtime | None = None  # The server sets it where Tidecell pulls the image itself.
    profile: base.Name | None = None
    # The server sets these two, whatever they say: who submitted it, and whom it runs as.
    owner: str | None = None
    account: str | None = None
    rendezvous: bool | None = None  # By default, if it is elastic and its command names torchrun.
    ray: bool = False  # Its replicas make a Ray cluster of their own.
    runtime_env: RuntimeEnv = Field(default_factory=dict)
    upload: bool = True
    archive: Digest | None = None  # Of its workdir, as it was uploaded.
    driver: Driver | None = None  # Then its replicas are that Ray program's bundles.

    @property
    def needs_rendezvous(self) -> bool:
        if self.rendezvous is not None:
            return self.rendezvous
        if self.ray or all(low == high for low, high in self.replicas_by_role().values()):
            return False
        commands = (role.command or self.command for role in self.all_roles().values())
        return _TORCHRUN.search(" ".join(map(str, commands))) is not None

    @property
    def has_image(self) -> bool:
        return bool(self.image or (self.roles and any(role.image for role in self.roles.values())))

    def image_of(self, role: str) -> str:
        return (self.roles[role].image if self.roles else None) or self.image or ""

    @property
    def users_folder(self) -> str | None:
        """With an image, its workdir is a folder of that."""
        return self.folder if self.has_image else self.workdir

    @property
    def most_replicas(self) -> int:
        return sum(role.replicas.high for role in self.roles.values()) or self.replicas.high

    @property
    def size(self) -> int:
        """How many jobs this document stands for."""
        return len(arrays.indexes_of(self.array)) if self.array else 1

    @property
    def dependencies(self) -> list[tuple[str, str]]:
        """The jobs that it runs after, each as the key that names it and its name."""
        if not (self.after or self.after_any or self.after_failure or self.after_start):
            return []
        return [(key, name) for key in DEPENDENCY_KEYS for name in getattr(self, key)]

    def on_failure_of(self, role: str) -> OnFailure:
        """By default the gang restarts, but a role that serves a leader is replaced."""
        if not (own := self.roles.get(role)):
            return "restart"
        is_led = not own.leader and any(each.leader for each in self.roles.values())
        return own.on_failure or ("replace" if is_led else "restart")

    def differences(self, other: "Job") -> list[str]:
        """The keys in which they differ. A role's `replicas` and `resources` go by those names."""
        keys = [key for key, value in self if key != "roles" and value != getattr(other, key)]
        for name, role in self.roles.items():
            keys += [key for key, value in role if value != getattr(other.roles[name], key)]
        return list(dict.fromkeys(keys))

    def takes_loans(self, max_loan_grace: float) -> bool:
        """Rule 3. A P3 job is killed at once, so it has no grace to lose."""
        if self.borrow is not None:
            return self.borrow
        return self.grace <= max_loan_grace or self.grace == DEFAULT_GRACE or self.priority == "P3"

    def loan_grace(self, max_loan_grace: float) -> float | None:
        """Its grace on loan, if that is shorter than its own.

        Work that takes no loans is on one only because it lost its seat, and keeps its grace.
        """
        is_capped = self.grace > max_loan_grace and self.priority != "P3"
        return max_loan_grace if is_capped and self.takes_loans(max_loan_grace) else None

    def replicas_by_role(self) -> dict[str, Range]:
        """As `all_roles` has them, but far quicker."""
        stated = {name: role.replicas for name, role in self.roles.items()}
        return stated or {MAIN_ROLE: self.replicas}

    def all_roles(self) -> dict[str, Role]:
        """The job's roles. A job that states none has one, called `main`."""
        if self.roles:
            return self.roles
        # Pydantic is slow to fill in the empty ones.
        main = Role.model_construct(
            command=self.command, replicas=self.replicas, resources=self.resources, env={}, pod={}
        )
        return {MAIN_ROLE: main}

    def members(self, part: slice = _ALL) -> list[tuple[int | None, "Job"]]:
        """The jobs that this document stands for, each with its index in the array."""
        if self.array is None:
            return [(None, self)]
        return [
            (index, self.model_copy(update={"name": f"{self.name}-{index}", "array": None}))
            for index in arrays.indexes_of(self.array)[part]
        ]

    def member_names(self) -> list[str]:
        """As `members` has them, but far quicker."""
        if self.array is None:
            return [self.name]
        return [f"{self.name}-{index}" for index in arrays.indexes_of(self.array)]

    @model_validator(mode="before")
    @classmethod
    def _split_array(cls, data: object) -> object:
        """`0-99%10` is short for an `array` and its `array_limit`."""
        if not (isinstance(data, dict) and "%" in str(data.get("array"))):
            return data
        if data.get("array_limit") is not None:
            raise ValueError("give the array's limit once: after % or as array_limit")
        array, _, limit = str(data["array"]).partition("%")
        return data | {"array": array, "array_limit": arrays.limit_in(limit)}

    @model_validator(mode="after")
    def _check_gang(self) -> Self:
        if self.roles:
            self._check_roles()
        elif not self.replicas.low:
            raise ValueError(_NO_MINIMUM)
        if self.strategy == "strict_spread" and self.within in ("gpu", "node"):
            raise ValueError(f"strict_spread needs several nodes, so not within: {self.within}")
        if self.segment_within and not self.segment:
            raise ValueError("segment_within needs a segment: how many replicas stay together")
        for count in self.replicas_by_role().values() if self.segment else ():
            size = self.segment or 1
            if count.low < count.high and (count.low % size or count.high % size):
                raise ValueError(
                    f"it grows and shrinks by whole segments of {size}, so both ends of "
                    f"{count.low}..{count.high} must be multiples of that"
                )
        if self.array is not None and len(self.name) > 110:
            raise ValueError(
                "an array's name has at most 110 characters, to leave room for indexes"
            )
        return self

    def _check_roles(self) -> None:
        roles = self.roles.values()
        if self.replicas != (1, 1) or self.resources != Resources():
            raise ValueError("a job with roles gives replicas and resources in each role")
        if sum(role.leader for role in roles) > 1:
            raise ValueError("only one role can be the leader")
        if any(role.leader and not role.replicas.low for role in roles):
            raise ValueError("the leader needs a minimum of at least 1 replica")
        if not any(role.replicas.low for role in roles):
            raise ValueError(_NO_MINIMUM)
        if self.most_replicas > MAX_REPLICAS:
            raise ValueError(f"a job has at most {MAX_REPLICAS:,} replicas")
