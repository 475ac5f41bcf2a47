"""`/metrics`: the scheduler's own service levels, for Prometheus."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tidecell.ledger.sla import Sla, Spread, fragmentation, sla_for
from tidecell.server.api.parameters import TheWriter
from tidecell.server.writer import Writer

router = APIRouter(tags=["bills and reports"])

_WINDOW = 3600.0
_PRIORITIES = ("P0", "P1", "P2", "P3")
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_IN_BASE_UNITS = {"gpu": 1e-3, "cpu": 1e-3, "memory": 2**20}


@dataclass(slots=True)
class _Page(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


@router.get("/metrics", response_class=Response)
async def get_metrics(writer: TheWriter) -> Response:
    now = time.time()
    sla = await asyncio.to_thread(sla_for, writer.store, now - _WINDOW, now)
    metrics = [*_queues(writer, now), *_allocation(writer), *_last_hour(sla)]
    is_refused = {(): float(bool(writer.governance.refusal))}
    metrics.append(_gauge("configuration_refused", "1 if that in ConfigMaps is.", "", is_refused))
    return Response(generate_latest(_Page(metrics)), media_type=_TEXT)


def _queues(writer: Writer, now: float) -> Iterator[Metric]:
    waits = writer.core.waiting_since()
    since = {(priority,): waits.get(priority, []) for priority in _PRIORITIES}
    yield _gauge(
        "waiting_jobs", "Jobs in a queue.", "priority", {p: len(s) for p, s in since.items()}
    )
    longest = {priority: now - min(times, default=now) for priority, times in since.items()}
    yield _gauge("longest_wait_seconds", "Of the jobs that wait now.", "priority", longest)
    short = {(r.document.key, r.document.tier): float(r.short) for r in writer.core.services()}
    yield _gauge("service_short", "1 if it has replicas waiting or on loan.", "service tier", short)


def _allocation(writer: Writer) -> Iterator[Metric]:
    tenants, nodes = writer.core.tenants(), writer.core.nodes()
    kinds = ("guaranteed", "shortfall", "seated", "borrowed")
    gpus = {(each.name, kind): getattr(each, f"gpu_{kind}") for each in tenants for kind in kinds}
    yield _gauge("tenant_gpus", "With its descendants'.", "tenant kind", gpus)
    yield _gauge("nodes", "By state.", "pool state", Counter((n.pool, n.state) for n in nodes))
    stranded = {(pool,): share for pool, share in fragmentation(nodes).items()}
    yield _gauge("fragmentation_ratio", "Of free GPUs, those on nodes in use.", "pool", stranded)
    allocated: dict[tuple[str, ...], float] = {}
    used: dict[tuple[str, ...], float] = {}
    for held in writer.meter.held_now():
        measured = writer.meter.latest.get(held.attempt, held.amounts)
        for resource, unit in _IN_BASE_UNITS.items():
            key = held.holder.tenant, resource
            allocated[key] = allocated.get(key, 0.0) + getattr(held.amounts, resource) * unit
            used[key] = used.get(key, 0.0) + getattr(measured, resource) * unit
    yield _gauge(
        "allocated", "GPUs, CPUs and bytes that replicas hold.", "tenant resource", allocated
    )
    yield _gauge(
        "used", "What they use. What is not measured counts as used.", "tenant resource", used
    )


def _last_hour(sla: Sla) -> Iterator[Metric]:
    waits = {
        (p, *key): value for p, each in sla.waits.items() for key, value in _quantiles(each).items()
    }
    yield _gauge("wait_seconds", "Of the last hour's starts.", "priority percentile", waits)
    yield _gauge(
        "scale_seconds",
        "To have more replicas ready, in the last hour.",
        "percentile",
        _quantiles(sla.time_to_scale),
    )
    yield _gauge("recent_evictions", "In the last hour.", "", {(): sla.evictions})
    yield _gauge(
        "recent_lost_gpu_seconds", "To the last hour's evictions.", "", {(): sla.lost.gpu * 3600}
    )
    yield _gauge(
        "recent_interference",
        "Times that a service was disturbed in the last hour.",
        "",
        {(): sla.interference},
    )


def _quantiles(spread: Spread) -> dict[tuple[str], float]:
    return {(key[1:],): getattr(spread, key) for key in ("p50", "p95", "p99") if spread.count}


def _gauge(name: str, about: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"tidecell_{name}", about, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family
