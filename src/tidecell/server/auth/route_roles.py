"""The least that a user must be for each route. Routes then keep to the user's own subtree."""

from typing import Annotated, NamedTuple

from fastapi import Depends, Request
from fastapi.requests import HTTPConnection

from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import ForbiddenError
from tidecell.server.auth.audit import ACTOR
from tidecell.server.auth.job_tokens import BY_A_JOB


class Rule(NamedTuple):
    """The least role for a route, and whether it must be over the whole cluster."""

    role: UserRole | None  # None is anyone, and the gate must know its path.
    whole: bool = False  # Its answer cannot be narrowed, so the subtree must be the whole cluster.


_ROUTES = {
    Rule(None): "show_sign_in sign_in begin_oidc finish_oidc get_asset",
    Rule(UserRole.VIEWER): """
        get_status get_self revoke_token list_tokens list_documents list_tenants list_decisions
        list_nodes get_node_signals list_node_checks get_node_health list_queue
        list_jobs summarise_jobs get_job explain_job read_logs stay_following list_job_decisions
        list_services get_service resolve_service explain_service read_service_logs
        list_service_decisions list_sessions list_events get_event review_event
        list_requests get_request get_bill get_report get_sla create_link sign_out
        show_map get_map show_tenants show_workloads show_workload show_services show_service
        show_node show_calendar show_review show_costs get_bill_csv get_job_log get_service_log
    """,
    Rule(UserRole.VIEWER, whole=True): "get_metrics configure_traefik",
    Rule(UserRole.MEMBER): """
        submit_job cancel_job delete_job apply_documents get_archive put_archive create_token
        start_session end_session
        scale_service import_history delete_service delete_event delete_request show_submit
        update_jobs hold_jobs release_jobs requeue_jobs rerun_jobs cancel_jobs
        show_quota_form
        read_files assess_job_deletion assess_service_deletion
        exec_command forward_port
    """,
    Rule(UserRole.TENANT_ADMIN): """
        approve_event delete_document assess_request approve_request refuse_request
        list_users put_user delete_user
    """,
    Rule(UserRole.ADMIN): """
        cordon_node drain_node uncordon_node set_node_health pause_evictions resume_evictions
        list_audit watch_routes report_traffic try_channel invite_machines remove_node
    """,
}
RULES = {name: rule for rule, names in _ROUTES.items() for name in names.split()}
# All that a job's own token may do. It reads no logs or files, and makes no other credential.
_FOR_JOBS = """
    get_status get_self list_documents list_tenants list_nodes summarise_jobs get_job submit_job
    update_jobs hold_jobs release_jobs requeue_jobs rerun_jobs cancel_jobs
"""
FOR_JOBS = frozenset(_FOR_JOBS.split())


def check_role(request: HTTPConnection) -> None:
    """It is called before every route. One with no rule is for nobody."""
    user: User = request.scope["user"]
    name = request.scope["route"].name
    rule = RULES.get(name)
    if rule and not rule.role:
        return
    if not (rule and rule.role and user.is_at_least(rule.role)) or (rule.whole and user.tenant):
        needs = (
            f"the role {rule.role}{' over the whole cluster' * rule.whole}" if rule else "a rule"
        )
        raise ForbiddenError(f"{user.name} is a {user.role}, and that needs {needs}")
    if request.scope["is_job"] and name not in FOR_JOBS:
        raise ForbiddenError("a job's own token only submits, lists and changes jobs")
    BY_A_JOB.set(request.scope["is_job"])
    query = request.scope["query_string"].decode("latin-1")
    ACTOR.set((user.name, name, "?".join(filter(None, (request.scope["path"], query)))[:1000]))


async def _user(request: Request) -> User:
    user: User = request.scope["user"]
    return user


TheUser = Annotated[User, Depends(_user)]


def scope_for(user: User, tenant: str | None) -> str:
    """The tenant that was asked about, or else the user's own."""
    if tenant and not user.covers(tenant):
        raise ForbiddenError(f"{user.name} may see only {user.tenant} and what is beneath it")
    return tenant or user.tenant
