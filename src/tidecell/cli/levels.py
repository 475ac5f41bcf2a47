"""What `tidecell get topology` lists: the levels above the node, or the domains of one."""

from typing import TYPE_CHECKING

from tidecell.cli.terminal import Data
from tidecell.specs import InputError, Node, Topology
from tidecell.specs.errors import quote, suggest
from tidecell.specs.hostlists import compress_hosts
from tidecell.specs.levels import levels_for

if TYPE_CHECKING:
    from tidecell.client.client import Client

_Path = tuple[tuple[str, str], ...]  # A domain's level and name, after those that it lies in.


def levels_in(client: "Client") -> list[Data]:
    """Those that are in force, largest first, whether or not a Topology names them."""
    nodes = client.nodes()
    stated = next(map(Topology.model_validate, client.documents("Topology")), None)
    used = {label for node in nodes for label in node["labels"]}
    items = []
    for level, labels in levels_for(
        stated, [Node(type="any", labels=dict.fromkeys(used, ""))]
    ).items():
        domains, is_stated = _domains_at(level, nodes), bool(stated and level in stated.levels)
        if domains or is_stated:
            named = [label for label in labels if is_stated or label in used]
            counts = {"domains": len(domains), "nodes": sum(map(len, domains.values()))}
            items.append({"name": level, "labels": named, **counts})
    return items


def domains_in(client: "Client", level: str) -> list[Data]:
    if not (domains := _domains_at(level, client.nodes())):
        known = [each["name"] for each in levels_in(client)]
        if level not in known:
            raise InputError(f"there is no level {quote(level)}{suggest(level, known)}")
    return [
        {
            "name": path[-1][1],
            "within": dict(path[:-1]),
            "nodes": compress_hosts(node["name"] for node in nodes),
            **{key: sum(node[key] for node in nodes) for key in ("gpu", "gpu_seated", "gpu_lent")},
            "owners": sorted({owner for node in nodes for owner in node["owners"]} - {""}),
        }
        for path, nodes in domains.items()
    ]


def _domains_at(level: str, nodes: list[Data]) -> dict[_Path, list[Data]]:
    found: dict[_Path, list[Data]] = {}
    for node in nodes:
        if level in (own := node["domains"]):
            found.setdefault(tuple(own.items())[: list(own).index(level) + 1], []).append(node)
    return found
