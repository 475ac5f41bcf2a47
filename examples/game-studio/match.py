"""A match server. A player sends a board on each line, and its bot answers with the next.

It has no handler for SIGTERM: a match is safe only because it is a session.
"""

import os
from socketserver import StreamRequestHandler, ThreadingTCPServer

import httpx

from tidecell import Client

with Client() as tidecell:
    OPPONENT = httpx.Client(base_url=tidecell.service("opponent")["url"], trust_env=False)


class Match(StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            move = OPPONENT.get("/move", params={"board": line.decode().strip()}, timeout=60)
            board = move.raise_for_status().text.strip()
            self.wfile.write(f"{board} {os.environ['TIDECELL_VERSION']}\n".encode())


ThreadingTCPServer((os.environ["TIDECELL_HOST"], int(os.environ["PORT"])), Match).serve_forever()
