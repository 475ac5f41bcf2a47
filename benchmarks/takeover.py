"""From freezing the leader until its standby has started a new job."""

import signal
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.kubernetes.cluster import Cluster
from tests.kubernetes.objects import nodes
from tests.kubernetes.server import Server
from tests.live import eventually
from tests.postgresql import PostgreSQL
from tests.rays import OnRay, RayCluster
from tests.standbys import assert_deposed, leads, stand_by

TIMES = 3


def measure(platform, url, leader, standby, arguments, **job):
    leader.env["TIDECELL_DATABASE"] = standby.env["TIDECELL_DATABASE"] = url
    leader.up()
    took = []
    for number in range(TIMES):
        stand_by(standby, *arguments(standby))
        began = time.perf_counter()
        leader.server.send_signal(signal.SIGSTOP)
        eventually(lambda standby=standby: leads(standby))
        standby.reaches(standby.submit(f"j{number}", gpu=1, **job), "running")
        took.append(time.perf_counter() - began)
        leader.server.send_signal(signal.SIGCONT)
        assert_deposed(leader)
        leader, standby = standby, leader
    print(f"takeover on {platform}: {min(took):.1f} to {max(took):.1f} s (under 15)")


def folders(root, *names):
    for name in names:
        Path(root, name).mkdir()
        yield Path(root, name)


def main():
    with tempfile.TemporaryDirectory() as root, closing(PostgreSQL(durable=True)) as database:
        plane, *own = folders(root, "plane", "a", "b", "c", "d")
        with closing(Cluster(plane)) as cluster:
            cluster.start()
            cluster.begin(own[0])
            cluster.add(*nodes(3))
            with closing(cluster.tidecell) as one, closing(Server(own[1], cluster.plane)) as other:
                url = database.new_database()
                measure("Kubernetes", url, one, other, lambda s: s.arguments, image="trainer")
        with (
            closing(RayCluster().start()) as ray,
            closing(OnRay(own[2], ray)) as one,
            closing(OnRay(own[3], ray)) as other,
        ):
            measure("Ray", database.new_database(), one, other, OnRay.on_ray)
