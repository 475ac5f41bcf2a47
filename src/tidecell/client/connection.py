"""Requests to the server, with its refusals turned back into exceptions."""

import json
import logging
import os
import secrets
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import httpx

from tidecell.client.errors import AwayError, ServerError
from tidecell.client.finding import UNIX, find_server
from tidecell.client.state import StateFolder
from tidecell.specs import InputError

T = TypeVar("T")

_PAGE = 1000
_RECONNECT_AFTER = 0.5
_DONE_ONCE = ("/jobs", "/apply", "/sessions")  # A POST to these takes an idempotency key.
_RETRY_FOR = 120.0  # Time enough for a restart or a takeover.
_TIMEOUT = httpx.Timeout(300, connect=10)

log = logging.getLogger("tidecell.client")


class _BrokenError(AwayError):
    """The request may have reached it."""


class Connection:
    """An HTTP client for one server, with the user's token."""

    def __init__(
        self,
        url: str | None,
        token: str | None,
        state: str | os.PathLike[str] | None,
        ca: str | None = None,
    ) -> None:
        # A state folder that is named outright is not overruled by the environment.
        given = {} if state else os.environ
        self._url = url or given.get("TIDECELL_URL")
        self._token = token or given.get("TIDECELL_TOKEN")
        self._folder = StateFolder(state)
        self._ca = ca or given.get("TIDECELL_CA")
        self._trusted: ssl.SSLContext | None = None
        self._clients: dict[str, httpx.Client] = {}

    def twin(self) -> Self:
        """One to the same server, for another thread to use and close."""
        twin = copy(self)
        twin._clients = {}
        return twin

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def url(self) -> str:
        return self._address()[0]

    def token(self) -> str:
        return self._address()[1]

    def way_in(self) -> tuple[str, str, str | None, ssl.SSLContext | None]:
        """For another HTTP client: the API's URL, the token, any Unix socket, and whom to trust."""
        url, token = self._address()
        if url.startswith(UNIX):
            return "http://localhost/v1", token, url.removeprefix(UNIX), None
        trust = self._trust() if url.startswith("https:") else None
        return f"{url.rstrip('/')}/v1", token, None, trust

    def single_sign_on_url(self) -> str | None:
        """The page at which a browser gets a token, if the server has an identity provider."""
        answer = self._send("GET", "/sign-in/oidc", None, {}, prefix="")
        if answer.status_code == 400:  # It has one, which does not work.
            log.warning("%s", _decode(answer)["message"])
        return str(answer.url) if answer.status_code == 303 else None

    def page(self, path: str, **parameters: Any) -> str:
        response = self._send("GET", path, None, parameters)
        if not response.is_success:
            _refuse(response)
        return response.text

    def request(
        self,
        method: str,
        path: str,
        body: dict[str, Any] | bytes | None = None,
        pause: Callable[[float], None] = time.sleep,
        **parameters: Any,
    ) -> dict[str, Any]:
        """Waits for as long as the server says that a queue is full."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        send = partial(self._send, method, path, content, parameters)
        if method == "POST" and path in _DONE_ONCE:
            send = partial(_until_answered, partial(send, key=secrets.token_urlsafe(18)))
        told = False
        while (response := send()).status_code == 429:
            if not told:
                log.warning("%s; waiting for room", _decode(response)["message"])
                told = True
            pause(float(response.headers.get("Retry-After", 1)))
        if not response.is_success:
            _refuse(response)
        return _decode(response)

    def poll(self, path: str, until: float | None = None, **parameters: Any) -> dict[str, Any]:
        return patiently(lambda: self.request("GET", path, **parameters), until)

    def pages(self, path: str, **parameters: Any) -> Iterator[dict[str, Any]]:
        cursor = 0
        while cursor is not None:
            page = self.request("GET", path, cursor=cursor, limit=_PAGE, **parameters)
            yield from page["items"]
            cursor = page["next"]

    @contextmanager
    def stream(self, path: str, /, **parameters: Any) -> Iterator[Iterator[bytes]]:
        """The body of an answer, as it arrives."""
        with closing(self._send("GET", path, None, parameters, stream=True)) as response:
            try:
                if not response.is_success:
                    response.read()
                    _refuse(response)
                yield response.iter_bytes()
            except httpx.TransportError:
                causes = "a file was rewritten meanwhile, or its node or the server went away"
                raise ServerError(f"the transfer broke off: {causes}; try again") from None

    def _send(
        self,
        method: str,
        path: str,
        body: bytes | None,
        parameters: dict[str, Any],
        stream: bool = False,
        key: str | None = None,
        prefix: str = "/v1",
    ) -> httpx.Response:
        url, token = self._address()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            client = self._client_for(url)
            request = client.build_request(
                method,
                f"{'http://localhost' if url.startswith(UNIX) else url.rstrip('/')}{prefix}{path}",
                content=body,
                params={name: value for name, value in parameters.items() if value is not None},
                headers=headers | ({"Idempotency-Key": key} if key else {}),
            )
            return client.send(request, stream=stream)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError) as error:
            raise InputError(f"cannot ask the server at {url}: {error}") from None
        except httpx.TransportError as error:
            is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            kind = AwayError if is_unsent else _BrokenError
            raise kind(f"cannot reach the server at {url}: {error}") from None

    def _client_for(self, url: str) -> httpx.Client:
        socket = url.removeprefix(UNIX) if url.startswith(UNIX) else ""
        key = socket or url.partition(":")[0]
        if key not in self._clients:
            # Loading the usual authorities takes longer than a request does.
            trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if key == "https":
                trust = self._trust()
            transport = httpx.HTTPTransport(trust, uds=socket or None)
            # A proxy from the environment would be handed the token.
            self._clients[key] = httpx.Client(
                transport=transport, trust_env=False, timeout=_TIMEOUT
            )
        return self._clients[key]

    def _trust(self) -> ssl.SSLContext:
        try:
            self._trusted = self._trusted or ssl.create_default_context(cafile=self._ca)
        except OSError as error:
            raise InputError(f"cannot trust {self._ca}: {error.strerror}") from None
        return self._trusted

    def _address(self) -> tuple[str, str]:
        url, token, ca = find_server(self._url, self._token, self._folder)
        self._ca = self._ca or ca
        return url, token


def _until_answered(send: Callable[[], httpx.Response]) -> httpx.Response:
    """Sends a request that has an idempotency key again, while it may or may not have been done."""
    try:
        response = send()
        if not response.is_server_error or "nothing was changed" in response.text:
            return response
    except _BrokenError:
        pass
    log.warning("the server's answer was lost; asking again, which cannot do it twice")
    until = time.monotonic() + _RETRY_FOR
    while True:
        try:
            response = send()
        except (AwayError, InputError) as error:  # The second is about the server's address.
            fault = str(error)
        else:
            # A server that refuses the sender has not looked for the key.
            if not response.is_server_error and response.status_code != 401:
                return response
            fault = f"the server answered {response.status_code}"
        if time.monotonic() > until:
            raise ServerError(f"{fault}; it may have been done, so look before you send it again")
        time.sleep(_RECONNECT_AFTER)


def patiently(read: Callable[[], T], until: float | None = None) -> T:
    """A read that outlasts a restart of the server, up to a time on the monotonic clock."""
    told = False
    while True:
        try:
            return read()
        except AwayError:
            if until is not None and time.monotonic() >= until:
                raise
            if not told:
                log.warning("the server is away; waiting for it to come back")
                told = True
            time.sleep(_RECONNECT_AFTER)


def _refuse(response: httpx.Response) -> NoReturn:
    answer = _decode(response)
    if response.status_code == 401:
        raise ServerError(answer["message"])
    if response.is_server_error:
        raise AwayError(answer["message"])
    subject = answer.get("subject")
    raise InputError(answer["message"], (subject[0], subject[1]) if subject else None)


def _decode(response: httpx.Response) -> dict[str, Any]:
    try:
        answer = response.json()
    except ValueError:
        answer = None
    if not isinstance(answer, dict) or not (response.is_success or "message" in answer):
        raise ServerError(f"{response.url.host} answered {response.status_code}, not as Tidecell")
    return answer
