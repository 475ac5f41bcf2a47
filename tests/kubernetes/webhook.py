"""An admission webhook, with which a test stalls or refuses what a scheduler sends."""

import json
import threading
from base64 import b64encode

from tests.kubernetes import https
from tests.kubernetes.objects import an, pod
from tests.live import eventually

_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
_TRIAL = "no-such-pod"


class Webhook:
    """Judges each `binding` or `eviction` that is sent inside the block, or with "" each new pod.

    `allows` is given the pod's name, and those that were judged before it. What it does not allow
    is refused: at once, or with `stall` at the end of the block.
    """

    def __init__(self, plane, subresource, allows, stall=False):
        self.asked = []
        self._plane, self._subresource = plane, subresource
        self._allows, self._stall = allows, stall
        self._lock, self._over = threading.Lock(), threading.Event()
        self._server = https.Server(plane, self._review)

    def __enter__(self):
        rule = {
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["CREATE"],
            "resources": [f"pods/{self._subresource}".rstrip("/")],
        }
        hook = {
            "name": "test.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "rules": [rule],
            "clientConfig": {
                "url": f"https://127.0.0.1:{self._server.server_port}/",
                "caBundle": b64encode(self._plane.certificate.read_bytes()).decode(),
            },
        }
        kind = "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration"
        self._plane.api.post(_CONFIGURATIONS, json=an(*kind, "test", webhooks=[hook]))
        eventually(self._is_in_force)
        return self

    def __exit__(self, *_):
        self._over.set()
        self._plane.api.delete(f"{_CONFIGURATIONS}/test")
        eventually(lambda: not self._is_in_force())
        self._server.close()

    def _is_in_force(self):
        trials = {
            "": pod(_TRIAL),
            "binding": an("v1", "Binding", _TRIAL, target={"name": "none"}),
            "eviction": an("policy/v1", "Eviction", _TRIAL),
        }
        path = f"/api/v1/namespaces/default/pods/{_TRIAL}/{self._subresource}"
        if not self._subresource:
            path = "/api/v1/namespaces/default/pods?dryRun=All"
        return "not now" in self._plane.api.post(path, json=trials[self._subresource]).text

    def _review(self, _, body):
        review = json.loads(body)
        request, allowed = review.pop("request"), False
        if request["name"] != _TRIAL:
            with self._lock:
                allowed = self._allows(request["name"], self.asked)
                self.asked.append(request["name"])
            if self._stall and not allowed:
                self._over.wait()
        # A budget refuses with 429.
        status = {"message": "not now", "code": 429 if self._subresource == "eviction" else 403}
        response = {"uid": request["uid"], "allowed": allowed, "status": status}
        yield json.dumps(review | {"response": response}).encode()
