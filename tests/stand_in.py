"""A judge's endpoint or a reward server on loopback, which does what a test tells it to."""

import json
import math
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

DROP = object()  # in place of a reply: close the connection


def completion(text, chances=None):
    """`chances` are those of the reply's only token."""
    likeliest = [{"token": token, "logprob": math.log(chance)} for token, chance in (chances or {}).items()]
    logprobs = chances and {"content": [{"token": text, "logprob": 0, "top_logprobs": likeliest}]}
    choice = {"message": {"role": "assistant", "content": text}, "logprobs": logprobs, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 1}}


def between(tag, body):
    return re.search(f"<{tag}>\n(.*?)\n</{tag}>", body["messages"][0]["content"], re.DOTALL)[1]


def by_length(body):
    """A judge that gives a point for each letter, up to five."""
    return completion(str(min(5, max(1, len(between("candidate_answer", body))))))


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, at=time.time()))
        if (reply := self.server.respond(body)) is DROP:
            self.close_connection = True
            return
        status, headers, content = reply if isinstance(reply, tuple) else (200, {}, reply)
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in ({"content-type": "application/json", "content-length": len(content)} | headers).items():
            self.send_header(name, str(value))
        with suppress(OSError):  # the client has given up
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that was killed resets its connections."""


@contextmanager
def serving(respond):
    """`respond` turns a request's body into a reply: JSON, (status, headers, JSON or text), or DROP."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.requests, server.url = respond, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
