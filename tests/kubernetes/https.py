"""A server that the API server can call."""

import ssl
import threading
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if "Upgrade" in self.headers:
            self.close_connection = True
            try:
                self.server.upgrade(self.connection, self.path, self.headers)
            except OSError:
                pass  # The caller has gone.
            except Exception:
                traceback.print_exc()
            return
        with suppress(OSError):  # The caller has gone.
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            for piece in self.server.answer(self.path, body):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`answer(path, body)` yields the pieces of each answer. `upgrade` takes a connection over."""

    request_queue_size = 128

    def __init__(self, plane, answer, upgrade=None):
        super().__init__(("127.0.0.1", 0), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(plane.certificate, plane.key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.answer, self.upgrade = answer, upgrade
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        """Connections are reset whenever a test kills the API server."""

    def close(self):
        self.shutdown()
        self.server_close()
