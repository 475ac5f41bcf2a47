"""Datasets are fetched in pods, and a job finds a whole one or none."""

import json
import os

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


def folder_on(cluster):
    return cluster.kubelet.folder / "n1" / DATASETS_DIR.lstrip("/")


def files_on(cluster):
    """The name of every file that the node has for datasets, hidden or not."""
    return sorted(name for _, _, names in os.walk(folder_on(cluster)) for name in names)


def test_datasets_are_fetched_in_pods_that_are_then_deleted(cluster):
    tidecell = cluster.up(nodes(1))
    declare(tidecell, "good", f"echo fetched > {DATASETS_DIR}/good/file")
    declare(tidecell, "bad", "echo half > file; echo no such bucket >&2; exit 3")
    declare(tidecell, "typo", "true", image="missing/sh")
    declare(tidecell, "slow", "touch half; exec sleep 600")
    for name in ("good", "bad", "typo", "slow"):
        command = f"cat $TIDECELL_DATASETS_DIR/{name}/file"
        tidecell.submit(name, command, image="local/sh", datasets=[name])
    assert [tidecell.finished(name)["exit_code"] for name in ("good", "bad", "typo")] == [0, 1, 1]
    assert tidecell.client.logs("good") == "fetched\n"
    assert len(tidecell.alerts("fetch_failed")) == 2
    assert "cannot fetch bad to n1: it exited with code 3: no such bucket" in tidecell.printed()
    assert "ErrImagePull" in tidecell.printed()

    # A change to the dataset cancels its fetch.
    eventually(lambda: "half" in files_on(cluster))
    declare(tidecell, "slow", f"echo anew > {DATASETS_DIR}/slow/file")
    tidecell.writes("slow", "anew")
    eventually(lambda: not cluster.pods())
    assert files_on(cluster) == [".own@good", ".own@slow", "file", "file"]


def test_a_command_reaches_no_dataset_but_its_own(cluster):
    tidecell = cluster.up(nodes(1))
    assert files_after(tidecell, "kept", "touch precious") == ["precious"]
    assert files_after(tidecell, "careless", "rm -f ../kept/precious; touch own") == ["own"]
    assert "precious" in files_on(cluster)

    # The stand-in kubelet mounts nothing, so only the pod can show what else would be in reach.
    declare(tidecell, "slow", "exec sleep 600")
    tidecell.submit("waiter", "true", image="local/sh", datasets=["slow"])

    def mounts():
        specs = (pod["spec"] for pod in cluster.pods())
        every = (each for s in specs for each in s.get("initContainers", []) + s["containers"])
        return [each["volumeMounts"] for each in every if "exec sleep 600" in each["command"]]

    [[mount]] = eventually(mounts)
    assert mount["subPath"].startswith(".next@slow/")


def test_versions_are_not_mixed_and_a_reader_keeps_its_files_until_others_are_whole(cluster):
    tidecell = cluster.up(nodes(1))
    assert files_after(tidecell, "versions", "touch one .one") == [".one", "one"]
    assert files_after(tidecell, "versions", ["touch", "$(two)"]) == ["$(two)"]

    command = "echo reading; exec sleep 600"
    tidecell.submit("reader", command, image="local/sh", datasets=["versions"])
    tidecell.writes("reader", "reading")
    assert files_after(tidecell, "versions", "touch half; false") == ["$(two)"]
    assert files_after(tidecell, "versions", 'rmdir "$PWD"') == ["$(two)"]
    assert "the command has removed its folder" in tidecell.printed()
    tidecell.client.cancel("reader")
    tidecell.finished("reader")
    assert files_after(tidecell, "versions", "touch part; false") == []
    assert files_after(tidecell, "versions", "touch three") == ["three"]


def test_what_was_put_in_a_datasets_folder_by_hand_stays(cluster):
    tidecell = cluster.up(nodes(1))
    folder = folder_on(cluster) / "curated"
    folder.mkdir(parents=True)
    (folder / "mine").touch()
    assert files_after(tidecell, "curated", "touch half; false") == ["mine"]
    assert files_after(tidecell, "curated", "touch more") == ["mine", "more"]
    assert files_after(tidecell, "curated", "false") == ["mine", "more"]
