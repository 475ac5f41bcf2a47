"""Filling the console's templates, and the files that they load."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from pathlib import Path
from time import time

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tidecell.messages.access import UserRole
from tidecell.messages.exit_codes import signal_words
from tidecell.reports import charts
from tidecell.server.api.redaction import shown_to
from tidecell.server.auth.sessions import label_of
from tidecell.specs.quantities import (
    format_cells,
    format_resource,
    format_seconds,
    format_size,
    plural,
)

_HEADERS = {
    # Bars have their widths inline. No script runs but those that the server has as files.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def render(request: Request, page: str, status: int = 200, /, **values: object) -> HTMLResponse:
    user = request.scope["user"]
    may = {role.name.lower(): bool(user and user.is_at_least(role)) for role in UserRole}
    session = label_of(cookie) if user and (cookie := request.scope["cookie"]) else ""
    shared = {"user": user, "session": session, "may": may, "status": status, "now": time()}
    text = _templates().get_template(f"{page}.html").render(shared | shown_to(user, values))
    return HTMLResponse(text, status, _HEADERS)


@cache
def assets() -> dict[str, Path]:
    static = Path(__file__).with_name("static")
    return charts.ASSETS | {path.name: path for path in static.iterdir()}


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("tidecell.server.console"),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
    )
    templates.filters |= {
        "plural": plural,
        "cells": lambda guarantee: format_cells(dict(guarantee)),
        "size": format_size,
        "signal": signal_words,
        "resource": format_resource,
        "span": lambda seconds: "" if seconds is None else format_seconds(max(0.0, seconds)),
        "number": _number,
        "when": _when,
    }
    return templates


def _number(value: float | Decimal | None) -> str:
    if value is None:
        return ""
    if 0 < value < 0.005:
        return "<0.01"
    return f"{value:,.0f}" if abs(float(value)) >= 100 else f"{round(float(value), 2):g}"


def _when(seconds: float) -> Markup:
    """The script puts it in the reader's time zone."""
    moment = datetime.fromtimestamp(seconds, UTC)
    text = moment.isoformat(timespec="seconds"), f"{moment:%Y-%m-%d %H:%M:%S} UTC"
    return Markup('<time datetime="{}">{}</time>').format(*text)
