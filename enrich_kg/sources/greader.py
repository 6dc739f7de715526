"""Requests to FreshRSS's Google Reader API."""

import json
from typing import Any

import httpx

from enrich_fleet import EnrichError, Reject, Unavailable, secret
from enrich_kg.settings import GraphSettings
from enrich_kg.text import digest

_API = "/api/greader.php"


class Account:
    def __init__(self, settings: GraphSettings) -> None:
        user, password = settings.freshrss_user, secret("FRESHRSS_API_PASSWORD")
        if not (settings.freshrss_url and user and password):
            raise EnrichError("FRESHRSS_URL is set, so FRESHRSS_USER and FRESHRSS_API_PASSWORD are needed too.")
        # People paste the API's own address, or that of the page that they read on.
        self.url = settings.freshrss_url.rstrip("/").removesuffix(_API).removesuffix("/i")
        # An entry's number means something only for one user of one server.
        self.scope = digest(self.url, user)[:8]
        self._login = {"Email": user, "Passwd": password}
        self._token: str | None = None

    async def read(self, http: httpx.AsyncClient, path: str, listed: str, **request: Any) -> dict[str, Any]:
        """The reply, which has a list under the name `listed`."""
        for _ in range(2):  # a token lasts until the password changes
            token = self._token = self._token or await self._log_in(http)
            headers = {"Authorization": f"GoogleLogin auth={token}"}
            response = await self._send(http, f"/reader/api/0/stream/{path}", headers=headers, **request)
            if response.status_code != 401:
                break
            self._token = None
        else:
            advice = "Its web server may be dropping the Authorization header."
            raise Reject(f"FreshRSS at {self.url} accepts the login and then refuses its token. {advice}")
        try:
            reply = json.loads(response.text)  # orjson would refuse the whole page for one broken character
        except ValueError:
            reply = None
        if response.is_success and isinstance(reply, dict) and isinstance(reply.get(listed), list):
            return reply
        raise EnrichError(f"FreshRSS at {self.url} answered {response.status_code}, and not with a list of articles.")

    async def _log_in(self, http: httpx.AsyncClient) -> str:
        response = await self._send(http, "/accounts/ClientLogin", data=self._login)
        if response.status_code in (400, 401):
            advice = "That is the API password in the user's profile, not the one for the web pages."
            raise Reject(f"FreshRSS at {self.url} refused FRESHRSS_USER with FRESHRSS_API_PASSWORD. {advice}")
        for line in response.text.splitlines():
            if line.startswith("Auth="):
                return line.removeprefix("Auth=").strip()
        moved = f" It redirects to {response.headers['location']}." if response.has_redirect_location else ""
        raise Reject(f"FRESHRSS_URL seems wrong: {self.url}{_API} answered a login with {response.status_code}.{moved}")

    async def _send(self, http: httpx.AsyncClient, path: str, **request: Any) -> httpx.Response:
        try:
            response = await http.request("POST" if "data" in request else "GET", self.url + _API + path, **request)
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise Unavailable(f"FreshRSS at {self.url} is not answering: {reason}") from error
        if response.is_server_error or response.status_code in (408, 429):
            hint = " It does so too while API access is off in its settings." if response.status_code == 503 else ""
            raise Unavailable(f"FreshRSS at {self.url} answered {response.status_code}.{hint}")
        return response
