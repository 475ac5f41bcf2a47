"""The lane of each route that reads much."""

from collections.abc import Callable
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from tidecell.server.api.redaction import reader
from tidecell.server.lanes import Lane, Lanes

ROUTES = {
    "listings": """
        list_jobs list_decisions list_job_decisions list_service_decisions list_audit list_queue
        list_nodes list_tenants list_documents list_services list_events get_event get_metrics
        summarise_jobs list_sessions show_workloads show_calendar assess_job_deletion
    """,
    "reports": "get_bill get_bill_csv get_sla get_report show_costs review_event show_review",
}


def paced(router: APIRouter, lanes: Lanes) -> APIRouter:
    """It changes the router, which must be the app's own copy."""
    lane_of = {name: getattr(lanes, k) for k, names in ROUTES.items() for name in names.split()}
    for route in router.routes:
        if isinstance(route, APIRoute) and route.name in lane_of:
            route.endpoint = _in_lane(route.endpoint, lane_of[route.name])
    return router


def _in_lane(endpoint: Callable[..., Any], lane: Lane) -> Callable[..., Any]:
    @wraps(endpoint)
    async def in_turn(**arguments: Any) -> Any:
        async with lane.turn(reader().name):
            if iscoroutinefunction(endpoint):
                return await endpoint(**arguments)
            return await run_in_threadpool(endpoint, **arguments)

    return in_turn
