"""The real kube-scheduler, asked where it would let a pod run.

An extender is shown the nodes that pass all of kube-scheduler's own filters, and then those where
it could preempt. This one notes them and turns them all down, so nothing is bound or evicted.
"""

import json
import threading
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

from tests.kubernetes.objects import name_of
from tests.live import eventually

PODS = "/api/v1/namespaces/default/pods"
# What each scheduler says of a pod whose ephemeral claim it has not seen yet.
_PREMATURE = ("waiting for ephemeral volume controller", "error getting PVC", "has yet to be made")


class Verdict(NamedTuple):
    """Where kube-scheduler would put a pod."""

    fits: set[str]
    preempts: set[str]  # It would fit there once pods of lower priority were evicted.
    why: str
    unsure: frozenset[str] = frozenset()  # Nodes that a test may neither require nor forbid.


def refusal_of(pod):
    """Why its scheduler has found no node for it, once it has looked."""
    for each in pod["status"].get("conditions", ()):
        is_refusal = (each["type"], each["status"]) == ("PodScheduled", "False")
        if is_refusal and not any(words in each["message"] for words in _PREMATURE):
            return each["message"]
    return None


class Referee:
    """Start it once the cluster's nodes and storage exist, so that its first listing has them."""

    def __init__(self, cluster):
        self._cluster, plane = cluster, cluster.plane
        self._numbers = count()
        self._seen = {}  # The nodes that the extender was shown, by verb and pod.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _extender(self._seen))
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        extender = {
            "urlPrefix": f"http://127.0.0.1:{self._server.server_port}",
            "filterVerb": "filter",
            "preemptVerb": "preempt",
            "nodeCacheCapable": True,
        }
        configuration = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(plane.admin), "qps": 1000, "burst": 1000},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": "referee"}],
            "extenders": [extender],
        }
        (plane.folder / "referee.json").write_text(json.dumps(configuration))
        plane.run("kube-scheduler", "--config=referee.json", "--secure-port=0")

    def close(self):
        self._cluster.plane.kill("kube-scheduler")
        self._server.shutdown()
        self._server.server_close()

    def ask(self, pods):
        """A verdict on each, as if it were the only one to wait."""
        api, names = self._cluster.plane.api, []
        for each in map(deepcopy, pods):
            names.append(f"asked-{next(self._numbers)}")
            each["metadata"]["name"], each["spec"]["schedulerName"] = names[-1], "referee"
            api.post(PODS, json=each).raise_for_status()

        def refusals():
            found = {name_of(each): refusal_of(each) for each in self._cluster.pods()}
            return all(map(found.get, names)) and found

        whys = eventually(refusals) if names else {}
        for name in names:
            api.delete(f"{PODS}/{name}").raise_for_status()
        seen = self._seen
        return [
            Verdict(seen.get(("/filter", n), set()), seen.get(("/preempt", n), set()), whys[n])
            for n in names
        ]


def _extender(seen):
    class Extender(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            nodes = asked.get("NodeNames") or asked["NodeNameToMetaVictims"]
            seen[self.path, name_of(asked["Pod"])] = set(nodes)
            answer = {
                "NodeNames": [],
                "FailedAndUnresolvableNodes": dict.fromkeys(nodes, "would do"),
                "NodeNameToMetaVictims": {},
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    return Extender
