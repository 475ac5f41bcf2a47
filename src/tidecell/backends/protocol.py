"""What the server needs from a back end. No call blocks, unless it says so."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from tidecell.backends.archives import Archives
from tidecell.messages.actions import (
    CancelFetch,
    Fetch,
    Launch,
    Limit,
    Pull,
    RemoveImage,
    Stop,
    Throttle,
)
from tidecell.messages.health import Verdict
from tidecell.messages.inputs import Input, Welcome
from tidecell.messages.reasons import Reason
from tidecell.messages.records import ReplicaRecord, Snapshot, WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.messages.signals import Check, NodeSignals
from tidecell.messages.status import RunningJob
from tidecell.messages.tunnels import Destination, Tunnel
from tidecell.node.logs import WHOLE, Excerpt, Part
from tidecell.specs import AnyDocument, Configuration, Declaration, HealthCheck, Job
from tidecell.transfer.selection import Selection

Tell = Callable[[Input], None]
AnyKind = TypeVar("AnyKind", bound=AnyDocument)


class Hardware(Protocol):
    """Keeps what users declare about nodes true to the nodes that exist."""

    def applying(
        self, configuration: Configuration, declarations: Sequence[Declaration]
    ) -> Configuration: ...

    def without(self, configuration: Configuration, kind: str, name: str) -> Configuration: ...


class CoreHandle(Protocol):
    """The core, during one batch. What it refuses raises RefusedError, and changes nothing."""

    steady: float  # The monotonic clock, so that no jump of the other is a timeout.

    @property
    def configuration(self) -> Configuration: ...

    def accept(self, message: Input) -> None: ...

    def welcome(self, message: Welcome) -> None: ...

    def alert(self, reason: Reason) -> None: ...

    def services(self) -> list[ServiceRecord]: ...

    def lacking_terms(self) -> list[WorkloadRecord]: ...

    def left_under_limits(self) -> dict[str, dict[str, int]]: ...

    def usage_of(self, job: Job) -> dict[str, int]: ...

    def reason(self, workload: int) -> Reason: ...


class Reconciler(Protocol):
    """Keeps the core true to a platform that changes by itself."""

    def restored(self, snapshot: Snapshot) -> None:
        """The core was built from this, and knows nothing else that it was told."""

    def sync(self, core: CoreHandle) -> None:
        """Tell what has changed. It comes last in each batch, just before the decision."""

    def stored(self, core: CoreHandle, records: list[WorkloadRecord]) -> None:
        """The batch is stored, and its actions are about to be sent. Only read the core."""


class Machines(Protocol):
    """Those of a cluster that Tidecell put together itself."""

    def invitation(self, lifetime: float) -> str:
        """The secret URL with which a machine joins."""

    async def remove(self, node: str, now: bool) -> None:
        """Raises InputError while work needs the node, unless it is to go `now`."""


class Backend(Protocol):
    """What hosts replicas: this machine, Kubernetes or Ray."""

    name: str
    can_extend_time_limits: bool  # Of replicas that run.

    @property
    def can_switch_accounts(self) -> bool | None:
        """None if it starts no processes itself."""

    @property
    def hardware(self) -> Hardware: ...

    @property
    def reconciler(self) -> Reconciler | None: ...

    @property
    def machines(self) -> Machines | None: ...

    @property
    def archives(self) -> Archives | None:
        """Where workdirs are uploaded to, if its nodes cannot see them and have no images."""

    def admit(self, document: AnyKind, configuration: Configuration) -> AnyKind:
        """With what only the back end knows filled in. Raises InputError if it cannot run here."""

    def launch(self, launch: Launch, environment: dict[str, str] | None) -> None:
        """Start a replica in its submitter's environment, unless that attempt is known."""

    def stop(self, stop: Stop) -> None: ...

    def limit(self, limit: Limit) -> None: ...

    def announce(self, records: Sequence[WorkloadRecord]) -> None:
        """These are stored, so let the replicas of each gang know where the others are now."""

    def public_address(self, attempt: str) -> str | None:
        """Where players reach a service's replica, unless that is the address it started with."""

    def fetch(self, fetch: Fetch) -> None: ...

    def cancel_fetch(self, cancel: CancelFetch) -> None: ...

    def pull(self, pull: Pull) -> None:
        """Only for work that `admit` has given a `runtime`."""

    def remove_image(self, removal: RemoveImage) -> None: ...

    def survey(self) -> frozenset[str]:
        """Tell every exit again, and name each attempt that was launched and not released."""

    def release(self, attempt: str) -> None:
        """The store needs no more news of an attempt. Kill whatever is left of it."""

    def read_log(self, workload: int, offset: int, part: Part = WHOLE) -> Excerpt:
        """Some output from an offset on. Any thread may call it."""

    def throttle(self, throttle: Throttle) -> None: ...

    async def measure(self, set_aside: Mapping[str, Sequence[int]]) -> list[NodeSignals]:
        """A sample of each node, since the call before.

        `set_aside` has the GPUs that are out of service, which a node must leave free for a reset.
        """

    def checks(self, node: str) -> list[Check]:
        """What the node can enforce and measure."""

    async def run_check(self, node: str, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        """Run an admin's command on a node. It returns in bounded time, whatever that does."""

    def output_size(self, job: RunningJob) -> int | None:
        """A number that grows as the job writes. None if some of its output may be held up."""

    def checkpoint_dir(self, workload: int, account: str | None) -> str: ...

    async def find_checkpoints(self, jobs: Sequence[RunningJob]) -> set[int]:
        """The ids of those that have a file in a checkpoint folder that outlasts a stop."""

    def read_files(
        self, record: WorkloadRecord, selection: Selection
    ) -> AsyncGenerator[bytes, None]:
        """A job's files, as a stream like that of `transfer.packing.pack`.

        Before the first chunk it raises NoSuchFileError if that folder lacks the path, and
        InputError if it refuses. The caller has checked the user's rights.
        """

    async def open_tunnel(self, replica: ReplicaRecord, destination: Destination) -> Tunnel:
        """Into a running replica. Raises TunnelError. The caller has checked the user's rights."""

    def discard(self, workload: int) -> None:
        """Remove a finished workload's log and checkpoints. It may block."""
