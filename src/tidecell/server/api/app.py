"""The HTTP API and the console."""

from collections.abc import Collection
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer

from tidecell.server import summaries
from tidecell.server.api import (
    archive_routes,
    calendar_routes,
    cluster_routes,
    file_routes,
    job_routes,
    ledger_routes,
    log_routes,
    metrics,
    quota_routes,
    service_routes,
    session_routes,
    user_routes,
)
from tidecell.server.api.followers import Followers
from tidecell.server.api.models import Problem
from tidecell.server.api.pacing import paced
from tidecell.server.api.problems import handle_problems
from tidecell.server.api.redaction import note_reader, redacting
from tidecell.server.auth.middleware import AuthMiddleware, Keys
from tidecell.server.auth.route_roles import check_role
from tidecell.server.auth.sessions import Sessions
from tidecell.server.console import (
    calendar,
    cluster,
    costs,
    logs,
    services,
    signing_in,
    single_sign_on,
    workloads,
)
from tidecell.server.console.cache import PageCache
from tidecell.server.entering import routes as entering
from tidecell.server.entering.visits import Visits
from tidecell.server.job_changes import routes as job_changes
from tidecell.server.notices import routes as channel_routes
from tidecell.server.services.serving import Serving
from tidecell.server.writer import Writer

_OF_WORK = job_routes, file_routes, service_routes, log_routes, calendar_routes, archive_routes
_OF_LIVE_WORK = entering, session_routes, summaries
_OF_THE_CLUSTER = cluster_routes, user_routes, quota_routes, ledger_routes, channel_routes
_PAGES = signing_in, single_sign_on, cluster, workloads, services, calendar, costs, logs
ROUTERS = [
    *((each.router, "/v1") for each in (job_changes, *_OF_WORK, *_OF_LIVE_WORK, *_OF_THE_CLUSTER)),
    *((each.router, "") for each in (metrics, *_PAGES)),
]


class _BeforeEveryRoute(HTTPBearer):
    """One dependency, since FastAPI takes longer to resolve each than these take to run.

    Its base class only tells the OpenAPI document of the token, which `AuthMiddleware` checks.
    """

    async def __call__(self, request: HTTPConnection) -> None:
        check_role(request)
        note_reader(request)


def create_app(
    writer: Writer,
    serving: Serving,
    followers: Followers,
    token: str,
    sessions: Sessions,
    names: Collection[str],
) -> FastAPI:
    app = FastAPI(
        title="Tidecell",
        version=version("tidecell"),
        # The pages that FastAPI offers for the document load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        responses={status: {"model": Problem} for status in ("4XX", "503")},
        generate_unique_id_function=lambda route: route.name,
        dependencies=[Depends(_BeforeEveryRoute(scheme_name="HTTPBearer"))],
    )
    app.state.writer, app.state.serving, app.state.followers = writer, serving, followers
    app.state.keys, app.state.sessions, app.state.page_cache = (
        Keys(token, writer),
        sessions,
        PageCache(),
    )
    app.state.visits = Visits()
    app.add_middleware(AuthMiddleware, keys=app.state.keys, sessions=sessions, names=names)
    handle_problems(app)
    for router, prefix in ROUTERS:
        app.include_router(paced(redacting(router), writer.lanes), prefix=prefix)
    return app
