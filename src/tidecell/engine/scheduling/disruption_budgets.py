"""Finding the disruption budget that keeps a workload from its seats."""

from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason


def holding_up(cluster: Cluster, workload: Workload, now: float) -> Reason | None:
    """Why the workload has no seats, if it would have them but for a budget."""
    if not (workload.queue.pool.budgeted and workload.queue.chain):
        return None
    plan, wanted = Plan(now), workload.shape.minimum
    made = Allocation(cluster, workload, wanted, plan, seats=True, heeds_budgets=False).make()
    victims = [victim.workload for victim in plan.victims] if made else []
    plan.roll_back()
    if not (kept := next((each for each in victims if each.budget or each.do_not_disrupt), None)):
        return None
    name = kept.budget or "do-not-disrupt"
    guard = name_budget(name, kept) if kept.budget else f"the annotation {name}"
    message = f"{guard} does not let {kept} be evicted for it"
    return Reason("held_by_budget", message, {"budget": name, "victim": kept.public_id})


def name_budget(name: str, protected: Workload) -> str:
    return protected.mention(f"the disruption budget {name}", "a disruption budget")
