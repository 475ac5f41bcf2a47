"""The public API by the standard library, since httpx is slow to load."""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

from tidecell.client.errors import AwayError, ServerError
from tidecell.client.finding import UNIX, Server, find_server
from tidecell.client.state import StateFolder
from tidecell.slurm.credentials import credentials_in
from tidecell.slurm.program import warn
from tidecell.specs.errors import InputError

Data = dict[str, Any]

_RESTART_TAKES = 50.0  # submitit gives `scontrol` a minute.
_PAUSE = 0.5


class RefusalError(InputError):
    """The server's own, with its code."""

    def __init__(self, problem: Data) -> None:
        super().__init__(problem["message"])
        self.code: str = problem["code"]


class _UnansweredError(AwayError):
    """The request may have reached the server."""


class Api:
    """Inside a job it waits for a server that is restarting, since a script would fail."""

    def __init__(self, patience: float | None = None, timeout: float = 300.0) -> None:
        in_job = "TIDECELL_JOB_ID" in os.environ
        self.patience = _RESTART_TAKES * in_job if patience is None else patience
        self._timeout = timeout
        self._folder = StateFolder()

    def get(self, path: str, **parameters: Any) -> Data:
        stated = {name: value for name, value in parameters.items() if value is not None}
        return self._request("GET", f"{path}?{urlencode(stated, doseq=True, errors='replace')}")

    def post(self, path: str, body: Data | None = None) -> Data:
        return self._request("POST", path, body)

    def items(self, path: str, **parameters: Any) -> Iterator[Data]:
        cursor = 0
        while cursor is not None:
            page = self.get(path, cursor=cursor, **{"limit": 1000} | parameters)
            yield from page["items"]
            cursor = page["next"]

    @cached_property
    def user(self) -> Data:
        return self.get("/self")

    def way_back(self) -> dict[str, str]:
        """The variables by which a job finds this server, also after that has restarted."""
        server = self._server()
        if server.url == self._folder.url():
            return {"TIDECELL_STATE": str(self._folder.path)}
        ca = {"TIDECELL_CA": os.path.realpath(server.ca)} if server.ca else {}
        return {"TIDECELL_URL": server.url} | ca

    def _server(self) -> Server:
        given = os.environ.get
        token = given("TIDECELL_TOKEN") or credentials_in(os.environ).token or None
        server = find_server(given("TIDECELL_URL"), token, self._folder)
        return server._replace(ca=given("TIDECELL_CA") or server.ca)

    def _request(self, method: str, path: str, body: Data | None = None) -> Data:
        began, patience, was_full = time.monotonic(), self.patience, False
        key = os.urandom(16).hex()  # With it, a submission that is sent twice is done once.
        while True:
            try:
                status, answer = self._exchange(method, path, body, key)
            except AwayError as error:
                is_unsure = isinstance(error, _UnansweredError) and path == "/jobs"
                patience = max(patience, _RESTART_TAKES * is_unsure)
                if time.monotonic() >= began + patience:
                    doubt = "; it may have been submitted" * (patience > self.patience or is_unsure)
                    raise AwayError(f"Unable to contact the controller: {error}{doubt}") from None
            else:
                if status < 300:
                    return answer
                if status != 429:
                    raise ServerError(answer["message"]) if status == 401 else RefusalError(answer)
                if not was_full:
                    warn(f"{answer['message']}; waiting for room")
                began, was_full = time.monotonic(), True
            time.sleep(_PAUSE)

    def _exchange(self, method: str, path: str, body: Data | None, key: str) -> tuple[int, Data]:
        server, fault = self._server(), AwayError
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
        prefix = "" if server.url.startswith(UNIX) else urlsplit(server.url).path.rstrip("/")
        try:
            with closing(self._connect(server)) as connection:
                fault = _UnansweredError
                content = None if body is None else json.dumps(body)
                headers |= {"Idempotency-Key": key} if path == "/jobs" else {}
                connection.request(method, f"{prefix}/v1{path}", content, headers)
                response = connection.getresponse()
                answer: Data = json.loads(response.read())
        except (OSError, HTTPException, ValueError) as error:
            raise fault(f"cannot reach the server at {server.url}: {error}") from None
        if response.status >= 300 and "message" not in answer:
            raise ServerError(f"{server.url} answered {response.status}, not as Tidecell")
        if response.status >= 500:
            raise fault(answer["message"])
        return response.status, answer

    def _connect(self, server: Server) -> HTTPConnection:
        address = urlsplit(server.url)
        if server.url.startswith(UNIX):
            connection = HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(self._timeout)
            connection.sock.connect(server.url.removeprefix(UNIX))
            return connection
        if address.scheme == "https":
            import ssl

            trust = ssl.create_default_context(cafile=server.ca)
            connection = HTTPSConnection(address.netloc, timeout=self._timeout, context=trust)
        elif address.scheme == "http":
            connection = HTTPConnection(address.netloc, timeout=self._timeout)
        else:
            raise InputError(f"cannot ask the server at {server.url}: it is not http or https")
        connection.connect()
        return connection
