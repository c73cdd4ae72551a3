"""Request validation and error responses, which all web apps share."""

import socket
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import pytest

from poseadapter.errors import PoseAdapterError
from poseadapter.web.http_errors import RequestBody, build_number_annotations
from poseadapter.web.server import DEFAULT_MAX_BODY_BYTES, create_app, serve_in_background

JSON_HEADERS = {"Content-Type": "application/json"}


class DoubleRequest(RequestBody):
    number: Annotated[int, *build_number_annotations(0, 2**63 - 1, integer=True)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    site_directory = tmp_path_factory.mktemp("site")
    (site_directory / "page").mkdir()
    (site_directory / "page/index.html").write_text("<p>index")
    (site_directory / "outside.html").write_text("private")
    app = create_app("Test", site_directory / "page")

    @app.post("/double")
    def double_number(body: DoubleRequest) -> int:
        if body.number == 13:
            raise MemoryError("out of memory")
        return 2 * body.number

    with serve_in_background(app, 0) as url, httpx.Client(base_url=url, trust_env=False) as http_client:
        yield http_client


def test_serves_page_and_routes_on_loopback(client):
    assert client.base_url.host == "127.0.0.1"
    assert client.get("/").text == "<p>index"
    assert "default-src 'self'" in client.get("/static/api.js").headers["content-security-policy"]
    assert client.post("/double", json={"number": str(2**63 - 1)}).json() == 2**64 - 2


def test_host_header_accepts_any_port(client):
    headers = {"Host": "localhost:9", "Origin": "http://localhost:9"}
    assert client.post("/double", json={"number": 4}, headers=headers).json() == 8


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost.example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
    ],
)
def test_foreign_host_and_origin_are_rejected(client, headers):
    assert client.get("/", headers=headers).status_code == 403
    assert client.post("/double", json={"number": 4}, headers=headers).status_code == 403


@pytest.mark.parametrize("path", ["/page/..%2Foutside.html", "/static/%2e%2e/server.py", "/outside.html", "/docs"])
def test_files_outside_page_directory_return_404(client, path):
    response = client.get(path)
    assert (response.status_code, response.json()["error"]) == (404, "Not Found.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "truncated"),
        ("", "Send a JSON object"),
        ("[1]", "Send a JSON object"),
        ("{}", "number: it is missing"),
        ('{"numbr": 4}', 'Did you mean "number"?'),
        ('{"number": 4, "number": 5}', "Duplicate key"),
        ('{"\\ud800": 4}', "Unknown key"),
        *(
            (f'{{"number": {value}}}', "Expected an integer from 0 to")
            for value in ('"many"', "true", "-1", "1.5", "NaN", "1e999", '"1e999999999"', "[4]", '""')
        ),
    ],
)
def test_invalid_body_reports_cause(client, content, cause):
    response = client.post("/double", content=content, headers=JSON_HEADERS)
    assert response.status_code == 422 and cause in response.json()["error"]


def test_form_and_chunked_bodies_are_rejected(client):
    assert client.post("/double", data={"number": 4}).status_code == 415
    assert client.post("/double", content=iter([b"{}"]), headers=JSON_HEADERS).status_code == 411


def test_oversized_request_is_rejected_before_body_is_read(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as connection:
        connection.sendall(
            f"POST /double HTTP/1.1\r\nHost: localhost\r\nContent-Length: {DEFAULT_MAX_BODY_BYTES + 1}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_unhandled_exception_returns_500_and_server_continues(client):
    response = client.post("/double", json={"number": 13})
    assert (response.status_code, response.json()["error"]) == (500, "MemoryError: out of memory")
    assert client.post("/double", json={"number": 1}).json() == 2


def test_port_conflict_error_includes_port(client):
    port = urlsplit(str(client.base_url)).port
    with pytest.raises(PoseAdapterError, match=f"Port {port} "), serve_in_background(create_app("Test"), port):
        pass
