"""What a step's options ask of the allocation, and what each of its tasks is then given."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from tidecell.slurm.amounts import gpus_in, parse_nodes, parse_positive
from tidecell.slurm.arguments import Options
from tidecell.slurm.hardware import hosts_in, named_nodes
from tidecell.slurm.running.bookings import Share, Wish
from tidecell.slurm.running.variables import Node, counted, host_list
from tidecell.slurm.values import parse_count
from tidecell.specs.errors import InputError

_BINDING = re.compile(
    r"(?:verbose,)?(?:(none)|(single|per_task):([1-9][0-9]{0,3})|map_gpu:([0-9,]+))"
)
_OF_GPUS = {"gpus", "gpus-per-node", "gpus-per-task", "gres"}


class Task(NamedTuple):
    """With the variables that are its own."""

    node: int
    rank: int
    variables: dict[str, str]


def wish_of(options: Options, environment: Mapping[str, str]) -> Wish:
    """What the options leave open follows the job's variables, which its script may change."""
    usual = Options(
        (name, environment[variable])
        for name, variable in (
            ("ntasks", "SLURM_NTASKS"),
            ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
            ("cpus-per-task", "SRUN_CPUS_PER_TASK"),
            ("gpus-per-task", "SLURM_GPUS_PER_TASK"),
            ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
        )
        if environment.get(variable)
    )
    gpus = gpus_in(options if options.keys() & _OF_GPUS else usual)
    nodes, tasks = options.read("nodes", parse_nodes), options.read("ntasks", parse_positive)
    per_node = options.read("ntasks-per-node", parse_positive)
    if (per_gpu := options.read("ntasks-per-gpu", parse_positive)) and not (tasks or per_node):
        tasks, per_node = (
            per_gpu * (gpus.total or 0) or None,
            per_gpu * (gpus.per_node or 0) or None,
        )
    # As in Slurm, it binds each task to one GPU.
    per_gpu = per_gpu or usual.read("ntasks-per-gpu", parse_positive)
    return Wish(
        nodes=nodes[0] if nodes else None,
        tasks=tasks,
        tasks_per_node=per_node,
        usual_tasks=usual.read("ntasks", parse_positive),
        cpus_per_task=options.read("cpus-per-task", parse_positive),
        usual_cpus_per_task=usual.read("cpus-per-task", parse_positive) or 1,
        cpus_per_gpu=options.read("cpus-per-gpu", parse_positive),
        gpus=gpus.total,
        gpus_per_node=gpus.per_node,
        gpus_per_task=gpus.per_task,
        tasks_per_gpu=per_gpu,
        include=named_nodes(options),
        exclude=options.read("exclude", hosts_in) or (),
        relative=options.read("relative", parse_count) or 0,
        # A shell on a terminal takes nothing, or the steps that are typed into it would wait.
        overlaps=bool(options.keys() & {"overlap", "pty"} or environment.get("SLURM_OVERLAP")),
        overcommits="overcommit" in options or "SLURM_OVERCOMMIT" in environment,
    )


def is_cyclic(distribution: str) -> bool:
    """Only the part before the colon is about nodes. The rest binds to cores."""
    over_nodes = re.split("[:,]", distribution)[0].lower()
    if over_nodes not in ("", "*", "block", "cyclic", "pack", "nopack"):
        raise InputError(f"--distribution={over_nodes} is not supported by Tidecell")
    return over_nodes == "cyclic"


def is_known_binding(binding: str) -> bool:
    return not binding or bool(_BINDING.fullmatch(binding))


def tasks_of(
    step: int, shares: list[Share], nodes: list[Node], wish: Wish, options: Options
) -> list[Task]:
    sizes = [share.tasks for share in shares]
    ranks = _ranks(sizes, is_cyclic(options.get("distribution", "")))
    common: dict[str, object] = {
        **dict.fromkeys(("STEP_ID", "STEPID"), step),
        "STEP_NODELIST": host_list([each.host for each in nodes]),
        "STEP_NUM_NODES": len(nodes),
        "STEP_NUM_TASKS": sum(sizes),
        "STEP_TASKS_PER_NODE": counted(sizes),
    }
    if "preserve-env" not in options:
        common |= {"NTASKS": sum(sizes), "NPROCS": sum(sizes), "NNODES": len(nodes)}
        common["TASKS_PER_NODE"] = counted(sizes)
    stated = {
        "NTASKS_PER_NODE": wish.tasks_per_node,
        "CPUS_PER_TASK": wish.cpus_per_task,
        "JOB_NAME": options.get("job-name"),
    }
    common |= {name: value for name, value in stated.items() if value}
    is_single = wish.tasks_per_gpu and not wish.gpus_per_task
    binding = options.get("gpu-bind", f"single:{wish.tasks_per_gpu}" if is_single else "")
    tasks = []
    for position, (share, node) in enumerate(zip(shares, nodes, strict=True)):
        gpus = node.gpus if share.gpus is None else share.gpus
        of_node = {"NODEID": position, "GTIDS": ",".join(map(str, ranks[position]))}
        of_node |= {"CPUS_ON_NODE": share.cpus} if wish.cpus_per_task else {}
        of_node |= {"STEP_GPUS": ",".join(gpus), "GPUS_ON_NODE": len(gpus)} if gpus else {}
        for local, rank in enumerate(ranks[position]):
            own = common | of_node | {"PROCID": rank, "LOCALID": local}
            variables = {f"SLURM_{name}": str(value) for name, value in own.items()}
            seen = _gpus_seen(gpus, local, wish.gpus_per_task, binding)
            variables |= {"SLURMD_NODENAME": node.host, "CUDA_VISIBLE_DEVICES": ",".join(seen)}
            tasks.append(Task(share.node, rank, variables))
    return tasks


def _ranks(sizes: list[int], cyclic: bool) -> list[list[int]]:
    if not cyclic:
        return [list(range(end - n, end)) for n, end in zip(sizes, accumulate(sizes), strict=True)]
    turns = sorted((local, node) for node, size in enumerate(sizes) for local in range(size))
    ranks: list[list[int]] = [[] for _ in sizes]
    for rank, (_, node) in enumerate(turns):
        ranks[node].append(rank)
    return ranks


def _gpus_seen(gpus: list[str], local: int, per_task: int | None, binding: str) -> list[str]:
    """--gpus-per-task binds each task to its own, unless --gpu-bind says otherwise."""
    match = _BINDING.fullmatch(binding)
    if not gpus or (match and match[1]):
        return gpus
    if match and match[4]:
        order = [int(each) for each in match[4].split(",") if each] or [0]
        return [gpus[order[local % len(order)] % len(gpus)]]
    if match and match[2] == "single":
        return [gpus[local // int(match[3]) % len(gpus)]]
    count = min(int(match[3]) if match else per_task or 0, len(gpus))
    return [gpus[(local * count + each) % len(gpus)] for each in range(count)] or gpus
