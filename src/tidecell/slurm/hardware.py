"""The cluster's nodes, for the options that can be understood only by knowing them."""

import re
import socket
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tidecell.slurm.api import Api, Data
from tidecell.slurm.arguments import Options
from tidecell.slurm.program import warn
from tidecell.specs.errors import InputError, quote, suggest
from tidecell.specs.hostlists import NOT_NODES, ONLY_NODES, compress_hosts, expand_hosts
from tidecell.specs.quantities import parse_size


class Size(NamedTuple):
    """All that a job can have of one node."""

    gpus: int
    cpus: int
    memory: int


class Hardware:
    """Nothing is asked of the server until it is needed."""

    def __init__(self, api: Api) -> None:
        self._api = api

    @cached_property
    def nodes(self) -> list[Data]:
        return list(self._api.items("/nodes"))

    @cached_property
    def types(self) -> dict[str, Data]:
        return {each["name"]: each for each in self._api.items("/documents/NodeType")}

    @cached_property
    def pools(self) -> list[str]:
        return [each["name"] for each in self._api.items("/documents/Pool")]

    @property
    def default_pool(self) -> str | None:
        """For a tenant that does not own cells in just one."""
        return self.pools[0] if len(self.pools) == 1 else "default" * ("default" in self.pools)

    def name_of(self, host: str) -> str:
        """One machine is the node `local`, which its scripts know by its host name."""
        own = socket.gethostname()
        is_local = [node["name"] for node in self.nodes] == ["local"]
        return "local" if is_local and host in (own, own.partition(".")[0]) else host

    def model_of(self, node: Data) -> str:
        return str(self.types[node["type"]]["gpu_model"]).lower() if node["gpu"] else ""

    def size_of(self, node: Data) -> Size:
        kind = self.types[node["type"]]
        cpus, memory = (kind["least"][name] or kind[name] for name in ("cpu", "memory"))
        return Size(node["gpu"], max(1, int(cpus)), parse_size(memory) >> 20 << 20)

    def features_of(self, node: Data) -> list[str]:
        """Its GPU model, and the labels that are `true`."""
        flags = (key for key, value in node["labels"].items() if value == "true")
        return [*filter(None, [self.model_of(node)]), *flags]

    def models_named(self, name: str) -> set[str]:
        """Sites write `a100`, `nvidia_a100` or `rtx_4090`. An `a100_80gb` is not just any A100."""
        plain = re.sub("[^a-z0-9]|nvidia|tesla|geforce", "", name.lower())
        models = {str(each["gpu_model"]).lower() for each in self.types.values() if each["gpu"]}
        return {each for each in models if re.sub("[^a-z0-9]", "", each) == plain}


class Choice:
    """The nodes that a job's options allow, as a pool, GPU models and a selector."""

    def __init__(self, hardware: Hardware, options: Options, model: str | None) -> None:
        self._hardware = hardware
        self.pool = self._pool_among(options.listed("partition"))
        self.models: set[str] = set()
        self.selector: dict[str, str] = {}
        if model:
            self._keep_models([model], "Invalid generic resource (gres) specification")
        for term in filter(None, re.split("[&,]", options.get("constraint", "").strip())):
            self._require(term.strip())
        self._labels = dict(self.selector)
        self._names: set[str] | None = None
        self.named = named_nodes(options)
        self._keep_nodes(self.named, options.read("exclude", hosts_in) or [])

    def nodes(self) -> list[Data]:
        hardware = self._hardware
        pool = self.pool or hardware.default_pool
        return [
            node
            for node in hardware.nodes
            if (not pool or node["pool"] == pool)
            and (not self.models or hardware.model_of(node) in self.models)
            and (self._names is None or node["name"] in self._names)
            and self._labels.items() <= node["labels"].items()
        ]

    def sizes(self) -> list[Size]:
        """One for each of its nodes."""
        nodes = self.nodes()
        of_types = {
            name: self._hardware.size_of(n) for name, n in {n["type"]: n for n in nodes}.items()
        }
        return [of_types[node["type"]] for node in nodes]

    def _pool_among(self, names: list[str]) -> str | None:
        if not names[1:]:
            return next(iter(names), None)
        pool = next((name for name in names if name in self._hardware.pools), names[0])
        warn(f"a job waits in one partition, so of --partition it takes {pool}")
        return pool

    def _keep_models(self, names: list[str], fault: str) -> None:
        found = {model for name in names for model in self._hardware.models_named(name)}
        if not (found := found & self.models if self.models else found):
            known = {each["gpu_model"].lower() for each in self._hardware.types.values()} - {""}
            raise InputError(
                f"{fault}: no GPU here is {quote('|'.join(names))}{suggest(names[0], known)}"
            )
        self.models = found

    def _require(self, term: str) -> None:
        """A feature is a GPU model, `KEY=VALUE`, a label that is `true`, or a label's value."""
        fault = "Invalid feature specification"
        if "*" in term:
            raise InputError(f"a count in --constraint ({term}) is not supported by Tidecell")
        choices = [each.strip() for each in term.strip("[]()").split("|")]
        if any(map(self._hardware.models_named, choices)):
            self._keep_models(choices, fault)
            return
        labels = {pair for node in self._hardware.nodes for pair in node["labels"].items()}
        found = [
            (key, value)
            for key, value in sorted(labels)
            if {f"{key}={value}", key if value == "true" else value}.intersection(choices)
        ]
        if not found:
            raise InputError(f"{fault}: no node has the GPU model or the label {quote(term)}")
        if found[1:]:
            listed = " or ".join(f"{key}={value}" for key, value in found)
            raise InputError(f"a choice of labels in --constraint is not supported; name {listed}")
        if self.selector.setdefault(*found[0]) != found[0][1]:
            raise InputError(f"{fault}: no node has two values of {found[0][0]}")

    def _keep_nodes(self, named: list[str], excluded: list[str]) -> None:
        if not (named or excluded):
            return
        known = {node["name"] for node in self._hardware.nodes}
        only, barred = ({*map(self._hardware.name_of, each)} for each in (named, excluded))
        if unknown := only - known:
            raise InputError(f"Invalid node name specified: {compress_hosts(unknown)}")
        # A script from another site excludes nodes that are not here, which does no harm.
        if unknown := barred - known:
            warn(f"--exclude names nodes that are not here: {compress_hosts(unknown)}")
        self._names = (only or known) - barred
        if not self._names:
            raise InputError("Requested node configuration is not available: all are excluded")
        if only:
            self.selector[ONLY_NODES] = compress_hosts(self._names)
        elif barred & known:
            self.selector[NOT_NODES] = compress_hosts(barred & known)


def hosts_in(text: str) -> list[str]:
    """A host list, or with a slash the name of a file that has one."""
    if "/" in text:
        text = _read(text)
    return expand_hosts(",".join(text.split())) if text.strip() else []


def named_nodes(options: Options) -> list[str]:
    in_file = options.read("nodefile", lambda name: hosts_in(_read(name)))
    return list(dict.fromkeys(options.read("nodelist", hosts_in) or in_file or ()))


def _read(name: str) -> str:
    try:
        return Path(name).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
