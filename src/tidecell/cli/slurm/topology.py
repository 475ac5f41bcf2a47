"""What `tidecell import topology` makes of Slurm's files: a Topology, and Nodes with labels."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from tidecell.cli.terminal import note
from tidecell.specs import Configuration, InputError
from tidecell.specs.files import MAX_FILE_BYTES, read_documents
from tidecell.specs.hostlists import compress_hosts
from tidecell.specs.quantities import plural
from tidecell.specs.reading.slurm_levels import Tier, levels_of
from tidecell.specs.reading.slurm_topology import network_in
from tidecell.specs.reading.texts import read_text
from tidecell.specs.reading.yaml_data import parse_yaml

_LABEL = "tidecell.io/{}".format
_SEPARATOR = re.compile(r"^---(?:\s+|\Z)", re.M)
_LONGEST_LIST = 200

_Fields = dict[str, Any]  # Those of a Nodes document, apart from its names.


def import_slurm_topology(text: str, source: str, cluster: list[Path], type_name: str) -> None:
    """With `cluster`, it prints the other documents of those files too."""
    network = network_in(text, source)
    levels = levels_of(network)
    listed = dict.fromkeys(node for tier in levels.values() for node in tier)
    nodes: dict[str, _Fields] = {name: {"type": type_name} if type_name else {} for name in listed}
    if cluster:
        nodes = _declared_in(cluster)
        if listed.keys().isdisjoint(nodes):
            raise InputError(f"{source}: the cluster has none of its nodes, {_some(listed)}")
        for names, what in (
            (listed.keys() - nodes.keys(), "not in the cluster, and so left out"),
            (nodes.keys() - listed.keys(), f"not in {source}, and so left as before"),
        ):
            network.notes += [f"{what}: {_some(names)}"] if names else []
    documents: list[_Fields] = [
        {"kind": "Topology", "levels": {level: _LABEL(level) for level in levels}}
    ]
    documents += _grouped({name: _placed(name, own, levels) for name, own in nodes.items()})
    written = (
        yaml.safe_dump(each, sort_keys=False, default_flow_style=None, width=2**30)
        for each in documents
    )
    print("---\n".join([*_others_in(cluster), *written]), end="")
    counts = (plural(len(set(tier.values())), level) for level, tier in levels.items())
    for each in (f"read {plural(len(listed), 'node')} in {', '.join(counts)}", *network.notes):
        note(each)


def _declared_in(files: list[Path]) -> dict[str, _Fields]:
    documents = read_documents(files)
    try:
        nodes = Configuration().applying(documents.declarations).nodes
    except InputError as error:
        raise documents.locate(error) from None
    return {name: node.model_dump(exclude_defaults=True) for name, node in nodes.items()}


def _placed(name: str, fields: _Fields, levels: dict[str, Tier]) -> _Fields:
    if not (own := {_LABEL(level): tier[name] for level, tier in levels.items() if name in tier}):
        return fields
    # A `rack` key would overrule the label.
    kept = {key: value for key, value in fields.items() if key != "rack"}
    return kept | {"labels": kept.get("labels", {}) | own}


def _grouped(nodes: dict[str, _Fields]) -> Iterator[_Fields]:
    alike: dict[str, list[str]] = {}
    for name, fields in nodes.items():
        alike.setdefault(repr(fields), []).append(name)
    for names in alike.values():
        yield {"kind": "Nodes", "names": compress_hosts(names)} | nodes[names[0]]


def _others_in(files: list[Path]) -> Iterator[str]:
    """Their documents as they are written, apart from those that are replaced."""
    for file in files:
        for text in _SEPARATOR.split(read_text(file, MAX_FILE_BYTES)):
            kinds = {each.data["kind"].lower() for each in parse_yaml(text, str(file))}
            if text.strip() and kinds.isdisjoint(("nodes", "topology")):
                yield text.rstrip("\n") + "\n"


def _some(names: Iterable[str]) -> str:
    text = compress_hosts(names)
    return text if len(text) <= _LONGEST_LIST else f"{text[:_LONGEST_LIST]}..."
