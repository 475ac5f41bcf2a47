"""The HTTP API."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from tidecell.server import (
    archive_routes,
    calendar_routes,
    cluster_routes,
    job_routes,
    service_routes,
)
from tidecell.server.guards import guard
from tidecell.server.models import Problem
from tidecell.server.serving import Serving
from tidecell.server.writer import Writer


def create_app(writer: Writer, serving: Serving, token: str) -> FastAPI:
    app = FastAPI(
        title="Tidecell",
        version=version("tidecell"),
        # The pages that FastAPI offers for the document load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        responses={status: {"model": Problem} for status in ("4XX", "503")},
        generate_unique_id_function=lambda route: route.name,
        dependencies=[Depends(HTTPBearer())],  # For the document; `guard` checks the token.
    )
    app.state.writer, app.state.serving = writer, serving
    guard(app, token)
    for module in (job_routes, service_routes, calendar_routes, cluster_routes, archive_routes):
        app.include_router(module.router, prefix="/v1")
    return app
