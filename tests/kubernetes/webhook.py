"""An admission webhook, with which a test stalls or refuses what a scheduler sends."""

import json
import threading
from base64 import b64encode

from tests.kubernetes import https
from tests.kubernetes.objects import an
from tests.live import eventually

_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


class Webhook:
    """Inside the block, the first so many bindings pass. The rest are refused, or stall first."""

    def __init__(self, plane, passing, stall=False):
        self.passed, self.stopped = [], []
        self._plane, self._passing, self._stall = plane, passing, stall
        self._lock, self._over = threading.Lock(), threading.Event()
        self._server = https.Server(plane, self._review)

    def __enter__(self):
        rule = {
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["CREATE"],
            "resources": ["pods/binding"],
        }
        hook = {
            "name": "bindings.example.com",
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
        binding = an("v1", "Binding", "trial", target={"name": "none"})
        path = "/api/v1/namespaces/default/pods/trial/binding?dryRun=All"
        return "denied the request" in self._plane.api.post(path, json=binding).text

    def _review(self, _, body):
        review = json.loads(body)
        request, allowed = review.pop("request"), False
        if not request["dryRun"]:
            with self._lock:
                allowed = len(self.passed) < self._passing
                (self.passed if allowed else self.stopped).append(request["name"])
            if self._stall and not allowed:
                self._over.wait()
        response = {"uid": request["uid"], "allowed": allowed, "status": {"message": "not now"}}
        yield json.dumps(review | {"response": response}).encode()
