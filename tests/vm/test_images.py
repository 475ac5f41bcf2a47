"""Jobs in real containers, under Podman. The image and its registry are made in the guest."""

import json
import re
import shlex

import pytest

IMAGE = "localhost:5000/trainer:1"

# The image has a shell and a few of the guest's programs. It also has what any user could put in
# one: a program that runs as root, and a device file for the machine's disk.
_SET_UP = r"""
    insmod /opt/modules/overlay.ko*
    printf '[[registry]]\nlocation = "localhost:5000"\ninsecure = true\n' \
        > /etc/containers/registries.conf.d/test.conf
    echo '{version: "0.1", storage: {filesystem: {rootdirectory: /var/registry}},
        http: {addr: "127.0.0.1:5000"}}' > /etc/registry.yaml
    systemd-run --unit registry docker-registry serve /etc/registry.yaml
    mkdir -p /opt/image/{bin,etc,app} /etc/cdi; cd /opt/image; mkdir -m 1777 tmp
    cp /usr/bin/{cat,head,id,sleep} bin; cp /usr/bin/dash bin/sh
    install -m 4755 /usr/bin/id bin/root-id; mknod -m 666 disk b $(stat -c '%Hr %Lr' /dev/nvme0n1)
    cp --parents -L $(ldd bin/* | grep -o ' /\S*\|\s/lib64\S*' | sort -u) .
    echo root:x:0:0::/root:/bin/sh > etc/passwd
    echo a driver > /opt/driver; mknod -m 666 /dev/nvidia0 c 1 5
    echo '{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "all",
        "containerEdits": {
            "deviceNodes": [{"path": "/dev/nvidia0"}],
            "mounts": [{"hostPath": "/opt/driver", "containerPath": "/driver", "options": ["bind"]}]
        }}]}' > /etc/cdi/nvidia.json
    until curl -sf localhost:5000/v2/; do sleep 2; done
"""
_BUILD = """
    echo {edition} > /opt/image/app/edition
    tar -cC /opt/image . | podman import -q -c WORKDIR=/app -c ENV=FROM=image \
        -c 'CMD ["cat", "edition"]' - {name}
"""
# The shell that waits for the trainer is suspended while that saves, as it is without an image.
_TRAIN = """
saved=$TIDECELL_CHECKPOINT_DIR/step
trap 'sleep 3; echo $((step + 1)) > $saved; exit 1' TERM
step=$(cat $saved 2>/dev/null || echo 0)
echo "edition $(cat /app/edition) goes on from step $step"
until [ -e finish ]; do sleep 2 & wait; done
"""


def publish(guest, edition):
    guest.run(_BUILD.format(edition=edition, name=IMAGE))
    guest.run(f"podman push -q {IMAGE}; podman rmi {IMAGE}")


def run(guest, options, script, account="ann", image=IMAGE):
    command = f"tidecell run --image {image} {options} -- sh -c {shlex.quote(script)}"
    return guest.attempt(command, account)


def set_to(guest, **settings):
    document = json.dumps({"kind": "Settings"} | settings)
    guest.run(f"echo '{document}' > settings.yaml; tidecell apply -f settings.yaml", "root")


def until_logged(guest, job, words, account="ann"):
    guest.until(f"tidecell logs {job} | grep '{words}'", account)


@pytest.fixture(scope="module")
def lab(guest):
    guest.run(_SET_UP)
    publish(guest, 1)
    guest.run("tidecell login", "ann")
    yield guest
    guest.run("systemctl stop registry")
    set_to(guest)


def test_a_job_is_evicted_saves_and_resumes_in_the_image_that_it_began_in(lab):
    lab.run(f"echo {shlex.quote(_TRAIN)} > train.sh", "ann")
    run(lab, "-d --name train --gpu 2 --memory 64Mi", "sh train.sh; echo the script went on")
    until_logged(lab, "train", "edition 1 goes on from step 0")
    inside = "id -un; cat /sys/fs/cgroup$(cat /proc/self/cgroup | { IFS=: read _ _ p; echo $p; })"
    inside += "/memory.max /driver; echo $FROM $CUDA_VISIBLE_DEVICES $PWD; head -c 1 /dev/nvidia0"
    printed = lab.run(f"tidecell exec train -- sh -c {shlex.quote(inside)}", "ann")
    assert printed.splitlines() == [
        "ann",
        str(2**26),
        "a driver",
        "image 0,1 /tidecell/folder",
        "\0",
    ]

    publish(lab, 2)
    # With no command it runs the image's own, in the image's folder.
    urgent = f"tidecell run --name urgent --tenant ann --priority P1 --gpu 2 --image {IMAGE}"
    assert "2" in lab.run(urgent, "root").splitlines()
    until_logged(lab, "train", "edition 1 goes on from step 1")
    lab.run("touch finish; tidecell wait train", "ann")
    assert lab.run("tidecell logs train", "ann").count("the script went on") == 1
    assert json.loads(lab.run("tidecell get job train -o json", "ann"))[0]["evictions"] == 1
    assert lab.run("tidecell cp train:step saved > /dev/null; cat saved", "ann").endswith("1")
    assert lab.run("podman ps --all --quiet") == ""


def test_an_image_gives_its_user_no_more_rights(lab):
    lab.run("mkdir -p /srv/open /srv/closed/inner; chmod 777 /srv/open; chmod 700 /srv/closed")
    script = "root-id -un; head -c 1 /disk; echo > /data/new; echo > /tmp/new && exit 3"

    def job(name, source):
        volumes = {"/data": {"host_path": source, "read_only": True}}
        fields = {"kind": "Job", "name": name, "image": IMAGE, "command": script}
        return shlex.quote(json.dumps(fields | {"volumes": volumes}))

    lab.run(f"echo {job('a', '/srv/open')} > a.yaml; echo {job('b', '/srv/closed/inner')} > b.yaml")
    lab.run("tidecell apply -f /a.yaml -f /b.yaml", "ann")
    assert lab.attempt("tidecell wait a", "ann")[0] == 3
    assert re.fullmatch(
        r"ann\n.*/disk.*Permission denied\n.*/data/new: Read-only file system",
        lab.run("tidecell logs a 2>&1", "ann"),
    )
    _, printed = lab.attempt("tidecell wait b || tidecell logs b", "ann")
    assert "cannot mount /srv/closed/inner: Permission denied" in printed


def test_what_it_writes_in_the_images_own_folders_counts_as_its_disk(lab):
    code, printed = run(lab, "--disk 1Mi", "head -c 2M /dev/urandom > /tmp/data; sleep 999")
    assert code == 137
    assert "its folders held more than its 1Mi" in printed


def test_a_wrong_name_fails_with_the_registrys_answer(lab):
    code, printed = run(lab, "", "true", image="localhost:5000/trainer:typo")
    assert code == 126
    assert re.search("local cannot pull localhost:5000/trainer:typo: .*manifest unknown", printed)


def test_an_image_that_was_removed_by_hand_is_pulled_again_and_a_lost_container_is_removed(lab):
    run(lab, "-d --name lost", "echo start $TIDECELL_RESTARTS; sleep 999")
    until_logged(lab, "lost", "start 0")
    lab.run("""
        podman untag $(podman ps --all --format '{{.ImageID}}')
        kill -9 $(cat /var/lib/tidecell/state/running/attempts/*/pid)
    """)
    until_logged(lab, "lost", "start [1-9]")
    lab.run("tidecell cancel lost", "ann")
    lab.until('[ -z "$(podman ps --all --quiet)" ]')


def test_unused_images_are_removed_but_not_one_that_a_user_has_named(lab):
    lab.run(_BUILD.format(edition="mine", name="mine"))
    set_to(lab, keep_images="5s")
    assert "mine" in run(lab, "", "cat /app/edition", image="mine")[1].splitlines()
    lab.until("[ $(podman images --format '{{.Repository}}' | xargs | tr ' ' ,) = localhost/mine ]")


def test_an_ordinary_user_runs_an_image_without_root(lab):
    lab.run("""
        useradd --create-home --shell /bin/bash dan; loginctl enable-linger dan
        echo dan:200000:65536 | tee /etc/subuid > /etc/subgid
    """)
    lab.run(_BUILD.format(edition="plain", name=IMAGE).replace("tar -c", "tar --exclude=disk -c"))
    lab.run(f"podman push -q {IMAGE}; podman rmi {IMAGE}")
    state = "export TIDECELL_STATE=~/state"
    lab.run(f"echo '{state}' > .bash_profile", "dan")
    up = "systemd-run --user --scope -p Delegate=yes tidecell up --fake-gpus 1 --port 0"
    lab.run(f"{up} > up.log 2>&1 & echo $! > up.pid", "dan")
    lab.until("grep listening ~dan/up.log")
    lab.run(f"echo {shlex.quote(_TRAIN)} > train.sh", "dan")
    run(lab, "-d --name train --gpu 1", "sh train.sh", "dan")
    until_logged(lab, "train", "edition plain goes on from step 0", "dan")
    lab.run("tidecell hold train; tidecell release train", "dan")
    until_logged(lab, "train", "from step 1", "dan")
    lab.run("tidecell exec train -- sh -c 'cat /driver > finish'; tidecell wait train", "dan")
    assert lab.run("kill $(<up.pid); stat -c %U finish; cat finish", "dan") == "dan\na driver"
