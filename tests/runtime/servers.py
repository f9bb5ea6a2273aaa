"""Small HTTP servers on loopback, which stand in for services that misbehave."""

import contextlib
import http.server
import json
import re
import threading

# With these requests, the engine `server` finds out which program it talks to. Determined's
# and the Hub's lists of models lie below `/api`.
_ASKS_FOR_PROGRAM = re.compile(r"GET (\S*/api/version|(?!/api/)\S*/models) ")


@contextlib.contextmanager
def serving(respond, identify=lambda request: (404, {})):
    """Yields the address. `respond(request)` returns a status, a body, and perhaps headers.

    `identify` answers in its place where a client asks which program serves a model.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # Else a client waits a second for "100 Continue".

        def do_GET(self):
            self.body = self.read_body()
            asks_for_program = _ASKS_FOR_PROGRAM.match(self.requestline)
            status, body, *headers = identify(self) if asks_for_program else respond(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            usual = {"Content-Length": len(body), "Connection": "close"}
            for name, value in (usual | dict(*headers)).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def read_body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                chunks.append(self.rfile.read(size))
                self.rfile.readline()
            self.rfile.readline()
            return b"".join(chunks)

        do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
