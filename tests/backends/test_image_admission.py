import pytest

from tidecell.backends.images import with_runtime
from tidecell.client.requests import job_of
from tidecell.messages.signals import IMAGE_GPUS, IMAGES, Check
from tidecell.specs import InputError, Job
from tidecell.specs.files import read_documents
from tidecell.specs.profiles import Profile, with_profile

READY, BARE = [Check(IMAGES, True, "Podman")], [Check(IMAGES, False, "install Podman")]


def admitted(*nodes, **fields):
    return with_runtime(Job(**{"name": "j", "image": "python:3.12"} | fields), lambda: nodes)


def test_it_is_refused_with_the_remedy_only_if_no_node_could_run_it():
    no_gpus = [*READY, Check(IMAGE_GPUS, False, "install the toolkit")]
    assert admitted(BARE, READY).runtime == admitted(no_gpus).runtime == "podman"
    with pytest.raises(InputError, match="j: no node can run its image: install Podman"):
        admitted(BARE)
    for resources in ({"gpu": 1}, {"custom": {"mig-1g.10gb": 1}}):
        with pytest.raises(InputError, match="install the toolkit"):
            admitted(no_gpus, resources=resources)


@pytest.mark.parametrize(
    "image", ["ubuntu", "nvcr.io/nvidia/pytorch:24.01-py3", f"Hub:5000/a_b/c:1@sha256:{'0' * 64}"]
)
def test_the_usual_names_are_taken(image):
    assert admitted(READY, image=image).image == image


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image": "--privileged"}, "is not an image"),
        ({"image": "oci-archive:/root/secret.tar"}, "is not an image"),
        ({"image": "https://example.com/trainer"}, "is not an image"),
        ({"image": None, "roles": {"a": {"image": "x"}, "b": {}}}, "role b needs an image"),
        (
            {"image": None, "volumes": {"/d": {"host_path": "/d"}}},
            "volumes is for work in an image",
        ),
        ({"volumes": {"/d": {"claim": "c"}}}, "needs --backend kubernetes"),
        ({"volumes": {"/d:suid": {"host_path": "/d"}}}, "no volume can be at"),
        ({"runtime_env": {"pip": ["x"]}}, "takes no runtime_env"),
    ],
)
def test_what_could_not_run_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        admitted(READY, **fields)


@pytest.mark.parametrize(
    ("command", "fields", "gets_it"),
    [
        ("train", {}, True),
        (None, {}, False),
        ("train", {"workdir": "/app"}, False),
        ("train", {"workdir": "/app", "folder": "."}, True),
    ],
)
def test_a_command_and_a_file_agree_on_whether_it_gets_the_users_folder(
    tmp_path, monkeypatch, command, fields, gets_it
):
    monkeypatch.chdir(tmp_path)
    stated = Job(name="j", kind="Job", image="x", command=command, **fields)
    (file := tmp_path / "j.yaml").write_text(stated.model_dump_json(exclude_unset=True))
    for job in (job_of(command, fields | {"image": "x"}), *read_documents([file]).items):
        assert (job.folder, job.workdir) == (str(tmp_path) if gets_it else None, stated.workdir)


def test_an_image_from_a_profile_sees_the_users_folder(tmp_path):
    profiles = {"torch": Profile(name="torch", defaults={"image": "x"})}
    job = with_profile(job_of("train", {"profile": "torch", "workdir": tmp_path}), profiles)
    assert job.users_folder == str(tmp_path)
