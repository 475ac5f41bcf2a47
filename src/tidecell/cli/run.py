"""`tidecell run`."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from tidecell.cli.answers import exit_code, print_change
from tidecell.cli.options import DryRunOption, StateOption, connect, pairs
from tidecell.cli.terminal import Data, Relay, note, title
from tidecell.specs import InputError


def _field(help_: str, metavar: str, *names: str, panel: str = "Job") -> Any:
    return typer.Option(*names, help=help_, metavar=metavar, rich_help_panel=panel)


def _need(help_: str, metavar: str) -> Any:
    return _field(help_, metavar, panel="Resources of each replica")


Text = str | None
Texts = list[str] | None


def run(
    context: typer.Context,
    command: Annotated[Texts, typer.Argument(help="What to run, after `--`.")] = None,
    interactive: Annotated[
        bool,
        typer.Option("-i", "-t", "--interactive", help="On your terminal; by default a shell."),
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the job's id and return.")
    ] = False,
    dry_run: DryRunOption = False,
    state: StateOption = None,
    name: Annotated[Text, _field("By default, made from the command.", "NAME", "--name")] = None,
    profile: Annotated[
        Text, _field("Defaults; `get profiles` lists them.", "NAME", "--profile")
    ] = None,
    tenant: Annotated[Text, _field("Whose job it is.", "NAME")] = None,
    priority: Annotated[Text, _field("P0 to P3; P2 by default.", "P")] = None,
    pool: Annotated[Text, _field("The pool of nodes.", "NAME")] = None,
    workdir: Annotated[Text, _field("By default, the current folder.", "DIR")] = None,
    image: Annotated[
        Text, _field("The container image that it runs in.", "IMAGE", "--image")
    ] = None,
    upload: Annotated[
        bool | None, _field("On Ray, whether the folder is sent.", "", "--upload/--no-upload")
    ] = None,
    ray: Annotated[bool | None, _field("Run it in a Ray cluster of its own.", "", "--ray")] = None,
    rendezvous: Annotated[
        bool | None, _field("Host torchrun's.", "", "--rendezvous/--no-rendezvous")
    ] = None,
    env: Annotated[Texts, _field("Set a variable.", "NAME=VALUE", "--env", "-e")] = None,
    replicas: Annotated[Text, _field("A count, or a range such as 2..8.", "N")] = None,
    array: Annotated[
        Text, _field("That many jobs, or indexes such as 1,3,7 or 0-99%10.", "N")
    ] = None,
    array_limit: Annotated[Text, _field("The most jobs of the array at once.", "N")] = None,
    hold: Annotated[bool | None, _field("Keep it waiting until released.", "", "--hold")] = None,
    after: Annotated[Texts, _field("Start once this job has succeeded.", "JOB")] = None,
    after_any: Annotated[Texts, _field("Start once this job has ended.", "JOB")] = None,
    after_failure: Annotated[Texts, _field("Start only if this job fails.", "JOB")] = None,
    after_start: Annotated[Texts, _field("Start once this job has started.", "JOB")] = None,
    delay: Annotated[Text, _field("Join the queue so long after its submission.", "TIME")] = None,
    strategy: Annotated[Text, _field("pack, spread, or either with strict_.", "NAME")] = None,
    within: Annotated[Text, _field("Keep all replicas in one such cell.", "LEVEL")] = None,
    segment: Annotated[Text, _field("Keep each run of so many replicas together.", "N")] = None,
    segment_within: Annotated[Text, _field("The level that holds a segment.", "LEVEL")] = None,
    selector: Annotated[Texts, _field("Only nodes with this label.", "KEY=VALUE")] = None,
    datasets: Annotated[Texts, _field("Data that it reads.", "NAME", "--dataset")] = None,
    borrow: Annotated[
        bool | None, _field("Whether it may run on loan.", "", "--borrow/--no-borrow")
    ] = None,
    resumable: Annotated[
        bool | None,
        _field(
            "Whether it resumes after a stop; by default, once it has a checkpoint.",
            "",
            "--resumable/--no-resumable",
        ),
    ] = None,
    time_limit: Annotated[Text, _field("Stop it after running this long.", "TIME")] = None,
    max_wait: Annotated[Text, _field("Give up if it has not started by then.", "TIME")] = None,
    max_silence: Annotated[Text, _field("Restart it if it is silent this long.", "TIME")] = None,
    deadline: Annotated[Text, _field("Move it up the queue to meet this.", "TIME")] = None,
    grace: Annotated[Text, _field("From SIGTERM to SIGKILL; 30s by default.", "TIME")] = None,
    retries: Annotated[Text, _field("Run it again after this many failures.", "N")] = None,
    notify: Annotated[
        Texts,
        _field(
            "Tell a channel of its end, or of start, failure or eviction.", "CHANNEL[:WHEN,...]"
        ),
    ] = None,
    resources: Annotated[
        Text, _field("Such as C4-8-100.", "SIZE", "--size", panel="Resources of each replica")
    ] = None,
    gpu: Annotated[Text, _need("A whole number, or a fraction below 1.", "N")] = None,
    gpu_model: Annotated[Text, _need("Such as A100|H100.", "MODEL")] = None,
    gpu_memory: Annotated[Text, _need("On each GPU, such as 16Gi.", "SIZE")] = None,
    cpu: Annotated[Text, _need("By default its GPUs' share, else 1.", "N")] = None,
    memory: Annotated[Text, _need("Such as 32Gi; by default its GPUs' share.", "SIZE")] = None,
    disk: Annotated[Text, _need("Such as 100Gi.", "SIZE")] = None,
    bandwidth: Annotated[Text, _need("Such as 10Gbit.", "RATE")] = None,
    custom: Annotated[Texts, _need("A countable resource.", "NAME=N")] = None,
) -> None:
    """Run a command as a job, stream its output and exit with its code.

    It runs in your folder and environment. Ctrl-C cancels it; a hang-up leaves it running.
    """
    own = ("command", "interactive", "detach", "dry_run", "state")
    _refuse_batch_script(command or [], workdir)
    fields = fields_in({key: value for key, value in context.params.items() if key not in own})
    if interactive and not (dry_run or detach):
        from tidecell.cli.entering.interactive import run_on_terminal

        raise typer.Exit(run_on_terminal(connect(state), command, fields))
    if interactive:
        raise InputError("-it goes with neither -d nor --dry-run")
    if not (command := command or None) and not image:
        raise InputError("give a command, after --")
    if dry_run:
        print_change(connect(state).dry_run(command, **fields))
    elif detach:
        receipt = connect(state).submit(command, **fields)
        print(*_ids(receipt), sep="\n")
        for warning in receipt.get("warnings", ()):
            note(f"warning: {warning['message']}")
        _tell_where_files_are(receipt)
    else:
        raise typer.Exit(_Attachment(state).run(command, fields))


def _refuse_batch_script(command: list[str], workdir: str | None) -> None:
    """It would run, and exit with 0, without the GPUs and the array that it asks for."""
    from tidecell.slurm.scripts import batch_script_in

    if script := batch_script_in(command, Path(workdir or ".")):
        raise InputError(
            f"{script} has #SBATCH lines, which `run` does not read. Submit it with `sbatch`, "
            "which `tidecell slurm install DIR` provides"
        )


def fields_in(options: Data) -> Data:
    """The fields of a job that these options state."""
    fields = {key: value for key, value in options.items() if value not in (None, (), [])}
    fields |= {
        key: dict(pairs(key, fields[key])) for key in ("env", "selector", "custom") if key in fields
    }
    lists = ("after", "after_any", "after_failure", "after_start", "datasets")
    fields |= {key: ",".join(fields[key]).split(",") for key in lists if key in fields}
    return fields


class _Attachment:
    """Submits a job and follows it, as if it were this process's own child."""

    def __init__(self, state: Path | None) -> None:
        self._state = state
        self._client = connect(state)
        self._receipt: Data = {}
        self._interrupted = self._has_gaps = False

    def run(self, command: list[str] | None, fields: Data) -> int:
        with self._client.follower() as follower:
            code = self._run(command, fields, follower)
        if self._has_gaps:
            note("some of the job's output was lost, as marked above")
        return code or int(self._has_gaps)

    def _run(self, command: list[str] | None, fields: Data, follower: str) -> int:
        signal.signal(signal.SIGINT, self._interrupt)
        self._receipt = self._client.submit(command, pause=self._pause, follower=follower, **fields)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda number, _: self._detach(number))
        if self._interrupted:
            self._interrupt()
        try:
            jobs = [self._follow(id_, follower) for id_ in _ids(self._receipt)]
        except BrokenPipeError:
            self._detach(signal.SIGPIPE)
        if any(each["starts"] for each in jobs):
            _tell_where_files_are(self._receipt)
        return 128 + signal.SIGINT if self._interrupted else exit_code(jobs)

    def _follow(self, id_: int, follower: str) -> Data:
        from tidecell.client.connection import patiently

        job = patiently(lambda: self._client.job(id_))
        if job["state"] == "waiting":
            why = patiently(lambda: self._client.why(id_))
            if why["state"] == "waiting":
                note(f"{title(job)} is waiting: {why['reason']['message']}")
        relay, quiet = Relay(job, keep_streams=True), job["state"] != "waiting"
        ending = None
        for item in self._client.output(id_, follow=True, decisions=True, follower=follower):
            if "data" in item:
                relay.write(item)
            elif item["kind"] == "finished":
                ending = None if item["outcome"] == "succeeded" else item["message"]
            elif item["kind"] != "submitted":
                quiet = quiet and item["kind"] == "started" and not item["loans"]
                if not quiet:
                    note(item["message"])
        relay.finish()
        self._has_gaps |= relay.has_gaps
        if ending:
            note(ending)
        return patiently(lambda: self._client.wait(id_))[0]

    def _pause(self, seconds: float) -> None:
        """The wait for room in a full queue, which is a safe moment to give up."""
        time.sleep(seconds)
        if self._interrupted:
            raise KeyboardInterrupt

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True
        # Until the submission is answered, leaving could strand a job that nobody knows of.
        if self._receipt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _interject("cancelling; press Ctrl-C again to leave without waiting")
            # A client of its own, since the other may be in the middle of a request.
            connect(self._state).cancel(self._reference())

    def _detach(self, number: int) -> NoReturn:
        _interject(f"detached; the job goes on. See `tidecell logs -f {self._reference()}`")
        # Not an ordinary exit, which would try to flush to the terminal that has gone.
        os._exit(128 + number)

    def _reference(self) -> str:
        return _reference_to(self._receipt)


def _reference_to(receipt: Data) -> str:
    return f"{receipt['tenant']}/{receipt['name']}" if receipt["count"] > 1 else str(receipt["id"])


def _tell_where_files_are(receipt: Data) -> None:
    if "archive" in receipt:
        fetch = f"`tidecell cp {_reference_to(receipt)}:. DIR` fetches it"
        note(f"it got a copy of this folder, and what it writes is kept on its nodes; {fetch}")


def _interject(text: str) -> None:
    """A note from a signal handler: the terminal may be gone, or its buffer in use."""
    with suppress(OSError):
        os.write(2, f"tidecell: {text}\n".encode())


def _ids(receipt: Data) -> range:
    return range(receipt["id"], receipt["id"] + receipt["count"])
