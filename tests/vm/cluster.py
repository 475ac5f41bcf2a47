"""A guest that is a Kubernetes cluster of one node, with a real kubelet and containerd."""

import json
import shlex
import shutil
from pathlib import Path

from tests.kubernetes.control_plane import find
from tests.vm.container_images import save_images
from tests.vm.guest import Guest
from tests.vm.image import PROJECT, make_disk

IMAGE = "tidecell:tested"
PROGRAMS = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm".split()
# The guest's clock counts a nanosecond for each instruction. So the timeouts of Kubernetes and
# Tidecell mean the same on a slow or busy host.
HARDWARE = "-smp 1 -m 4G -icount shift=0"


def disk_in(folder):
    """It has the programs, their settings, the containers' images and the chart."""
    files = shutil.copytree(Path(__file__).with_name("cluster_files"), folder / "files")
    shutil.copytree(PROJECT / "deploy", files / "deploy")
    (files / "bin").mkdir()
    for program in PROGRAMS:
        shutil.copy(find(program), files / "bin")
    save_images(IMAGE, files / "images.tar")
    make_disk(files, folder / "disk")
    shutil.rmtree(files)
    return folder / "disk"
