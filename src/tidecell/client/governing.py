"""The client's calls about users, channels, quota requests and bills."""

from typing import Any

from tidecell.client.connection import Connection
from tidecell.client.requests import segment

Data = dict[str, Any]


class Governing:
    """The part of `Client` that makes these calls."""

    _server: Connection

    def test_channel(self, name: str) -> Data:
        """Send a message to a channel. The answer says if it was `delivered`, or the `fault`."""
        return self._server.request("POST", f"/channels/{segment(name)}/test")

    def whoami(self) -> Data:
        return self._server.request("GET", "/self")

    def users(self) -> list[Data]:
        return list(self._server.pages("/users"))

    def add_user(self, name: str, **fields: str | None) -> Data:
        """Or replace one. `fields` are `role`, `tenant`, `account` and `max_priority`."""
        return self._server.request("PUT", f"/users/{segment(name)}", _body(fields))

    def remove_user(self, name: str) -> Data:
        return self._server.request("DELETE", f"/users/{segment(name)}")

    def tokens(self) -> list[Data]:
        return list(self._server.pages("/tokens"))

    def create_token(self, user: str | None = None, expires: float | str | None = None) -> Data:
        """Its `token` is never shown again."""
        return self._server.request("POST", "/tokens", _body({"user": user, "expires": expires}))

    def revoke_token(self, token_id: str) -> Data:
        return self._server.request("DELETE", f"/tokens/{segment(token_id)}")

    def console_link(self) -> str:
        """It signs one browser in."""
        link, url = self._server.request("POST", "/console-links"), self._server.url()
        return f"{url.rstrip('/') if url.startswith('http') else link['local_url']}{link['path']}"

    def audit(self) -> list[Data]:
        return list(self._server.pages("/audit"))

    def quota_requests(self) -> list[Data]:
        return list(self._server.pages("/quota-requests"))

    def quota_request(self, request: str) -> Data:
        return self._on_request("GET", request)

    def assess(self, request: str) -> Data:
        """Whether a quota request `fits`, and the `plan` of who would be affected."""
        return self._on_request("GET", request, "/assessment")

    def grant(self, request: str, note: str = "") -> Data:
        return self._on_request("POST", request, "/approve", {"note": note})

    def refuse(self, request: str, note: str = "") -> Data:
        return self._on_request("POST", request, "/refuse", {"note": note})

    def bill(
        self, tenant: str | None = None, period: str | None = None, workloads: bool = False
    ) -> Data:
        """Money and quantities are decimal strings."""
        return self._server.request(
            "GET", "/bill", tenant=tenant, period=period, workloads=workloads
        )

    def sla(self, tenant: str | None = None, period: str | None = None) -> Data:
        return self._server.request("GET", "/sla", tenant=tenant, period=period)

    def report(self, tenant: str | None = None, until: str | None = None) -> str:
        """The HTML page of the seven days up to and including one."""
        return self._server.page("/report", tenant=tenant, until=until)

    def _on_request(
        self, method: str, request: str, action: str = "", body: Data | None = None
    ) -> Data:
        tenant, _, name = request.rpartition("/")
        path = f"/quota-requests/{segment(name)}{action}"
        return self._server.request(method, path, body, tenant=tenant or None)


def _body(fields: Data) -> Data:
    return {key: value for key, value in fields.items() if value is not None}
