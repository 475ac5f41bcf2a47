import re

import pytest

from tidecell.client.requests import job_of
from tidecell.specs import FromSecret, InputError, Job
from tidecell.specs.files import parse_documents, read_documents

JOB = "kind: Job\nname: train\nimage: example.com/trainer:3\n"
SERVICE = "kind: Service\nname: lobby\n"
ADOPT = SERVICE + "adopt: {deployment: moba/lobby}\n"
MOUNTS = """\
pull_secrets: registry
env: {TOKEN: {secret: hub, key: token}}
volumes: {/data: {claim: replays, read_only: true}}
"""
POD = '{spec: {hostIPC: true, port: 80, text: "80", mode: 0644, zero: 0, cpu: 0.5, emptyDir: {}}}'
TYPED = {"hostIPC": True, "port": 80, "text": "80", "mode": 420, "zero": 0, "cpu": "0.5"}


def only(text):
    (document,) = parse_documents(text).items
    return document


def test_a_job_says_what_its_pod_runs_and_mounts():
    job = only(JOB + MOUNTS)
    assert (job.image, job.pull_secrets) == ("example.com/trainer:3", ("registry",))
    assert job.env == {"TOKEN": FromSecret(secret="hub", key="token")}
    assert (job.volumes["/data"].claim, job.volumes["/data"].read_only) == ("replays", True)
    assert Job.model_validate_json(job.model_dump_json()) == job


@pytest.mark.parametrize("start", [SERVICE, "kind: Function\nname: f\nhandler: app:run\n"])
def test_a_services_replicas_have_its_container(start):
    replica = only(f"{start}image: app:1\n{MOUNTS}pod: {POD}").as_service().replica()
    assert (replica.image, replica.pull_secrets) == ("app:1", ("registry",))
    assert (list(replica.volumes), replica.pod["spec"]["port"]) == (["/data"], 80)


def test_values_under_pod_have_the_types_that_kubernetes_reads():
    job = only(f"{JOB}pod: {POD}\nroles:\n  a: &a {{pod: {POD}}}\n  b: {{<<: *a}}\nenv: {{pod: 1}}")
    for pod in (job.pod, job.roles["a"].pod, job.roles["b"].pod):
        assert pod == {"spec": TYPED | {"emptyDir": {}}}
    assert job.env == {"pod": "1"}


def test_work_with_an_image_is_not_given_the_local_folder(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    assert read_documents([tmp_path]).jobs[0].workdir is None
    assert job_of(["train"], {"image": "app:1"}).workdir is None
    assert job_of(["train"], {"image": "app:1", "workdir": "src"}).workdir == "src"


def test_a_service_adopts_a_deployment():
    scaled = "adopt: {deployment: moba/lobby, scale: true}\nreplicas: 2..50\nautoscale: false"
    service = only(f"{SERVICE}tier: silver\n{scaled}")
    assert (service.deployment, service.adopt.scale, service.most) == ("moba/lobby", True, 50)
    assert not only(ADOPT + "replicas: 2..50").scales_itself


def test_a_pool_says_who_picks_gpus():
    assert only("kind: Pool\nname: a\ngpus: exact").gpus == "exact"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: Job\nname: a\nimage: my image", "f:3: image: 'my image' is not an image"),
        (JOB + "pull_secrets: [Hub]", "f:4: pull_secrets.0: 'Hub' is not a Kubernetes name"),
        (JOB + "volumes: {data: {claim: a}}", "'data' is not an absolute path"),
        (JOB + "volumes: {/data: {claim: a, secret: b}}", "give one of claim, secret"),
        (JOB + "volumes: {/data: {configmap: a}}", "did you mean 'config_map'?"),
        (JOB + "env: {A: {secret: hub}}", "f:4: env.A: 'key' is required"),
        (JOB + "env: {A: {secret: Hub, key: a}}", "f:4: env.A.secret: 'Hub' is not a Kubernetes"),
        (JOB + "env: {A: {secret: hub, kye: a}}", "did you mean 'key'?"),
        (JOB + "env: {A: {fiel: a}}", "did you mean 'file'?"),
        (JOB + "pod: {tolerations: []}", "metadata and spec, and not 'tolerations'"),
        (SERVICE + "adopt: {deployment: lobby}", "is not NAMESPACE/NAME of a Deployment"),
        (SERVICE + "adopt: {pid: 7, scale: true}", "only a deployment or a fleet can be scaled"),
        (ADOPT + "image: app:1", "so leave image out"),
        (ADOPT + "volumes: {/data: {claim: a}}", "so leave volumes out"),
        ("kind: Pool\nname: a\ngpus: all", "should be 'plugin' or 'exact'"),
    ],
)
def test_a_fault_is_told_in_the_users_words(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_documents(text, "f")
