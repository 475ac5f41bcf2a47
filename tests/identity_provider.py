"""An OpenID provider on loopback. It checks its client, and a test can spoil its answers."""

import json
import secrets
import time
from base64 import b64encode, urlsafe_b64encode
from contextlib import contextmanager
from hashlib import sha256
from threading import Thread
from urllib.parse import urlencode

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey
from werkzeug import Request, Response
from werkzeug.serving import make_server
from werkzeug.utils import redirect

CLIENT_ID, CLIENT_SECRET = "tidecell", "s3cret"
KEY = RSAKey.generate_key(2048, auto_kid=True)
_FORM = '<form method="post"><input name="sub" placeholder="sub"><button>Authorize</button></form>'


def signed(claims, key=KEY, algorithm="RS256"):
    return jwt.encode({"alg": algorithm, "kid": KEY.kid}, claims, key, algorithms=[algorithm])


class Provider:
    def __init__(self, redirect_url):
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.people = {}  # The claims of each subject.
        self.id_token = signed  # It makes the ID token from the claims.
        self.metadata = {}
        self._redirect_url, self._codes, self._tokens = redirect_url, {}, {}

    @Request.application
    def _answer(self, request):
        answer = getattr(self, request.path.rpartition("/")[2].replace("-", "_"), None)
        body = answer(request) if answer else Response(status=404)
        if isinstance(body, Response):
            return body
        return Response(
            json.dumps(body), 400 if "error" in body else 200, mimetype="application/json"
        )

    def openid_configuration(self, request):
        names = ("authorization", "token", "userinfo")
        own = {f"{name}_endpoint": f"{self.url}/{name}" for name in names}
        own |= {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        return own | {"id_token_signing_alg_values_supported": ["RS256"]} | self.metadata

    def keys(self, request):
        return KeySet([KEY]).as_dict(private=False)

    def authorization(self, request):
        asked = request.args
        assert (asked["client_id"], asked["redirect_uri"]) == (CLIENT_ID, self._redirect_url)
        assert (asked["response_type"], asked["code_challenge_method"]) == ("code", "S256")
        assert "openid" in asked["scope"].split()
        if request.method == "GET":
            return Response(_FORM, mimetype="text/html")
        subject, code = request.form["sub"], secrets.token_hex()
        self._codes[code] = {"sub": subject, **self.people.get(subject, {})}, asked
        told = {"code": code} if subject in self.people else {"error": "access_denied"}
        return redirect(f"{self._redirect_url}?{urlencode(told | {'state': asked['state']})}")

    def token(self, request):
        form, methods = request.form, self.metadata.get("token_endpoint_auth_methods_supported")
        basic = b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        in_header = request.headers.get("Authorization") == f"Basic {basic}"
        in_form = form.get("client_secret") == CLIENT_SECRET
        if not (in_form if methods == ["client_secret_post"] else in_header):
            return {"error": "invalid_client"}
        person, asked = self._codes.pop(form["code"])
        proof = urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest())
        assert proof.decode().rstrip("=") == asked["code_challenge"]
        assert form["redirect_uri"] == self._redirect_url
        now, token = int(time.time()), secrets.token_hex()
        self._tokens[token] = person
        claims = {"iss": self.url, "aud": [CLIENT_ID], "iat": now, "exp": now + 600}
        id_token = self.id_token(person | claims | {"nonce": asked["nonce"]})
        answer = {"access_token": token, "token_type": "Bearer"}
        return answer | ({"id_token": id_token} if id_token else {})

    def userinfo(self, request):
        return self._tokens[request.authorization.token]


@contextmanager
def provider_on_loopback(redirect_url):
    provider = Provider(redirect_url)
    thread = Thread(target=provider.server.serve_forever, args=(0.05,))
    thread.start()
    try:
        yield provider
    finally:
        provider.server.shutdown()
        thread.join()
