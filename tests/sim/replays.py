"""Running a simulation from text, and reading back what it wrote."""

import csv
import json
from types import SimpleNamespace

from tidecell.sim.inputs import read_inputs
from tidecell.sim.outputs import write_outputs
from tidecell.sim.simulation import Simulation
from tidecell.specs import Configuration
from tidecell.specs.files import parse_documents

CLUSTER = """\
kind: NodeType
name: t
cpu: 16
memory: 64Gi
gpu: 4
bandwidth: 8Gbit
custom: {ssd: 1}
---
kind: Nodes
names: n[1-2]
"""


def inputs_of(folder, trace=None, more="", failures=None, traffic=None):
    documents = parse_documents(f"{CLUSTER}---\n{more}")
    configuration = Configuration().applying(documents.declarations)
    paths = []
    for name, text in (("trace.csv", trace), ("failures.csv", failures), ("load.csv", traffic)):
        paths.append(None if text is None else folder / name)
        if text is not None:
            (folder / name).write_bytes(text.encode())
    series = [("bots", paths[2])] if traffic else []
    return configuration, read_inputs(configuration, documents, *paths[:2], series)


def replay(folder, trace=None, more="", checkpoint_every=0, **others):
    configuration, given = inputs_of(folder, trace, more, **others)
    result = Simulation(configuration, given, 60, checkpoint_every).run()
    write_outputs(folder, configuration, result)
    return SimpleNamespace(**vars(outputs_in(folder)), result=result)


def outputs_in(folder):
    def rows(name):
        return list(csv.DictReader((folder / name).read_text().splitlines()))

    stays = {}
    for row in rows("runs.csv"):
        stay = (float(row["start"]), float(row["end"]), row["outcome"])
        stays.setdefault(row["workload"], []).append(stay)
    return SimpleNamespace(
        runs=rows("runs.csv"),
        stays=stays,
        jobs={row["job"]: row for row in rows("jobs.csv")},
        summary=json.loads((folder / "summary.json").read_text()),
    )
