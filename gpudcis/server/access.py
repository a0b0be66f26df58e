"""Access control: the Host header, cross-site writes, the token, and the signed session cookie."""

import hashlib
import secrets
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote, urlsplit

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpudcis.errors import InputError

MIN_TOKEN_LENGTH = 16
MAX_BODY_BYTES = 1 << 20
SESSION_LIFETIME_S = 12 * 3600

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_RESPONSE_HEADERS = {
    # OpenSeadragon adds a style element, and decodes tiles in a worker that it creates from a blob.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; "
    "worker-src blob:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Authenticator:
    """Checks `token`, and issues session cookies that are signed with it. Raises `InputError` if it is too short."""

    def __init__(self, token: str) -> None:
        if len(token) < MIN_TOKEN_LENGTH:
            raise InputError(f"the access token has {len(token)} characters (minimum {MIN_TOKEN_LENGTH})")
        self._token = token.encode()
        self._serializer = URLSafeTimedSerializer(token, signer_kwargs={"digest_method": hashlib.sha256})
        # Browsers share cookies between the ports of a host, so each server needs its own name.
        self._cookie_name = f"gpudcis-{hashlib.sha256(self._token).hexdigest()[:4]}"

    def is_valid_token(self, token: str) -> bool:
        """Compare `token` with the server's in constant time."""
        return secrets.compare_digest(token.encode(errors="replace"), self._token)

    def start_session(self, request: Request, response: Response, author: str) -> None:
        """Set the session cookie of `author` on `response`."""
        is_https = request.headers.get("origin", "").startswith("https:")
        cookie = self._serializer.dumps(author)
        response.set_cookie(self._cookie_name, cookie, secure=is_https, httponly=True, samesite="lax")

    def end_session(self, response: Response) -> None:
        """Remove the session cookie through `response`."""
        response.delete_cookie(self._cookie_name)

    def get_author(self, request: Request) -> str | None:
        """Return the name in the request's session; None without a valid one."""
        with suppress(BadData):
            return self._serializer.loads(request.cookies.get(self._cookie_name, ""), max_age=SESSION_LIFETIME_S)
        return None

    def has_bearer_token(self, request: Request) -> bool:
        """Whether the request's `Authorization` header holds the token."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_valid_token(token)


class AccessMiddleware:
    """Rejects a request before routing unless it is allowed, so that no route can be left unprotected.

    `allowed_hosts` are accepted in the Host header besides loopback and the address that the client connected to.
    """

    def __init__(self, app: ASGIApp, authenticator: Authenticator, allowed_hosts: Collection[str]) -> None:
        self._app, self._authenticator = app, authenticator
        self._allowed_hosts = {*_LOOPBACK_HOSTS, *(_parse_hostname(host) or host for host in allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if scope["path"].startswith("/static/"):  # No patient data: revalidated, and compiled only once.
                    headers["Cache-Control"] = "no-cache"
                for name, value in _RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        rejection = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        path, is_read = request.scope["path"], request.method in ("GET", "HEAD")
        hostname = _parse_hostname(request.headers.get("host", ""))
        if hostname not in {*self._allowed_hosts, (request.scope.get("server") or ("",))[0]}:
            return _build_rejection(
                HTTPStatus.BAD_REQUEST, "unknown Host header; start the server with --allow-host NAME"
            )
        if not is_read and (rejection := _check_write(request)):
            return rejection
        if path in ("/login", "/health") or path.startswith("/static/"):
            return None
        request.state.author = self._authenticator.get_author(request)
        if request.state.author or (is_read and self._authenticator.has_bearer_token(request)):
            return None
        if is_read and "text/html" in request.headers.get("accept", ""):
            return RedirectResponse(f"/login?next={quote(path)}", HTTPStatus.SEE_OTHER)
        return _build_rejection(HTTPStatus.UNAUTHORIZED, "not signed in; reload the page to sign in")


def _check_write(request: Request) -> Response | None:
    headers = request.headers
    is_foreign_origin = "origin" in headers and headers["origin"].partition("://")[2] != headers["host"]
    if is_foreign_origin or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return _build_rejection(HTTPStatus.FORBIDDEN, "cross-site request refused")
    if "transfer-encoding" in headers:
        return _build_rejection(HTTPStatus.LENGTH_REQUIRED, "the request needs a Content-Length header")
    if (size := int(headers.get("content-length", 0))) > MAX_BODY_BYTES:
        return _build_rejection(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the request has {size} bytes (limit {MAX_BODY_BYTES})"
        )
    return None


def _parse_hostname(host: str) -> str | None:
    """Return the lower-case name in `host`, without its port and brackets."""
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname
    return None


def _build_rejection(status: HTTPStatus, message: str) -> Response:
    return JSONResponse({"detail": message}, status)
