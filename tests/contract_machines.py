"""What holds on the two back ends that start processes themselves: local and Ray."""

import json
import shutil

import pytest

from tests.live import eventually
from tidecell import InputError


class OnMachines:
    @pytest.mark.skipif(bool(shutil.which("podman")), reason="this machine has Podman")
    def test_without_podman_an_image_is_refused_with_the_remedy(self, host):
        client = host.live.client
        node = client.nodes()[0]["name"]
        eventually(lambda: "Images" in [each["name"] for each in client.checks(node)])
        with pytest.raises(InputError, match="apt install podman"):
            host.submit("contained", "true", image="python:3.12", upload=False)

    def test_a_replica_is_killed_once_its_folders_hold_more_than_its_disk(self, host, tmp_path):
        [settings] = host.live.client.documents("settings") or [{"kind": "Settings"}]
        host.live.apply(json.dumps(settings | {"sample_every": 0.2}))
        write = "head -c {} /dev/urandom > {}/data; echo written; exec sleep 600"
        # These nodes of Ray's keep checkpoints on shared storage, so there it writes in its copy.
        is_ray = host.live.client.status()["backend"] == "ray"
        saved = "." if is_ray else "$TIDECELL_CHECKPOINT_DIR"
        fields = {"disk": "1Mi", "workdir": tmp_path}
        holes = f"truncate -s 1G {saved}/sparse; ln -s /usr {saved}/link; "
        within = host.submit("within", holes + write.format("500K", saved), **fields)
        host.live.writes(within, "written")
        over = host.live.finished(host.submit("over", write.format("2M", saved), **fields))
        assert (over["state"], over["reason"]["facts"]["resource"]) == ("failed", "disk")
        assert "its folders held more than its 1Mi" in over["reason"]["message"]
        assert host.live.state_of(within) == "running"
        host.live.apply(json.dumps(settings))
