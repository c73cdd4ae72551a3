"""The HTTP client of `poseadapter serve`."""

import base64
import json
import select
import uuid
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any

# The server accepts only loopback requests. A fixed host also stops a shared workflow from sending images elsewhere.
HOST = "127.0.0.1"
DEFAULT_PORT = 7861
POLL_INTERVAL_SECONDS = 0.2
SOCKET_TIMEOUT_SECONDS = 60


class ServerError(RuntimeError):
    """The server rejected a request, or did not respond. `status` is None if it did not respond."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """A client of the server on `port`. It calls `on_poll` while it waits, which may raise to cancel the request."""

    def __init__(self, port: int, on_poll: Callable[[], None] = lambda: None) -> None:
        self.port, self._on_poll = port, on_poll

    def request_json(self, path: str, body: Any = None) -> Any:
        """GET `path`, or POST `body` to it, and return the parsed response."""
        content = self._send_request(path, body, self._on_poll)
        try:
            return json.loads(content)
        except ValueError:
            raise self._create_connection_error("the response is not JSON") from None

    def upload_file(self, name: str, content: bytes) -> dict[str, str]:
        """Upload `content` and return its reference."""
        return self.request_json("/api/uploads", {"name": name, "content": base64.b64encode(content).decode()})

    def generate_image(self, body: dict[str, Any], on_progress: Callable[[float], None]) -> bytes:
        """Return the PNG for the request `body`, and call `on_progress` with fractions from 0 to 1."""
        job_name = f"comfyui-{uuid.uuid4().hex}"

        def poll_progress() -> None:
            self._on_poll()
            try:
                on_progress(self.request_json(f"/api/jobs/{job_name}")["progress"])
            except ServerError as error:
                if error.status != HTTPStatus.NOT_FOUND:  # the job is not registered yet, or has just finished
                    raise

        content = self._send_request(f"/api/generate?job={job_name}", body, poll_progress)
        on_progress(1.0)
        return content

    def _send_request(self, path: str, body: Any, on_poll: Callable[[], None]) -> bytes:
        """Return the response's content. Any exception closes the connection, which cancels the server's job."""
        method, payload = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=SOCKET_TIMEOUT_SECONDS)) as connection:
                connection.request(method, path, payload, {"Content-Type": "application/json"})
                while not select.select([connection.sock], [], [], POLL_INTERVAL_SECONDS)[0]:
                    on_poll()
                response = connection.getresponse()
                content = response.read()
        except (OSError, HTTPException) as error:
            raise self._create_connection_error(str(error)) from None
        if response.status == HTTPStatus.OK:
            return content
        try:
            message = json.loads(content)["error"]
        except (ValueError, KeyError, TypeError):
            raise self._create_connection_error(f"the response has status {response.status}") from None
        raise ServerError(f"PoseAdapter: {message}", response.status)

    def _create_connection_error(self, cause: str) -> ServerError:
        return ServerError(
            f"No PoseAdapter server responds at {HOST}:{self.port} ({cause}). In PoseAdapter's own environment, run "
            f"`poseadapter serve --port {self.port}`. Add --model ID to select a model, or --no-model to export only."
        )
