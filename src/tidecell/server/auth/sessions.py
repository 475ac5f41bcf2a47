"""A browser's sign-in. It stands for a token, and ends with that.

Browsers send a cookie to every port of a host, and other people's services may listen there. So
the cookie only reads. A change also needs the key, which only this origin's scripts hold.
"""

import hmac
import secrets
import time

from tidecell.server.auth.audit import ACTOR
from tidecell.server.auth.users import digest_of
from tidecell.server.batch import Batch
from tidecell.server.writer import Writer
from tidecell.store import Session

KEY_HEADER = "Tidecell-Key"
LASTS = 7 * 86400
_LINK_LASTS = 86400.0
_MOST_LINKS, _MOST_SESSIONS = 20, 100  # For each token.


class Sessions:
    """They are stored, and also kept in memory so that a request costs no query."""

    def __init__(self, writer: Writer, local_url: str) -> None:
        self._writer = writer
        self._links: dict[str, tuple[str, float]] = {}
        self._sessions = {each.cookie: each for each in writer.store.sessions()}
        self.local_url = local_url
        self.cookie_name = f"tidecell-{digest_of(writer.store.identity())[:8]}"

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

    async def begin(self, digest: str, former: str | None) -> tuple[str, str]:
        """The cookie and its key. The browser's former session ends, as it loses that cookie."""
        now, cookie = time.time(), secrets.token_urlsafe(32)
        key = f"{label_of(cookie)}.{secrets.token_urlsafe(32)}"
        ended = [each.cookie for each in self._sessions.values() if each.expires_at <= now]
        ended += [c for c, each in self._sessions.items() if each.token == digest][:-_MOST_SESSIONS]
        ended += [digest_of(former)] if former else []
        await self._store([Session(digest_of(cookie), digest_of(key), digest, now + LASTS)], ended)
        return cookie, key

    async def end(self, cookie: str) -> None:
        await self._store([], [digest_of(cookie)])

    def digest_in(self, cookie: str) -> str | None:
        """Of the token that it stands for."""
        session = self._sessions.get(digest_of(cookie))
        return session.token if session and time.time() < session.expires_at else None

    def is_key_of(self, key: str, cookie: str) -> bool:
        session = self._sessions.get(digest_of(cookie))
        return session is not None and is_same(digest_of(key), session.key)

    async def _store(self, begun: list[Session], ended: list[str]) -> None:
        def step(batch: Batch) -> None:
            batch.commit.sessions_begun += begun
            batch.commit.sessions_ended += ended

        ACTOR.set(None)  # The audit log is of changes to the cluster.
        await self._writer.perform(step)
        for cookie in ended:
            self._sessions.pop(cookie, None)
        self._sessions |= {each.cookie: each for each in begun}


def is_same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def label_of(cookie: str) -> str:
    """It is no secret. Pages and the key both have it, so a script can tell if they go together."""
    return digest_of(cookie)[:12]
