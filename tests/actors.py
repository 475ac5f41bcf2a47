"""A learner whose actors crash at random. Run it with python3, as either role of one job."""

import os
import random
import socket
import sys
import time
from contextlib import suppress

STEPS = 30  # From each actor, which takes more than one of its lives.


def learn():
    steps = [0] * len(os.environ["TIDECELL_ADDRESSES_ACTOR"].split(","))
    address = os.environ["TIDECELL_HOST"], int(os.environ["TIDECELL_PORT"])
    print("learner began")
    with socket.create_server(address) as server:
        while min(steps) < STEPS:
            with server.accept()[0] as connection, suppress(ValueError):
                steps[int(connection.recv(16))] += 1
    print("learner finished")


def act():
    import tidecell

    for _ in range(random.randint(STEPS // 3, STEPS - 1)):
        while not send(next(iter(tidecell.addresses("learner")), None)):
            time.sleep(0.05)
    print("actor crashes", flush=True)
    random.choice([os.abort, lambda: sys.exit(3)])()


def send(address):
    host, _, port = (address or "").rpartition(":")
    with suppress(OSError, ValueError), socket.create_connection((host, int(port))) as connection:
        connection.sendall(os.environ["TIDECELL_REPLICA"].encode())
        time.sleep(0.02)
        return True
    return False


if __name__ == "__main__":
    {"learner": learn, "actor": act}[os.environ["TIDECELL_ROLE"]]()
