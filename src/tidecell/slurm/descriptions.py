"""What `scontrol show` prints: records of `Key=Value`, and host lists."""

import os
from collections.abc import Iterable, Iterator

from tidecell.slurm import CLUSTER, VERSION
from tidecell.slurm.amounts import format_size
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Options
from tidecell.slurm.hardware import Hardware, hosts_in
from tidecell.slurm.jobs import KEPT_FOR, UNFINISHED, Job, find_jobs, folding_arrays, parse_ids
from tidecell.slurm.nodes import Node, nodes_of
from tidecell.slurm.plans import KILL_WAIT
from tidecell.slurm.running.variables import host_list
from tidecell.slurm.times import format_duration, format_limit, format_moment
from tidecell.specs.errors import InputError, quote
from tidecell.specs.hostlists import compress_hosts
from tidecell.specs.reading.arrays import MAX_ARRAY

Record = list[str]  # Its lines.

_KINDS = ("jobs", "nodes", "partitions", "config", "hostnames", "hostlist", "hostlistsorted")
_CONFIGURATION = {
    "ClusterName": CLUSTER,
    "JobRequeue": 1,
    "KillWait": f"{KILL_WAIT:g} sec",
    "MaxArraySize": MAX_ARRAY + 1,
    "MinJobAge": f"{KEPT_FOR} sec",
    "MpiDefault": "none",
    "SLURM_VERSION": VERSION,
}


def show(api: Api, words: list[str], on_one_line: bool) -> None:
    entity, _, joined = "".join(words[:1]).partition("=")
    entity = {"jobid": "job", "nodename": "node", "partitionname": "part"}.get(
        entity.lower(), entity
    )
    kind = next((each for each in _KINDS if entity and each.startswith(entity.lower())), None)
    named = Options(names=",".join(filter(None, [joined, *words[1:]])))
    if kind == "hostnames":
        named["names"] = named["names"] or os.environ.get("SLURM_JOB_NODELIST", "")
    if kind and kind.startswith("host"):
        _show_hosts(kind, named.read("names", hosts_in) or [])
    elif kind == "config":
        print(*(f"{key:<23} = {value}" for key, value in _CONFIGURATION.items()), sep="\n")
    elif kind == "jobs":
        ids = parse_ids([named["names"]]) or None
        jobs = find_jobs(api, ids, state=None if ids else UNFINISHED)
        if ids and not jobs:
            raise InputError("slurm_load_jobs error: Invalid job id specified")
        _print(map(_job, list(folding_arrays(jobs))), on_one_line, "No jobs in the system")
    elif kind:
        nodes = nodes_of(hardware := Hardware(api))
        records = (
            {each.name: _node(each) for each in nodes}
            if kind == "nodes"
            else dict(_partitions(nodes))
        )
        names = named.read("names", hosts_in) or list(records)
        names = [*map(hardware.name_of, names)] if kind == "nodes" else names
        for name in (each for each in names if each not in records):
            raise InputError(f"{kind[:-1].title()} {name} not found")
        _print((records[each] for each in names), on_one_line, f"No {kind} in the system")
    else:
        raise InputError(
            f"show {quote(entity)} is not supported by Tidecell, which shows {', '.join(_KINDS)}"
        )


def _show_hosts(kind: str, hosts: list[str]) -> None:
    if not hosts:
        raise InputError("host list is empty")
    if kind == "hostnames":
        print(*hosts, sep="\n")
    else:
        print(host_list(hosts) if kind == "hostlist" else compress_hosts(hosts))


def _print(records: Iterable[Record], on_one_line: bool, otherwise: str) -> None:
    texts = [" ".join(each) if on_one_line else "\n   ".join(each) + "\n" for each in records]
    print(*texts or [otherwise], sep="\n")


def _job(job: Job) -> Record:
    array = f" ArrayJobId={job['array_id']} ArrayTaskId={job.indexes}" * bool(job["array_id"])
    tasks, restarts = job.note("tasks") or job["replicas"], max(0, job["starts"] - 1)
    is_batch = bool(job.note("output"))
    files = {"StdErr": "error", "StdIn": "input", "StdOut": "output"}
    return [
        f"JobId={job['id']}{array} JobName={job.name}",
        f"UserId={job.user}",
        f"Priority={job.rank} Account={job['tenant']} QOS={job.qos}",
        f"JobState={job.state} Reason={job.reason} Dependency={job.dependency}",
        f"Requeue={job['requeue']:d} Restarts={restarts} "
        f"BatchFlag={is_batch:d} ExitCode={job.exit_code}",
        f"RunTime={format_duration(job.elapsed, True)} "
        f"TimeLimit={format_limit(job['time_limit'], True)}",
        f"SubmitTime={format_moment(job['submitted_at'], '')}",
        f"StartTime={format_moment(job.starts_at, 'Unknown')} "
        f"EndTime={format_moment(job.ends_at, 'Unknown')}",
        f"Partition={job['pool']}",
        f"NodeList={job.node_list or '(null)'}",
        *(f"BatchHost={each}" for each in job["nodes"][:1]),
        f"NumNodes={job.node_count} NumCPUs={job.cpus} NumTasks={tasks} "
        f"CPUs/Task={job.note('cpus-per-task', '1')}",
        f"TRES={job.tres}",
        f"MinMemoryNode={format_size(job['memory'] or 0)}",
        f"Features={job.note('constraint', '(null)')}",
        f"Command={job.note('command', '(null)')}",
        f"WorkDir={job['workdir'] or '(null)'}",
        *([f"Comment={job.note('comment')}"] if job.note("comment") else []),
        *(f"{key}={job.file(stream)}" for key, stream in files.items() if is_batch),
        *([f"TresPerNode={job.gres}"] if job["gpu"] else []),
    ]


def _tres(cpus: int, megabytes: int, gpus: float, nodes: str = "") -> str:
    gres = f",gres/gpu={gpus:g}" if gpus else ""
    return f"cpu={cpus},mem={format_size(megabytes << 20)}{nodes}{gres}"


def _node(node: Node) -> Record:
    state = {"drained": "IDLE+DRAIN", "draining": "MIXED+DRAIN"}.get(node.state, node.state.upper())
    is_used = node.cpus_used or node.gpus_used
    return [
        f"NodeName={node.name}",
        f"CPUAlloc={node.cpus_used} CPUTot={node.cpus}",
        f"AvailableFeatures={node.features}",
        f"Gres={node.gres(node.gpus)}",
        f"RealMemory={node.memory} AllocMem={node.memory_used}",
        f"State={state}",
        f"Partitions={node.partition}",
        f"CfgTRES={_tres(node.cpus, node.memory, node.gpus)}",
        f"AllocTRES={_tres(node.cpus_used, node.memory_used, node.gpus_used) if is_used else ''}",
        *([f"Reason={node.reason}"] if node.is_out else []),
    ]


def _partitions(nodes: list[Node]) -> Iterator[tuple[str, Record]]:
    for name in sorted({each.partition for each in nodes}):
        own = [each for each in nodes if each.partition == name]
        cpus, memory, gpus = (
            sum(getattr(n, key) for n in own) for key in ("cpus", "memory", "gpus")
        )
        yield (
            name,
            [
                f"PartitionName={name}",
                f"Default={'YES' if own[0].is_default else 'NO'} DefaultTime=NONE",
                "MaxNodes=UNLIMITED MaxTime=UNLIMITED",
                f"Nodes={compress_hosts(each.name for each in own)}",
                f"State=UP TotalCPUs={cpus} TotalNodes={len(own)}",
                f"TRES={_tres(cpus, memory, gpus, f',node={len(own)}')}",
            ],
        )
