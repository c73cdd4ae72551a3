"""Middleware that validates every request's headers before its body is read."""

from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from poseadapter.web.http_errors import ApiError, build_error_response

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class RequestValidationMiddleware:
    """Rejects cross-origin requests, and bodies that are not JSON or exceed `max_body_bytes`."""

    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self.app, self.max_body_bytes = app, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        error = self._validate_headers(scope["method"], Headers(scope=scope))
        await (build_error_response(error) if error else self.app)(scope, receive, send_with_headers)

    def _validate_headers(self, method: str, headers: Headers) -> ApiError | None:
        # Another site can reach loopback through the user's browser, but cannot forge these two headers.
        # Any port is allowed, because an SSH tunnel may change it.
        host = headers.get("host", "")
        if host.partition(":")[0] not in LOOPBACK_HOSTS or headers.get("origin") not in (None, f"http://{host}"):
            return ApiError(HTTPStatus.FORBIDDEN, "Expected a same-origin request to 127.0.0.1 or localhost.")
        if method != "POST":
            return None
        if "transfer-encoding" in headers:
            return ApiError(HTTPStatus.LENGTH_REQUIRED, "The Content-Length header is required.")
        if int(headers.get("content-length", 0)) > self.max_body_bytes:
            return ApiError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The request body may be at most {self.max_body_bytes:,} bytes."
            )
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return ApiError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send JSON, with Content-Type: application/json.")
        return None
