"""The Helm chart, as far as it can be judged without a cluster."""

import json
import os
import re
import runpy
import subprocess
from importlib.metadata import version
from ipaddress import ip_address

import pytest
from cryptography import x509
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from tests.kubernetes.control_plane import DEPLOY, find
from tests.live import need
from tidecell.specs.files import parse_documents

CHART = DEPLOY / "chart"
MONITORS = [
    f"monitoring.{k}.enabled=true" for k in ("serviceMonitor", "prometheusRule", "dashboard")
]


def helm(*arguments, code=0):
    need(program := find("helm") or "helm")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stderr if code else done.stdout


def by_name(text):
    found = filter(None, YAML(typ="safe").load_all(text))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in found}


def rendered(*values, flag="--set"):
    return by_name(helm("template", "tidecell", CHART, *(f"{flag}={each}" for each in values)))


def main_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def test_the_plain_manifests_are_what_the_chart_renders():
    helm("lint", "--strict", CHART)
    helm("lint", "--strict", CHART, f"--set={','.join(MONITORS)},standby.enabled=true")
    generated = runpy.run_path(DEPLOY / "generate.py")["generated"](find("helm"))
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert not stale, "run `make manifests`"

    listed = YAML(typ="safe").load(DEPLOY / "kustomization.yaml")["resources"]
    texts = ((DEPLOY / name).read_text() for name in ("namespaces.yaml", "data.yaml", *listed))
    assert by_name("---\n".join(texts)) == rendered()


def test_the_image_is_pinned_to_this_version_or_to_a_digest():
    digest = "sha256:" + "0" * 64
    for values, image in (
        ([], f"tidecell:{version('tidecell')}"),
        ([f"image.digest={digest}"], f"tidecell@{digest}"),
    ):
        text = json.dumps(rendered("standby.enabled=true", *values))
        assert set(re.findall(r'"image": "(.*?)"', text)) == {image}


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        ("server.resorces.requests.cpu=1", "resorces"),
        ("gateway.service.ports={9470}", "ports"),
        ("api.hosts={a b}", "hosts"),
        ("configuration[0].name=lab", "kind"),
        # Helm would turn `no` into false, 007 into 7, and round a long number.
        ("configuration[0].kind=Tenant,configuration[0].name=false", "name"),
        ("configuration[0].kind=Tenant,configuration[0].namespaces={7}", "namespaces"),
        ("configuration[0].kind=IdentityProvider,configuration[0].client_id=1", "client_id"),
        ("configuration[0].kind=IdentityProvider,configuration[0].groups[0].group=7", "group"),
        ("api.behindProxy=true,api.tlsSecretName=tls", "plain HTTP"),
    ],
)
def test_wrong_values_are_refused(values, fault):
    assert fault in helm("template", CHART, f"--set={values}", code=1)


def test_tokens_travel_in_the_clear_only_if_the_values_say_so():
    def command(*values):
        return main_of(rendered(*values)["Deployment/tidecell"])["command"]

    assert "--behind-proxy" not in command()
    assert "--tls-key=/etc/tidecell/tls/tls.key" in command("api.tlsSecretName=tls")
    assert "--behind-proxy" in command("api.behindProxy=true")


def test_an_empty_list_of_peers_admits_nobody():
    closed = rendered("networkPolicy.api=[]", "networkPolicy.gateway=[]", flag="--set-json")
    assert "ingress" not in closed["NetworkPolicy/tidecell"]["spec"]


def test_documents_in_the_values_reach_the_config_map_as_written():
    documents = [
        {"kind": "Tenant", "name": "no", "limit": {"gpu": 1_000_000, "cpu": 0.5}},
        {
            "kind": "Profile",
            "name": "p",
            "defaults": {},
            "about": "{{ .Values }}\n---\nkind: Tenant",
        },
    ]
    made = rendered(f"configuration={json.dumps(documents)}", flag="--set-json")
    [text] = made["ConfigMap/tidecell-configuration"]["data"].values()
    written = "\n---\n".join(map(json.dumps, documents))
    assert parse_documents(text).items == parse_documents(written).items


def test_a_file_of_documents_reaches_the_config_map_unchanged(tmp_path):
    written = "  # Indented.\nkind: Tenant\nname: 1.10\n---\n{kind: Tenant, name: no}\n"
    (tmp_path / "tenants.yaml").write_text(written)
    made = rendered(f"configuration={tmp_path / 'tenants.yaml'}", flag="--set-file")
    assert list(made["ConfigMap/tidecell-configuration"]["data"].values()) == [written]


def test_the_self_signed_certificate_has_the_hosts_and_changes_only_with_them(tmp_path):
    def issued(hosts):
        made = rendered(f"api.hosts={json.dumps(hosts)}", flag="--set-json")
        [first] = made["Deployment/tidecell"]["spec"]["template"]["spec"]["initContainers"]
        env = os.environ | {"TLS": str(tmp_path / "tls")}
        subprocess.run(first["command"], env=env, check=True, capture_output=True)
        return x509.load_pem_x509_certificate((tmp_path / "tls/tls.crt").read_bytes())

    hosts = ["tidecell.example.org", "192.0.2.7"]
    assert issued([]) == issued([])
    certificate = issued(hosts)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert x509.DNSName(hosts[0]) in names
    assert x509.IPAddress(ip_address(hosts[1])) in names
    assert issued(hosts[::-1]) == certificate


def test_the_dashboard_and_the_rules_ask_for_what_the_server_exports(live, tmp_path):
    made = rendered(*MONITORS)
    board = json.loads(made["ConfigMap/tidecell-dashboard"]["data"]["tidecell.json"])
    targets = [target for panel in board["panels"] for target in panel["targets"]]
    [group] = made["PrometheusRule/tidecell"]["spec"]["groups"]

    live.up().apply("{kind: Tenant, name: lab}\n---\n{kind: Service, name: s, command: sleep 600}")
    live.submit("job", tenant="lab", gpu=1)
    live.reaches("job", "running")
    families = text_string_to_metric_families(live.http("GET", "/metrics").text)
    labels = {f.name: {key for each in f.samples for key in each.labels} for f in families}
    labels["tidecell_scale_seconds"] |= {"percentile"}  # No service has scaled yet.
    for query in (each["expr"] for each in (*targets, *group["rules"])):
        assert set(re.findall(r"tidecell_\w+", query)) <= labels.keys(), query
    for target in targets:
        [name] = re.findall(r"tidecell_\w+", target["expr"])
        used = re.findall(r'(\w+)[=!]~?=?"', target["expr"])
        used += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))
        used += re.findall(r"{{(\w+)}}", target["legendFormat"])
        assert set(used) <= labels[name], target

    need("promtool")
    group["rules"] += [{"record": f"panel{n}", "expr": t["expr"]} for n, t in enumerate(targets)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [group]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
