"""`sinfo`: partitions and the states of their nodes."""

import os
import time
from collections.abc import Callable

from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Grammar
from tidecell.slurm.hardware import Hardware, hosts_in
from tidecell.slurm.nodes import SHORT_STATES, Node, nodes_of
from tidecell.slurm.tables import Field, Table, print_table
from tidecell.specs.hostlists import compress_hosts

Row = list[Node]

_GRAMMAR = Grammar(
    "sinfo [OPTIONS]",
    """a/all M/clusters= d/dead e/exact o/format= O/Format= hide R/list-reasons local l/long
    noconvert N/Node n/nodes= h/noheader p/partition+ r/responding S/sort= t/states|state+
    s/summarize v/verbose""",
    "federation i/iterate= json T/reservation yaml",
)
# The first of these whose options are all given.
_FORMATS = {
    "list-reasons": "%20E %9u %19H %N",
    "Node long": "%#N %.6D %#P %.11T %.4c %.8z %.6m %.8d %.6w %.8f %20E",
    "Node": "%#N %.6D %#P %6t",
    "summarize": "%#P %.5a %.10l %.16F  %N",
    "long": "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
}
_USUAL = "%#P %.5a %.10l %.6D %.6t %N"


def _alike(title: str, value: Callable[[Node], object]) -> Field[Row]:
    return Field(title, lambda row: value(row[0]))


def _fixed(title: str, text: str) -> Field[Row]:
    return Field(title, lambda _: text)


def _node_counts(row: Row) -> str:
    idle, out = sum(n.state == "idle" for n in row), sum(n.is_out for n in row)
    return f"{len(row) - idle - out}/{idle}/{out}/{len(row)}"


def _cpu_counts(row: Row) -> str:
    used, total = sum(n.cpus_used for n in row), sum(n.cpus for n in row)
    out = sum(n.cpus - n.cpus_used for n in row if n.is_out)
    return f"{used}/{total - used - out}/{out}/{total}"


# These sum a row's nodes up. Nodes share a row if they are alike in all its other columns.
_SUMS: dict[str, Field[Row]] = {
    "A nodeai": Field("NODES(A/I)", lambda row: _node_counts(row).rsplit("/", 2)[0]),
    "C cpusstate": Field("CPUS(A/I/O/T)", _cpu_counts),
    "D nodes": Field("NODES", len),
    "F nodeaiot": Field("NODES(A/I/O/T)", _node_counts),
    "N nodelist": Field("NODELIST", lambda row: compress_hosts(n.name for n in row)),
}
_TABLE = Table[Row](
    _SUMS
    | {
        "a available": _fixed("AVAIL", "up"),
        "b features_act": _alike("ACTIVE_FEATURES", lambda node: node.features),
        "c cpus": _alike("CPUS", lambda node: node.cpus),
        "d disk": _fixed("TMP_DISK", "0"),
        "e freemem": _alike("FREE_MEM", lambda node: node.memory - node.memory_used),
        "E reason": _alike("REASON", lambda node: node.reason),
        "f features": _alike("AVAIL_FEATURES", lambda node: node.features),
        "g groups": _fixed("GROUPS", "all"),
        "G gres": _alike("GRES", lambda node: node.gres(node.gpus)),
        "h oversubscribe": _fixed("OVERSUBS", "NO"),
        "H timestamp": _fixed("TIMESTAMP", "Unknown"),
        "l time": _fixed("TIMELIMIT", "infinite"),
        "L defaulttime": _fixed("DEFAULTTIME", "n/a"),
        "m memory": _alike("MEMORY", lambda node: node.memory),
        "n nodehost": _alike("HOSTNAMES", lambda node: node.name),
        "P partition": _alike("PARTITION", lambda node: node.partition + "*" * node.is_default),
        "r root": _fixed("ROOT", "no"),
        "R partitionname": _alike("PARTITION", lambda node: node.partition),
        "s size": _fixed("JOB_SIZE", "1-infinite"),
        "t statecompact": _alike("STATE", lambda node: SHORT_STATES[node.state]),
        "T statelong": _alike("STATE", lambda node: node.state),
        "u user": _fixed("USER", "Unknown"),
        "w weight": _fixed("WEIGHT", "1"),
        "z socketcorethread": _alike("S:C:T", lambda node: f"1:{node.cpus}:1"),
        "- allocmem": _alike("ALLOCMEM", lambda node: node.memory_used),
        "- gresused": _alike("GRES_USED", lambda node: node.gres(node.gpus_used)),
    }
)


def main(arguments: list[str]) -> int:
    options = _GRAMMAR.parse_alone(arguments)
    options.fill_from_variables("SINFO_", "partition sort")
    usual = (each for given, each in _FORMATS.items() if options.keys() >= {*given.split()})
    prefix, columns = _TABLE.columns(options, next(usual, os.environ.get("SINFO_FORMAT", _USUAL)))
    pools, hardware = options.listed("partition"), Hardware(Api())
    names = {*map(hardware.name_of, options.read("nodes", hosts_in) or ())}
    states = {each.lower() for each in options.listed("states")} - {"all"}
    rows: dict[tuple[object, ...], Row] = {}
    for node in nodes_of(hardware):
        words = {node.state, SHORT_STATES[node.state], "drain" * (node.state == "draining")}
        is_hidden = (
            (pools and node.partition not in pools)
            or (names and node.name not in names)
            or (states and states.isdisjoint(words))
            or ("list-reasons" in options and not node.is_out)
            or ("responding" if node.state == "down" else "dead") in options
        )
        if not is_hidden:
            shown = (
                each.field.value([node]) for each in columns if each.field not in _SUMS.values()
            )
            rows.setdefault((node.name * ("Node" in options), *shown), []).append(node)
    ordered = list(rows.values())
    _TABLE.sort(ordered, options.get("sort", "N" if "Node" in options else "R,-t"), {})
    if "long" in options and "noheader" not in options:
        print(time.ctime())
    print_table(prefix, columns, ordered, "noheader" not in options)
    return 0
