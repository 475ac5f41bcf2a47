"""What `tidecell import sacct` does: a trace, and with --out a cluster and a comparison too."""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tidecell.cli.replay import print_by_tenant, print_notes, read_cluster, replay, writing_to
from tidecell.ledger.figures import percentile
from tidecell.sim import memory
from tidecell.sim.outputs import OUTPUTS, print_csv, write_csv
from tidecell.sim.slurm.cluster import Estimate, estimate_cluster
from tidecell.sim.slurm.history import History, read_history
from tidecell.sim.slurm.names import valid_name
from tidecell.sim.slurm.trace import TRACE_COLUMNS, tenant_names, trace_rows
from tidecell.sim.slurm.waits import Waits, compare_waits
from tidecell.specs import Configuration, InputError
from tidecell.specs.errors import quote
from tidecell.specs.hostlists import expand_hosts
from tidecell.specs.quantities import format_seconds, plural

_TRACE, _CLUSTER, _WAITS = "trace.csv", "cluster.yaml", "waits.csv"


def import_sacct(
    file: Path,
    fields: str | None,
    cluster: list[Path],
    out: Path | None,
    priority: str,
    restart_cost: float,
) -> None:
    own = read_cluster(cluster) if cluster else None
    history = read_history(file, fields, memory.SLURM_JOB + memory.JOB * bool(out))
    print_notes(_account(history))
    if not (jobs := history.jobs):
        raise InputError(f"{file}: it has no job that ran" + "; check --fields" * bool(fields))
    tenants = tenant_names(jobs, own[1].tenant_names() if own else ())
    pools = _pools_in(own[1], history) if own else {}
    print_notes(
        f"account {quote(account)} is tenant {name}"
        for account, name in tenants.items()
        if account and account != name
    )
    if out is None:
        print_csv(sys.stdout, TRACE_COLUMNS, trace_rows(jobs, tenants, pools, priority))
        return
    with writing_to(out, (_TRACE, _WAITS, *OUTPUTS), [file]):
        if not own:
            estimate = estimate_cluster(jobs, tenants)
            _write_estimate(out / _CLUSTER, estimate)
            pools = estimate.pools
        write_csv(out / _TRACE, TRACE_COLUMNS, trace_rows(jobs, tenants, pools, priority))
        simulated = replay(*own or read_cluster([out / _CLUSTER]), out, restart_cost, out / _TRACE)
        waits = compare_waits(jobs, simulated)
        write_csv(out / _WAITS, Waits._fields, waits)
    _show(waits)
    if stopped := sum(job.stops > 0 for job in simulated):
        print(
            f"Tidecell stopped {plural(stopped, 'job')} and resumed each from a checkpoint. "
            "If yours keep none, add --no-stops."
        )
    print(f"The report is {out / 'report.html'}, and each job's waits are in {out / _WAITS}")


def _account(history: History) -> list[str]:
    """What became of every record."""
    total = len(history.jobs) + sum(each.count for each in history.skipped.values())
    lines = [f"imported {plural(len(history.jobs), 'job')} from {plural(total, 'record')}"]
    for reason, each in history.skipped.items():
        detail = f": {each.detail}" if each.detail else ""
        lines.append(f"skipped {each.count:,}: {reason}; the first is on line {each.line}{detail}")
    lines += [f"{plural(count, 'job')} {caveat}" for caveat, count in history.caveats.items()]
    return history.notes + lines


def _pools_in(configuration: Configuration, history: History) -> dict[str, str]:
    """A partition is the pool of its name, or the one whose nodes its jobs ran on."""
    nodes = configuration.nodes
    declared = {node.pool for node in nodes.values()}
    found: dict[str, str] = {}
    for job in history.jobs:
        if job.partition in found:
            continue
        if (name := valid_name(job.partition)) in declared:
            found[job.partition] = name
        elif job.hosts and (node := nodes.get(expand_hosts(job.hosts)[0])):
            found[job.partition] = node.pool
    return found


def _write_estimate(path: Path, estimate: Estimate) -> None:
    if path.exists() and path.read_bytes() != estimate.text.encode():
        raise InputError(f"{path} is there already; use it with --cluster {path}, or remove it")
    path.write_text(estimate.text, "utf-8")
    print_notes(
        [
            f"{path} is an estimate, of {estimate.summary}",
            f"correct it and give tenants their guarantees, then add --cluster {path}",
        ]
    )


def _show(waits: Sequence[Waits]) -> None:
    def cells(pairs: list[tuple[float, float]]) -> list[str]:
        slurm, tidecell = map(sorted, zip(*pairs, strict=True))
        figures = (
            fmean(slurm),
            fmean(tidecell),
            percentile(slurm, 0.95),
            percentile(tidecell, 0.95),
        )
        return [f"{len(pairs):,}", *(format_seconds(figure or 0) for figure in figures)]

    by_tenant: dict[str, list[tuple[float, float]]] = {}
    for each in waits:
        if each.tidecell_wait is not None:
            by_tenant.setdefault(each.tenant, []).append((each.slurm_wait, each.tidecell_wait))
    if both := [pair for pairs in by_tenant.values() for pair in pairs]:
        print_by_tenant(
            ("JOBS", "SLURM MEAN", "TIDECELL MEAN", "SLURM P95", "TIDECELL P95"),
            {tenant: cells(pairs) for tenant, pairs in sorted(by_tenant.items())},
            cells(both),
        )
        print("Slurm's waits include what the export does not show: limits, reservations, outages.")
    if left := len(waits) - len(both):
        print(f"The comparison leaves out {plural(left, 'job')} that did not succeed here.")
