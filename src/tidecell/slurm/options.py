"""The options of `sbatch`, `salloc` and `srun`: those that are mapped, noted and refused."""

import os
import re
from collections.abc import Iterable, Iterator

from tidecell.slurm.arguments import Grammar, Options
from tidecell.slurm.program import warn
from tidecell.specs.errors import InputError, quote

# These say what is allocated, and mean nothing to a step.
OF_ALLOCATIONS = """
    A/account= b/begin= comment= C/constraint= deadline= d/dependency= H/hold M/clusters|cluster=
    mincpus= p/partition= q/qos= segment= signal= tmp= wckey=
"""
_SHARED = """
    c/cpus-per-task= cpus-per-gpu= D/chdir|workdir= x/exclude= exclusive? F/nodefile= G/gpus=
    gpu-bind= gpus-per-node= gpus-per-task= gres= h/help J/job-name= m/distribution= mem=
    mem-per-cpu= mem-per-gpu= N/nodes= n/ntasks= ntasks-per-gpu= ntasks-per-node|tasks-per-node=
    O/overcommit Q/quiet s/oversubscribe|share t/time= tres-per-task= v/verbose w/nodelist=
"""
_STREAMS = "e/error= export= i/input= o/output= open-mode="
_NOTED = {
    "Tidecell sends no mail; `tidecell update ID --notify CHANNEL` tells a channel": """
        mail-type= mail-user=
    """,
    "tasks are not bound to cores": """
        accel-bind= B/extra-node-info= cores-per-socket= cpu-bind|cpu_bind= gres-flags= hint=
        mem-bind|mem_bind= ntasks-per-core= ntasks-per-socket= S/core-spec= sockets-per-node=
        thread-spec= threads-per-core= tres-bind=
    """,
    "Tidecell chooses the nodes, and keeps them close": """
        contiguous prefer= spread-job switches= use-min-nodes
    """,
    "the queue goes by priority, fair share and age": "nice? priority=",
    "a job gets its whole --time": "time-min=",
    "Tidecell measures every job alike": "acctg-freq= profile=",
    "clocks are left as they are": "cpu-freq= gpu-freq= power=",
    "a job gets your environment, or what --export names": "get-user-env?",
    "a job gets all your limits": "propagate?",
    "a job that loses a node is stopped": "k/no-kill?",
}
_REFUSED = {
    "a job runs on its nodes' own software": """
        container= container-id= container-image= container-mounts= container-name=
        container-workdir=
    """,
    "book seats with an Event, or own them by a guarantee": "reservation=",
    "declare a custom resource, and ask for it with --gres": "L/licenses=",
    "ask with --gpus-per-node or --gpus-per-task": "gpus-per-socket=",
    "a job runs as its submitter": "gid= uid=",
    "heterogeneous jobs are not; a native job can have roles": "het-group= pack-group=",
    "it has no counterpart": """
        batch= bb= bbf= cluster-constraint= delay-boot= export-file= extra= mcs-label= network=
        reboot x11?
    """,
}
_OF_SRUN_REFUSED = """
    bcast? compress? epilog= multi-prog prolog= resv-ports? task-epilog= task-prolog= Z/no-allocate
"""
_OTHERS = " ".join([*_NOTED.values(), *_REFUSED.values()])
# Of each group, only the one that was given last holds.
_OPPOSITES = (("requeue", "no-requeue"), ("exclusive", "oversubscribe"))
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# The variables whose names are not those of their options.
_VARIABLES = {
    "ARRAY_INX": "array",
    "MEM_PER_NODE": "mem",
    "REQ_SWITCH": "switches",
    "TIMELIMIT": "time",
}
_AS_NAMED = """
    account clusters constraint container cpus-per-gpu distribution error exclusive export gpu-bind
    gpus gpus-per-node gpus-per-task gres hint input job-name mem-per-cpu mem-per-gpu network
    no-requeue open-mode output overcommit partition qos requeue reservation signal wait wckey
"""
_FLAGS = ("exclusive", "no-requeue", "overcommit", "requeue", "wait")

SBATCH = Grammar(
    "sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]",
    f"""{OF_ALLOCATIONS} {_SHARED} {_STREAMS} a/array= ignore-pbs kill-on-invalid-dep= no-requeue
    parsable requeue test-only W/wait wait-all-nodes= wrap=""",
    _OTHERS,
)
SALLOC = Grammar(
    "salloc [OPTIONS] [COMMAND]",
    f"{OF_ALLOCATIONS} {_SHARED} I/immediate? no-bell wait-all-nodes=",
    f"{_OTHERS} bell K/kill-command? no-shell",
)
SRUN = Grammar(
    "srun [OPTIONS] COMMAND",
    f"""{OF_ALLOCATIONS} {_SHARED} {_STREAMS} E/preserve-env exact I/immediate? jobid=
    K/kill-on-bad-exit? l/label mpi= overlap pty? quit-on-interrupt r/relative= u/unbuffered
    W/wait= whole X/disable-status""",
    f"{_OTHERS} {_OF_SRUN_REFUSED} test-only",
)
HETEROGENEOUS = "heterogeneous jobs are not supported by Tidecell; a native job can have roles"


def names_in(entries: str) -> list[str]:
    return [each.rstrip("=?").rpartition("/")[2].partition("|")[0] for each in entries.split()]


def from_variables(prefix: str) -> Options:
    """Those that variables such as SBATCH_PARTITION give."""
    names = {name.upper().replace("-", "_"): name for name in _AS_NAMED.split()} | _VARIABLES
    found = {name: os.environ.get(prefix + suffix) for suffix, name in names.items()}
    return Options(
        (name, "" if name in _FLAGS else value)
        for name, value in found.items()
        if value and not (name in _FLAGS and value.lower() in ("0", "no"))
    )


def merged(layers: Iterable[Options]) -> Options:
    """Each layer overrules those before it."""
    options = Options()
    for layer in layers:
        if len(layer.keys() & MEMORY) > 1:
            raise InputError("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive")
        for name, value in _spelled_out(layer):
            for rival in next((each for each in (MEMORY, *_OPPOSITES) if name in each), ()):
                options.pop(rival, None)
            options[name] = value
    return options


def _spelled_out(options: Options) -> Iterator[tuple[str, str]]:
    """With --tres-per-task as the older options that it stands for."""
    for name, value in options.items():
        if name != "tres-per-task":
            yield name, value
            continue
        for item in value.split(","):
            if not (match := re.fullmatch(r"(?:(cpu)|gres[/:]gpu)(?::([^:=]+))?[=:](\d+)", item)):
                raise InputError(f"{quote(item)} in --tres-per-task is not supported by Tidecell")
            amount = ":".join(filter(None, match.groups()[1:]))
            yield "cpus-per-task" if match[1] else "gpus-per-task", amount


def review(options: Options, grammar: Grammar) -> None:
    """Refuse what would change the result, and tell of what has no effect."""
    for why, entries in _REFUSED.items():
        for name in (each for each in names_in(entries) if each in options):
            raise InputError(f"--{name} is not supported by Tidecell: {why}")
    if options.get("mpi", "none") != "none":
        raise InputError(
            f"--mpi={options['mpi']} is not supported by Tidecell, which has no MPI plugin"
        )
    if options.get("cpu-bind") in ("none", "no", "q", "quiet"):
        del options["cpu-bind"]
    if options.get("mail-type", "").upper() == "NONE":
        del options["mail-type"]
    notes = []
    for why, entries in _NOTED.items():
        if names := [each for each in names_in(entries) if options.pop(each, None) is not None]:
            notes.append(no_effect(names, why))
    grammar.check_supported(options)
    if not {*options.listed("clusters")} <= {"all", "tidecell"}:
        notes.append(no_effect(["clusters"], "there is one cluster"))
    if options.get("kill-on-invalid-dep", "yes") != "yes":
        notes.append(no_effect(["kill-on-invalid-dep"], "a job that cannot start is cancelled"))
    for note in notes:
        warn(note)


def no_effect(names: list[str], why: str) -> str:
    listed = " and ".join(f"--{name}" for name in names)
    return f"{listed} {'have' if names[1:] else 'has'} no effect: {why}"
