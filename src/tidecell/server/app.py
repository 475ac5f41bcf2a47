"""The HTTP API."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from tidecell.server import (
    archive_routes,
    calendar_routes,
    cluster_routes,
    job_routes,
    ledger_routes,
    metrics,
    quota_routes,
    service_routes,
    user_routes,
)
from tidecell.server.guards import guard
from tidecell.server.models import Problem
from tidecell.server.rules import user_of
from tidecell.server.serving import Serving
from tidecell.server.writer import Writer

_OF_WORK = job_routes, service_routes, calendar_routes, archive_routes
_OF_THE_CLUSTER = cluster_routes, user_routes, quota_routes, ledger_routes
ROUTERS = [*((each.router, "/v1") for each in (*_OF_WORK, *_OF_THE_CLUSTER)), (metrics.router, "")]


def create_app(writer: Writer, serving: Serving, token: str) -> FastAPI:
    app = FastAPI(
        title="Tidecell",
        version=version("tidecell"),
        # The pages that FastAPI offers for the document load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        responses={status: {"model": Problem} for status in ("4XX", "503")},
        generate_unique_id_function=lambda route: route.name,
        # The first is for the document, since `guard` checks the token.
        dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(user_of)],
    )
    app.state.writer, app.state.serving = writer, serving
    guard(app, token, writer)
    for router, prefix in ROUTERS:
        app.include_router(router, prefix=prefix)
    return app
