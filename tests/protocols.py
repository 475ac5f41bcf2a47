"""A match server in each protocol, and real clients that play against it.

As a script it is the server. It answers each move with its own name and the number of moves that
it has had from that player. SIGTERM kills it at once, so only draining saves its matches.
"""

import json
import os
import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from urllib.parse import urlsplit

PROTOCOLS = ("http", "grpc", "tcp", "udp")
PATIENCE = 120
OWNER = "kind: Tenant\nname: lab/b\nguarantee: {cell: node}\n---\nkind: Tenant\nname: lab/a\n"
NAME = f"{os.environ.get('TIDECELL_VERSION')}/{os.getpid()}"


def answers_to(moves):
    for number, _ in enumerate(moves):
        yield f"{NAME} {number}\n".encode()


def serve_http(port):
    from websockets.sync.server import serve

    def play(player):
        for answer in answers_to(player):
            player.send(answer)

    serve(play, "127.0.0.1", port).serve_forever()


def serve_grpc(port):
    import grpc

    play = grpc.stream_stream_rpc_method_handler(lambda moves, _: answers_to(moves))
    handlers = [grpc.method_handlers_generic_handler("Game", {"Play": play})]
    server = grpc.server(ThreadPoolExecutor(16), handlers)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def serve_tcp(port):
    class Play(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.writelines(answers_to(self.rfile))

    socketserver.ThreadingTCPServer(("127.0.0.1", port), Play).serve_forever()


def serve_udp(port):
    moves = Counter()
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", port))
        while True:
            player, address = server.recvfrom(100)
            if player:
                server.sendto(f"{NAME} {moves[player]}\n".encode(), address)
                moves[player] += 1


@contextmanager
def joined(protocol, address, authority=None, metadata=()):
    """A function that makes a move, and returns its answer."""
    host, port = address.split(":")
    with ExitStack() as stack:
        if protocol == "http":
            from websockets.sync.client import connect

            line = stack.enter_context(socket.create_connection((host, int(port))))
            url = f"ws://{authority or address}"
            client = stack.enter_context(connect(url, sock=line, open_timeout=PATIENCE))
            send, receive = client.send, lambda: client.recv(PATIENCE)
        elif protocol == "grpc":
            import grpc

            options = [("grpc.default_authority", authority or address)]
            options += [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
            channel = stack.enter_context(grpc.insecure_channel(address, options))
            moves, play = SimpleQueue(), channel.stream_stream("/Game/Play")
            call = play(iter(moves.get, None), timeout=PATIENCE, metadata=metadata)
            stack.callback(list, call)  # It raises unless the call ends well.
            stack.callback(moves.put, None)
            send, receive = moves.put, lambda: next(call)
        else:
            kind = socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM
            client = stack.enter_context(socket.socket(type=kind))
            client.settimeout(PATIENCE)
            client.connect((host, int(port)))
            send, receive = client.sendall, lambda: client.recv(100)
        player = f"{os.urandom(8).hex()}\n".encode()

        def move():
            send(player)
            return receive().decode()

        yield move


def play(*where, moves=4, pause=0.08, **options):
    """One whole match, in which no move may be lost or reach another server. Returns its server."""
    with joined(*where, **options) as move:
        answers = [time.sleep(pause) or move().split() for _ in range(moves)]
    assert answers == [[answers[0][0], str(number)] for number in range(moves)]
    return answers[0][0]


class Players:
    """Matches one after another, from several threads for each URL, until the block ends."""

    def __init__(self, urls, threads=3):
        self.servers, self.failures = {urlsplit(url).scheme: [] for url in urls}, []
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=urlsplit(url)[:2], daemon=True)
            for url in urls * threads
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        self._done.set()
        for thread in () if failure else self._threads:
            thread.join()

    def latest(self):
        """The servers of each protocol's last few matches."""
        assert self.failures == []
        return [set(servers[-6:]) for servers in self.servers.values()]

    def _run(self, protocol, address):
        while not self._done.is_set():
            try:
                self.servers[protocol].append(play(protocol, address))
            except Exception as error:
                self.failures.append((protocol, repr(error)))
                return


def documents(protocols=PROTOCOLS, settings=None, **fields):
    """A service for each protocol, which is named after it."""
    found = [{"kind": "Settings", "sample_every": 0.2} | (settings or {})]
    for protocol in protocols:
        service = {"kind": "Service", "name": protocol, "protocol": protocol, "drain": 0}
        service |= {"command": [sys.executable, __file__, protocol], "resources": {"cpu": 0.01}}
        # A flow holds its replica until it has been silent for this long.
        found.append(service | ({"timeout": 3} if protocol == "udp" else {}) | fields)
    return "\n---\n".join(map(json.dumps, found))


if __name__ == "__main__":
    globals()[f"serve_{sys.argv[1]}"](int(os.environ["PORT"]))
