"""The shared web server: a FastAPI app with request validation, bound to 127.0.0.1."""

import io
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from PIL.Image import Image
from starlette.exceptions import HTTPException

from poseadapter.errors import PoseAdapterError
from poseadapter.web.http_errors import Failure, JsonRoute, build_error_response
from poseadapter.web.middleware import LOOPBACK_HOSTS, RequestValidationMiddleware

DEFAULT_MAX_BODY_BYTES = 2**16


def create_app(title: str, page_directory: Path | None = None, max_body_bytes: int = DEFAULT_MAX_BODY_BYTES) -> FastAPI:
    """Create an app without API routes. It serves `page_directory`, with its `index.html` at the root URL."""
    app = FastAPI(
        title=title,
        version="1",
        docs_url=None,  # FastAPI's documentation pages load their scripts from the internet
        redoc_url=None,
        telemetry={"auto_configure": False},
        responses={"4XX": {"model": Failure, "description": "The request is rejected."}},
    )
    app.router.route_class = JsonRoute
    app.add_exception_handler(HTTPException, lambda _, error: build_error_response(error))
    app.add_middleware(RequestValidationMiddleware, max_body_bytes=max_body_bytes)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    if page_directory:
        app.mount("/page", StaticFiles(directory=page_directory))
        app.get("/", include_in_schema=False)(lambda: FileResponse(page_directory / "index.html"))
    return app


def describe_binary_response(media_type: str) -> dict[str, Any]:
    """Return the arguments that declare a route's response as a file of `media_type`."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def build_jpeg_response(image: Image, max_side: int) -> Response:
    """Return `image` as a JPEG of at most `max_side` pixels. Re-encoding strips metadata such as the model name."""
    image.thumbnail((max_side, max_side))
    image.save(content := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return Response(content.getvalue(), media_type="image/jpeg")


@contextmanager
def serve_in_background(app: FastAPI, port: int) -> Iterator[str]:
    """Serve `app` on a background thread and yield its URL. A `port` of 0 selects a free port."""
    try:
        listener = socket.create_server((LOOPBACK_HOSTS[0], port))
    except OSError as error:
        raise PoseAdapterError(f"Port {port} cannot be used ({error.strerror}). Pass a different --port.") from None
    # Without TCP_NODELAY, a response body waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
    with listener:
        url = "http://{}:{}/".format(*listener.getsockname())
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_until_interrupted() -> Iterator[None]:
    """Run the block, then sleep. SIGINT, SIGTERM or SIGHUP exits either phase without an error."""
    stop_signals = [
        s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP") and signal.getsignal(s) == signal.SIG_DFL
    ]
    for stop_signal in stop_signals:
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
            while True:
                time.sleep(1)  # only the main thread handles a signal, and another may have received it
    finally:
        for stop_signal in stop_signals:
            signal.signal(stop_signal, signal.SIG_DFL)
