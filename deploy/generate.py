"""Writes the plain manifests in this folder from the Helm chart. `make manifests` runs it."""

import re
import subprocess
from pathlib import Path

DEPLOY = Path(__file__).parent
CHART = DEPLOY / "chart"

# Each plain manifest, with the chart's template of the same name and the values that it is given.
_MANIFESTS = {
    "namespaces.yaml": "",
    "data.yaml": "",
    "priorities.yaml": "",
    "quota.yaml": "",
    "rbac.yaml": "",
    "server.yaml": "",
    "node.yaml": "",
    "network.yaml": "",
    "standby/data.yaml": "standby.enabled=true",
    "standby/server.yaml": "standby.enabled=true",
    "standby/network.yaml": "standby.enabled=true",
}
_HEADER = "# Generated from deploy/chart/{}. Edit that file, and run `make manifests`.\n"


def generated(helm: str = "helm") -> dict[Path, str]:
    alerts = "files/alerts.yaml"
    texts = {DEPLOY / "alerts.yaml": _HEADER.format(alerts) + (CHART / alerts).read_text()}
    for name, values in _MANIFESTS.items():
        source = f"templates/{Path(name).name}"
        command = [helm, "template", "tidecell", str(CHART), "--namespace=default"]
        command += [f"--show-only={source}", f"--set={values}"]
        text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        text = re.sub(r"(?m)^# Source: .*\n|^\n", "", text).removeprefix("---\n")
        texts[DEPLOY / name] = _HEADER.format(source) + text
    return texts


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
