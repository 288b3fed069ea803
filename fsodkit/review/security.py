"""The access rules of the server: a per-run token, and requests only from its own page on loopback."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
MAX_BODY_BYTES = 4 << 20

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AccessGuard:
    """An ASGI wrapper that serves `app` under `/<token>/`.

    The token is in the path because a cookie would also be sent to every other port of the host.
    """

    def __init__(self, app: ASGIApp, port: int) -> None:
        self._app = app
        self._hosts = {f"{HOST}:{port}", f"localhost:{port}"}
        self._token = secrets.token_urlsafe(24)
        self._launch_token: str | None = secrets.token_urlsafe(24)
        self.url = f"http://{HOST}:{port}/{self._token}/"
        self.launch_url = f"http://{HOST}:{port}/{self._launch_token}"
        """Redirects to `url` once. It is for a browser's command line, which other users can read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        handler = self._intercept_request(scope) or self._app
        await handler({**scope, "root_path": f"/{self._token}"}, receive, send_with_headers)

    def _intercept_request(self, scope: Scope) -> Response | None:
        """Return the response to a request that must not reach the application, else None."""
        headers = Headers(scope=scope)
        host = headers.get("host")
        if host not in self._hosts:
            return PlainTextResponse("Invalid Host header: expected this server's loopback address.", 403)
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("Invalid Origin header: cross-origin requests are refused.", 403)
        token = scope["path"].removeprefix("/").partition("/")[0].encode(errors="replace")
        if self._launch_token and secrets.compare_digest(token, self._launch_token.encode()):
            self._launch_token = None
            return RedirectResponse(self.url, 303)
        if not secrets.compare_digest(token, self._token.encode()):
            return PlainTextResponse("Invalid token. Open the URL that `fsodkit review` printed.", 403)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return PlainTextResponse(f"Expected a Content-Length of at most {MAX_BODY_BYTES} bytes.", 413)
        return None
