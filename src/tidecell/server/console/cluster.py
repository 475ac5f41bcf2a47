"""The pages of the cluster's map, its nodes and its tenants."""

import asyncio
import json
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response

from tidecell.control import Core
from tidecell.messages.status import NodeStatus, Occupant, TenantStatus
from tidecell.server.api.parameters import TheWriter
from tidecell.server.api.views import decision_view
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.console.cache import PageCache, ThePageCache
from tidecell.server.console.rendering import render
from tidecell.server.writer import Writer
from tidecell.specs.levels import path_of
from tidecell.specs.tenants import is_within

router = APIRouter(include_in_schema=False)

_NODES_AT_ONCE = 16
_LATEST, _FIRST_IN_QUEUE = 12, 50


@router.get("/")
async def show_map(request: Request, writer: TheWriter, user: TheUser) -> Response:
    story = await asyncio.to_thread(writer.store.story, None, 0, _LATEST, user.tenant, True)
    latest = [decision_view(*each) for each in story]
    unwell = writer.core.unwell_nodes()
    return render(request, "map", latest=latest, paused=writer.core.paused, unwell=unwell)


@router.get("/map.json")
async def get_map(writer: TheWriter, user: TheUser, page_cache: ThePageCache) -> Response:
    text = await page_cache.at(("map", user.tenant), lambda: _map_of(writer.core, user.tenant))
    return Response(text, media_type="application/json", headers={"Cache-Control": "no-store"})


@router.get("/nodes/{node}")
async def show_node(request: Request, writer: TheWriter, node: str) -> Response:
    health, configuration = writer.core.health(node), writer.core.configuration
    levels = configuration.levels()
    domains = zip(levels, path_of(configuration.nodes[health.node], levels), strict=True)
    return render(request, "node", health=health, domains=[each for each in domains if each[1]])


@router.get("/tenants")
async def show_tenants(
    request: Request, writer: TheWriter, user: TheUser, page_cache: ThePageCache
) -> Response:
    every, scope = await tenants_in(writer, page_cache), user.tenant
    queue = await page_cache.at(
        ("queue", scope), lambda: writer.core.waiters(scope, _FIRST_IN_QUEUE)
    )
    tree = sorted((t for t in every if user.covers(t.name)), key=lambda t: t.name.split("/"))
    return render(request, "tenants", tenants=tree, queue=queue)


async def tenants_in(writer: Writer, page_cache: PageCache) -> list[TenantStatus]:
    return await page_cache.at("tenants", lambda: writer.core.tenants(with_root=True))


async def _map_of(core: Core, scope: str) -> bytes:
    """A few nodes at a time, so that the writer has its turns meanwhile."""
    layout, parts = core.layout(), []
    while nodes := [_node(*each, scope) for each in islice(layout, _NODES_AT_ONCE)]:
        parts.append(json.dumps(nodes, separators=(",", ":"))[1:-1])
        await asyncio.sleep(0)
    return f"[{','.join(parts)}]".encode()


def _node(node: NodeStatus, occupants: list[Occupant], scope: str) -> dict[str, Any]:
    return {
        "name": node.name,
        "pool": node.pool,
        "domains": [f"{level} {name}" for level, name in node.domains.items()],
        "state": node.state,
        "gpus": node.gpu,
        "cpu": [node.cpu_used, node.cpu],
        "broken": node.broken_gpus + node.quarantined_gpus,
        "outside": node.outside_gpus,
        "leaving": node.gpu_leaving,
        "work": [
            [each.kind, each.gpus, each.share, each.online]
            + [each.workload, each.name, each.tenant, each.priority] * is_within(each.tenant, scope)
            for each in occupants
            if each.gpus
        ],
    }
