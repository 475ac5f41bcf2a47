"""Warning tenants of their budgets, and holding back the work of those that are spent."""

import asyncio
import time
from dataclasses import replace
from decimal import Decimal

from tidecell.ledger.bills import bill_for
from tidecell.ledger.periods import day_of, month_of
from tidecell.messages.inputs import HoldBack
from tidecell.messages.metering import Query
from tidecell.messages.reasons import Reason
from tidecell.server.batch import Batch
from tidecell.server.writer import Writer
from tidecell.specs import Configuration


class Budgets:
    """Compares each tenant's spending with its budget."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._has_held = True  # An earlier server may have.

    async def check(self, configuration: Configuration) -> None:
        budgets = {each.name: each.budget for each in configuration.tenants if each.budget}
        if not (budgets or self._has_held):
            return
        now, spent, currency = time.time(), dict[str, Decimal](), ""
        if budgets:
            query, prices = Query((), *month_of(now), now), configuration.prices.values()
            bill = await asyncio.to_thread(bill_for, self._writer.store, prices, query)
            spent, currency = {each.tenant: each.total for each in bill.tenants}, bill.currency

        def step(batch: Batch) -> None:
            warned, held = {}, set()
            for tenant, budget in budgets.items():
                amount = spent.get(tenant, Decimal())
                is_over = amount >= budget.monthly
                if is_over and budget.hold:
                    held.add(tenant)
                if is_over or amount >= budget.monthly * Decimal(str(budget.warn)):
                    code = "budget_spent" if is_over else "budget_warning"
                    warned[tenant] = f"{day_of(now)[:7]} {code}"
                    message = (
                        f"{tenant} has spent {amount} of {budget.monthly:f} {currency} this month"
                    )
                    message += ", so its new P2 and P3 jobs wait" * (tenant in held)
                    if warned[tenant] != batch.governance.warned.get(tenant):
                        batch.alert(Reason(code, message, {"tenant": tenant}))
            if warned != batch.governance.warned:
                batch.governance = replace(batch.governance, warned=warned)
            batch.accept(HoldBack(frozenset(held)))

        await self._writer.perform(step)
        self._has_held = bool(budgets)
