import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class ChatServer(ThreadingHTTPServer):
    """A mock chat server that returns `responses` in order, and repeats the last one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ChatHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.responses, self.requests, self.shutdown_event = [], [], threading.Event()

    def queue_reply(self, content):
        text = json.dumps(content) if isinstance(content, dict) else content
        return self.queue_response(200, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}}]}))

    def queue_response(self, status, body="{}", headers=None):
        self.responses.append((status, body, {"Retry-After": "0.01", **(headers or {})}))
        return self

    def queue_timeout(self):
        return self.queue_response(None)


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append({**request, "path": self.path, "headers": self.headers, "time": time.monotonic()})
        status, body, headers = server.responses[min(len(server.requests), len(server.responses)) - 1]
        if status is None:
            server.shutdown_event.wait()
            return
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def chat_server(monkeypatch):
    monkeypatch.delenv("POSEADAPTER_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ChatServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown_event.set()
        server.shutdown()
