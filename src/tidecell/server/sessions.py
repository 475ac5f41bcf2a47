"""A browser's sign-in. It stands for a token, and ends with that.

Browsers send a cookie to every port of a host, and other people's services may listen there. So
the cookie only reads. A change also needs the key, which only this origin's scripts hold.
"""

import hmac
import secrets
import time
from hashlib import sha256

KEY_HEADER = "Tidecell-Key"
LASTS = 7 * 86400
_LINK_LASTS = 86400.0
_MOST_LINKS = 20  # For each token.


class Sessions:
    def __init__(self, owners_token: str, local_url: str) -> None:
        self._secret = sha256(f"sessions {owners_token}".encode()).digest()
        self._links: dict[str, tuple[str, float]] = {}
        self._ended: dict[str, float] = {}
        self.local_url = local_url
        self.cookie_name = f"tidecell-{self._signed('name', '')[:8]}"

    def link_for(self, digest: str) -> str:
        """The path of a link that works once, for the token of that digest."""
        now = time.time()
        stale = [code for code, (own, _) in self._links.items() if own == digest][:-_MOST_LINKS]
        self._links = {
            c: each for c, each in self._links.items() if each[1] > now and c not in stale
        }
        code = secrets.token_urlsafe(18)
        self._links[code] = digest, now + _LINK_LASTS
        return f"/sign-in#{code}"

    def redeem(self, code: str) -> str | None:
        digest, until = self._links.pop(code, (None, 0.0))
        return digest if time.time() < until else None

    def begin(self, digest: str) -> str:
        """The cookie. It is signed and not stored, so it outlasts a restart."""
        claim = f"{digest}.{int(time.time()) + LASTS}.{secrets.token_hex(4)}"
        return f"{claim}.{self._signed('cookie', claim)}"

    def end(self, cookie: str) -> None:
        now = time.time()
        self._ended = {c: until for c, until in self._ended.items() if until > now}
        self._ended[cookie] = now + LASTS

    def key_of(self, cookie: str) -> str:
        return self._signed("key", cookie)

    def digest_in(self, cookie: str) -> str | None:
        claim, _, signature = cookie.rpartition(".")
        if not is_same(signature, self._signed("cookie", claim)) or cookie in self._ended:
            return None
        digest, until, _ = claim.split(".")
        return digest if time.time() < int(until) else None

    def _signed(self, purpose: str, text: str) -> str:
        return hmac.new(
            self._secret, f"{purpose} {text}".encode(errors="replace"), sha256
        ).hexdigest()


def is_same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
