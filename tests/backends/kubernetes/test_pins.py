import pytest

from tidecell.backends.kubernetes.pods.pins import pin, pinned

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("image", "repository"),
    [
        ("busybox", "docker.io/library/busybox"),
        ("docker.io/busybox:1", "docker.io/library/busybox"),
        ("index.docker.io/team/trainer:3", "docker.io/team/trainer"),
        ("busybox:1", "docker-pullable://busybox"),
        ("localhost:5000/trainer", "localhost:5000/trainer"),
        ("example.com/team/trainer:3", "example.com/team/trainer"),
    ],
)
def test_an_image_is_pinned_to_its_repositorys_digest(tmp_path, image, repository):
    pin(tmp_path, None, image, f"{repository}@{DIGEST}")
    assert pinned(tmp_path, None, image) == f"{image}@{DIGEST}"


@pytest.mark.parametrize(
    "image_id",
    [
        DIGEST,
        f"docker.io/library/import-2026-06-03@{DIGEST}",  # After `kind load`.
        f"example.com/trainer@{DIGEST}",  # The node has it under that name too.
    ],
)
def test_a_digest_that_could_not_be_pulled_is_no_pin(tmp_path, image_id):
    pin(tmp_path, None, "trainer:3", image_id)
    assert pinned(tmp_path, None, "trainer:3") == "trainer:3"
