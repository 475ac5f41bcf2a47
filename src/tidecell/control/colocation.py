"""Closing the loop on each node: from its signals to harvest, quotas and moves."""

from copy import deepcopy

from tidecell.control import harvesting
from tidecell.control.watching import Measured, NodeWatch, health_of, served_by, use_of
from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import colocation, nodes
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.services import Fleet
from tidecell.messages.actions import Throttle
from tidecell.messages.inputs import Sampled, SetHealth
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.signals import Baseline, NodeSignals
from tidecell.policies.interference import Detector, Figures, Finding, Situation
from tidecell.policies.restraint import Means, Step, is_busy
from tidecell.specs.colocation import Thresholds

_CALM_TO_RECOVER = 3
_TITLES = {"run_queue_delay": "run-queue delay", "cpi": "CPI", "gpu": "batch work's GPU use"}


class Colocation:
    """Takes each node's samples, and acts on what the policies make of them."""

    def __init__(self, baselines: list[Baseline], now: float) -> None:
        self._began = now
        self.watches: dict[str, NodeWatch] = {}
        self._baselines = {(b.service, b.revision, b.cpu_model): deepcopy(b) for b in baselines}

    def baselines(self, engine: Engine) -> list[Baseline]:
        fleets = engine.cluster.fleets
        running = {(id_, each.number) for id_, f in fleets.items() for each in f.record.revisions}
        self._baselines = {key: b for key, b in self._baselines.items() if key[:2] in running}
        return deepcopy(list(self._baselines.values()))

    def sampled(self, engine: Engine, signals: NodeSignals, samples: dict[int, Sampled]) -> None:
        """Act on one node's signals. `samples` has each service's latest load and latency."""
        cluster, now = engine.cluster, engine.outbox.now
        if not (node := cluster.nodes.get(signals.node)):
            return
        _check_gpus(engine, node, signals)
        known = ((cluster.attempts.get(each.attempt), each) for each in signals.replicas)
        measured = {r: each for r, each in known if r and r in r.workload.replicas}
        watch = self.watches.setdefault(node.name, NodeWatch(self._began))
        watch.take_in(now, signals, measured)
        for replica, each in measured.items():
            job = replica.workload.record.job
            cluster.traffic.observe(job, each.cpu or 0.0, each.network, each.disk)
            replica.workload.heavy = cluster.traffic.heavy_in(job)
        harvesting.lend(engine, node, watch, measured, signals.can_harvest)
        self._protect(engine, node, signals, measured, samples)
        _send_quotas(engine, node, watch)
        watch.note(now, signals, measured, samples)

    def _protect(
        self,
        engine: Engine,
        node: Node,
        signals: NodeSignals,
        measured: Measured,
        samples: dict[int, Sampled],
    ) -> None:
        watch = self.watches[node.name]
        fleets: dict[Fleet, Measured] = {}
        jobs: dict[int, Measured] = {}
        for replica, each in measured.items():
            workload, member = replica.workload, replica.workload.record.member
            if workload.fleet and member and member.was_ready:
                fleets.setdefault(workload.fleet, {})[replica] = each
            elif workload.is_batch and replica in workload.replicas:
                jobs.setdefault(workload.id, {})[replica] = each
        uses = {job: use_of(own, signals) for job, own in jobs.items()}
        watch.restraint.follow(uses)
        watch.detectors = {
            f.record.id: watch.detectors.get(f.record.id) or Detector() for f in fleets
        }
        watch.disturbed = {id_: n for id_, n in watch.disturbed.items() if id_ in watch.detectors}
        findings = {
            fleet: finding
            for fleet, own in fleets.items()
            if (finding := self._judge(engine, fleet, own, signals, samples, uses))
        }
        if findings:
            fleet = min(findings, key=lambda each: findings[each].overloaded)
            firm = {
                r: s
                for r, s in measured.items()
                if not r.workload.online and r.workload.id not in jobs
            }
            means = Means(signals.can_throttle, may_move=not engine.cluster.paused)
            if step := watch.restraint.respond(findings[fleet], uses, use_of(firm, signals), means):
                self._respond(engine, node, fleet, findings[fleet], step, uses[step.job])
        else:
            calm = not any(detector.is_alarmed for detector in watch.detectors.values())
            for step in watch.restraint.relax(calm, uses):
                _carry_out(engine, node, step, Reason("calm", f"nothing on {node.name} shows harm"))
        hog = harvesting.memory_hog(engine, watch, signals, measured) if fleets else None
        if hog and hog[0].replicas and not engine.cluster.paused:
            _carry_out(engine, node, Step("move", hog[0].id), hog[1])

    def _judge(
        self,
        engine: Engine,
        fleet: Fleet,
        own: Measured,
        signals: NodeSignals,
        samples: dict[int, Sampled],
        uses: dict[int, Figures],
    ) -> Finding | None:
        id_, service, watch = fleet.record.id, fleet.service, self.watches[signals.node]
        # In a rollout the versions differ for reasons of their own, so the oldest stands for all.
        revision = min(fleet.members[replica.workload].revision for replica in own)
        own = {r: each for r, each in own.items() if fleet.members[r.workload].revision == revision}
        first = next(iter(own))
        node_type = engine.cluster.configuration.node_types[first.node.model.name]
        limits = Thresholds.of(node_type.interference, service.interference)
        if not limits.enabled:
            watch.detectors[id_] = Detector()
            return None
        figures = health_of(own, signals) | served_by(own, samples.get(id_))
        capacity, booked = service.load_for_one(), first.demand.cpu / WHOLE
        if capacity and "load" in figures:
            fullness = figures["load"] / capacity / first.node.model.speed
        else:
            fullness = figures.get("cpu", 0.0) / booked if booked else 0.0
        seen = Situation(
            figures,
            batch_is_busy=bool(watch.restraint.curbs) or any(map(is_busy, uses.values())),
            batch_gpu=max((use["gpu"] for use in uses.values() if "gpu" in use), default=None),
            target_p99=service.slo.p99,
            fullness=fullness,
        )
        key = (id_, revision, signals.cpu_model)
        baseline = self._baselines.setdefault(key, Baseline(*key))
        finding = watch.detectors[id_].observe(engine.outbox.now, seen, baseline, limits)
        if finding and id_ not in watch.disturbed:
            engine.outbox.tell_of(fleet, "disturbed", _evidence("its", signals.node, finding))
        if finding or id_ in watch.disturbed:
            calm = watch.detectors[id_].is_calm
            watch.disturbed[id_] = watch.disturbed[id_] + 1 if calm else 0
            if watch.disturbed[id_] >= _CALM_TO_RECOVER:
                del watch.disturbed[id_]
                message = f"its signals on {signals.node} are as usual again"
                engine.outbox.tell_of(fleet, "recovered", Reason("calm", message, _facts(figures)))
        return finding

    def _respond(
        self, engine: Engine, node: Node, fleet: Fleet, finding: Finding, step: Step, use: Figures
    ) -> None:
        for detector in self.watches[node.name].detectors.values():
            detector.start_afresh()
        reason = _evidence(fleet.mention(f"{fleet!s}'s", "another tenant's"), node.name, finding)
        reason.facts |= {"service": fleet.record.id}
        if step.kind != "give_up":
            reason.facts |= {f"job_{name}": value for name, value in _facts(use).items()}
            _carry_out(engine, node, step, reason)
            return
        # Throttling did not help, so the service itself may have changed. Relearn its baseline.
        self._baselines = {k: b for k, b in self._baselines.items() if k[0] != fleet.record.id}
        message = f"restraining batch work does not help, so it is left alone: {reason}"
        engine.outbox.notice(Reason("interference_unexplained", message, reason.facts), alert=True)


def _carry_out(engine: Engine, node: Node, step: Step, reason: Reason) -> None:
    workload = engine.cluster.workloads[step.job]
    held = f"held to {step.quota:g} CPUs"
    what = {"move": f"moved off {node.name}", "lift": "no longer held back"}.get(step.kind, held)
    if step.kind in ("throttle", "restore"):
        reason.facts["quota"] = step.quota
    if node.pool.spec.mode == "observe":
        code = f"would_{step.kind}"
        if not workload.record.observed or workload.record.observed.code != code:
            reason = Reason(code, f"it would be {what}, as {reason}", reason.facts)
            workload.record.observed = reason
            engine.outbox.tell(workload, "observed", reason)
        return
    reason.reword(f"it is {what}, as {reason}")
    if step.kind == "move":
        colocation.move(engine, workload, node, reason)
    else:
        engine.outbox.tell(workload, "throttled" if step.kind == "throttle" else "restored", reason)


def _send_quotas(engine: Engine, node: Node, watch: NodeWatch) -> None:
    quotas = harvesting.quotas_of(engine, node, watch)
    curbs = {} if node.pool.spec.mode == "observe" else watch.restraint.curbs
    for job, curb in curbs.items():
        here = [r.attempt for r in node.replicas() if r.workload.id == job and r.attempt]
        for attempt in here:
            each = curb.quota / len(here)
            quotas[attempt] = min(each, quotas.get(attempt, each))
    if quotas != watch.quotas:
        watch.quotas = quotas
        engine.outbox.actions.append(Throttle(node.name, dict(quotas)))


def _check_gpus(engine: Engine, node: Node, signals: NodeSignals) -> None:
    most = engine.cluster.settings.max_outside_gpu_share * node.model.card_memory
    outside = set(node.condition.outside_gpus)
    for each in (each for each in signals.gpus if each.gpu in node.model.card_of):
        if each.fault and each.gpu not in node.condition.broken_gpus:
            change = SetHealth(node.name, True, (each.gpu,))
            nodes.set_health(engine, change, each.fault, kill=not each.work_may_finish)
        if each.outside_memory is not None and node.model.card_memory:
            if each.outside_memory > most:
                outside.add(each.gpu)
            else:
                outside.discard(each.gpu)
    # A platform's count of foreign GPUs wins, since it includes users that hold no memory yet.
    if "gpu" not in node.condition.outside:
        nodes.cede_gpus(engine, node, tuple(sorted(outside)))


def _evidence(whose: str, node: str, finding: Finding) -> Reason:
    def told(name: str) -> str:
        usual = finding.usual.get(name)
        text = (
            f"{_TITLES.get(name, name.replace('_', ' '))} is {_shown(name, finding.figures[name])}"
        )
        return text if usual is None else f"{text} (usually {_shown(name, max(0.0, usual))})"

    message = (
        f"on {node} {whose} {told(finding.symptom)}, {' and '.join(map(told, finding.witnesses))}"
    )
    message += "; its own load is high too" if finding.overloaded else ""
    usual = {f"usual_{name}": value for name, value in _facts(finding.usual).items()}
    return Reason("interference", message, _facts(finding.figures) | usual | {"node": node})


def _shown(name: str, value: float) -> str:
    if name in ("p95", "p99"):
        return f"{value * 1000:,.1f}ms"
    return f"{value:.2f}" if name in ("cpi", "cache_misses") else f"{value:.0%}"


def _facts(figures: Figures) -> Facts:
    return {name: float(f"{value:.4g}") for name, value in figures.items()}
