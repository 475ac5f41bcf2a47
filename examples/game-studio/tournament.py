"""One player stays on a match server through the battle, while a new version of it rolls out."""

import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from game import EMPTY, at_random, winner

from tidecell import Client, InputError

HERE = Path(__file__).parent


@contextmanager
def seat(tidecell):
    """What a matchmaker does: start a session, hand over its address, and end it."""
    while True:
        try:
            session = tidecell.start_session("match")
            break
        except InputError:  # No server is free yet.
            time.sleep(0.5)
    address = session["host"], session["port"]
    with socket.create_connection(address) as connection, connection.makefile("rw") as server:
        yield server
    tidecell.end_session(session["id"])


def play(server):
    """One game. Returns the server's version."""
    board = EMPTY
    while not winner(board) and not winner(board := at_random(board)):
        print(board, file=server, flush=True)
        board, version = server.readline().split()
        time.sleep(0.5)
    return version


def release(tidecell, version):
    text = (HERE / "tournament.yaml").read_text().partition("\n---\n")[0]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(text.replace("spring", version), f"workdir: {HERE}", sep="\n", file=file, flush=True)
        tidecell.apply(file.name)


with Client() as tidecell:
    battle = tidecell.event("battle")["plans"][0]["step"]
    with seat(tidecell) as veteran:
        play(veteran)
        release(tidecell, "summer")
        while time.time() < battle["end"] or tidecell.service("match")["rollout"]:
            play(veteran)
        with seat(tidecell) as newcomer:
            print(f"the veteran is still on {play(veteran)}, and a newcomer gets {play(newcomer)}")
