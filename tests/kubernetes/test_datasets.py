"""Datasets are fetched in pods, and a job finds a whole one or none."""

import json

from tests.kubernetes.objects import nodes
from tests.live import eventually
from tidecell.backends.kubernetes.files.storage import DATASETS_DIR


def declare(tidecell, name, fetch, image="local/sh"):
    dataset = {"kind": "Dataset", "name": name, "size": "1Gi", "fetch": fetch, "image": image}
    tidecell.apply(json.dumps(dataset))


def files_after(tidecell, name, fetch):
    """What the next job finds of a dataset, once that is its command."""
    declare(tidecell, name, fetch)
    job = f"look-{len(tidecell.client.jobs())}"
    command = f"ls -A $TIDECELL_DATASETS_DIR/{name} 2>/dev/null"
    tidecell.submit(job, command, image="local/sh", datasets=[name])
    tidecell.finished(job)
    return tidecell.client.logs(job).split()


def test_datasets_are_fetched_in_pods_that_are_then_deleted(cluster):
    tidecell = cluster.up(nodes(1))
    declare(tidecell, "good", f"echo fetched > {DATASETS_DIR}/good/file")
    declare(tidecell, "bad", "echo half > file; exit 3")
    declare(tidecell, "typo", "true", image="missing/sh")
    declare(tidecell, "slow", "exec sleep 600")
    for name in ("good", "bad", "typo", "slow"):
        command = f"cat $TIDECELL_DATASETS_DIR/{name}/file"
        tidecell.submit(name, command, image="local/sh", datasets=[name])
    assert [tidecell.finished(name)["exit_code"] for name in ("good", "bad", "typo")] == [0, 1, 1]
    assert tidecell.client.logs("good") == "fetched\n"
    assert len(tidecell.alerts("fetch_failed")) == 2
    assert "code 3" in tidecell.printed()
    assert "ErrImagePull" in tidecell.printed()

    # A change to the dataset cancels its fetch.
    declare(tidecell, "slow", f"echo anew > {DATASETS_DIR}/slow/file")
    tidecell.writes("slow", "anew")
    eventually(lambda: not cluster.pods())


def test_versions_are_not_mixed_and_a_reader_keeps_its_files_until_others_are_whole(cluster):
    tidecell = cluster.up(nodes(1))
    assert files_after(tidecell, "versions", "touch one .one") == [".one", "one"]
    assert files_after(tidecell, "versions", ["touch", "$(two)"]) == ["$(two)"]

    command = "echo reading; exec sleep 600"
    tidecell.submit("reader", command, image="local/sh", datasets=["versions"])
    tidecell.writes("reader", "reading")
    assert files_after(tidecell, "versions", "touch half; false") == ["$(two)"]
    tidecell.client.cancel("reader")
    tidecell.finished("reader")
    assert files_after(tidecell, "versions", "touch part; false") == []
    assert files_after(tidecell, "versions", "touch three") == ["three"]


def test_what_was_put_in_a_datasets_folder_by_hand_stays(cluster):
    tidecell = cluster.up(nodes(1))
    folder = cluster.kubelet.folder / "n1" / DATASETS_DIR.lstrip("/") / "curated"
    folder.mkdir(parents=True)
    (folder / "mine").touch()
    assert files_after(tidecell, "curated", "touch half; false") == ["mine"]
    assert files_after(tidecell, "curated", "touch more") == ["mine", "more"]
    assert files_after(tidecell, "curated", "false") == ["mine", "more"]
