"""A webhook and a mail server on loopback, which keep what they are sent."""

import json
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer

SECRET = "s3cr3t-t0ken"


class Inbox(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = "{}:{}".format(*self.server_address)
        self.messages, self.requests = [], 0
        self.status, self.location = 200, ""
        self.is_answering = threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def lines(self):
        return [line for each in self.messages for line in each["message"].splitlines()]

    def close(self):
        self.is_answering.set()
        self.shutdown()
        self.server_close()


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        inbox, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, inbox.requests = inbox.status, inbox.requests + 1
        inbox.is_answering.wait()
        if status == 200:
            inbox.messages.append(json.loads(body) | {"path": self.path})
        self.send_response(status)
        self.send_header("Location", inbox.location)
        self.end_headers()

    def log_message(self, *_):
        pass


class Mail(StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 inbox\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.messages.append(message_from_bytes(text, policy=policy.default))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")
