"""What a replica in an image sees of its machine, and where."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from tidecell.messages.actions import Launch
from tidecell.node.containers.images import ImageStore
from tidecell.node.containers.namespaces import Mount
from tidecell.node.containers.runtime import gpu_devices
from tidecell.node.gpus import Gpus
from tidecell.node.runs import Order

FOLDER = "/tidecell/folder"

_CHECKPOINT, _DATASETS, _PEERS = "/tidecell/checkpoint", "/tidecell/datasets", "/tidecell/peers"
_PROGRAMS = str(files("tidecell.node"))  # A function's runner, and what starts a job's own Ray.
_RDMA = Path("/dev/infiniband")


def in_image(
    order: Order, launch: Launch, folder: str | None, store: ImageStore, gpus: Gpus
) -> Order:
    """`order` is what it would be without an image, and `folder` is the user's or its copy."""
    job, env = launch.job, dict(order.env)
    mounts: list[Mount] = [(env["TIDECELL_CHECKPOINT_DIR"], _CHECKPOINT, False)]
    if folder:
        mounts.append((folder, FOLDER, False))
    if job.datasets and Path(env["TIDECELL_DATASETS_DIR"]).exists():
        mounts.append((env["TIDECELL_DATASETS_DIR"], _DATASETS, True))
    if peers := env.get("TIDECELL_PEERS_FILE"):
        # The file is replaced whenever the gang changes, so its folder is mounted.
        mounts.append((str(Path(peers).parent), _PEERS, True))
        env["TIDECELL_PEERS_FILE"] = f"{_PEERS}/{Path(peers).name}"
    if launch.revision or job.ray:
        mounts.append((_PROGRAMS, _PROGRAMS, True))
    if _RDMA.exists():
        mounts.append((str(_RDMA), str(_RDMA), False))
    mounts += [(v.host_path or "", path, v.read_only) for path, v in sorted(job.volumes.items())]
    del env["TIDECELL_PYTHON"]
    env |= {
        "TIDECELL_CHECKPOINT_DIR": _CHECKPOINT,
        "TIDECELL_DATASETS_DIR": _DATASETS,
        "TIDECELL_IMAGE": launch.image,
    }
    workdir = job.workdir if job.workdir != job.folder else None
    container = {
        "name": store.container_of(launch.attempt),
        "image": store.tag_of(launch.image),
        "mounts": mounts,
        "environment": store.environment,
        "devices": gpu_devices(gpus) if launch.gpus or order.confinement.mig else [],
    }
    workdir = workdir or (FOLDER if folder and order.command else "")
    return replace(order, env=env, workdir=workdir, container=container)
