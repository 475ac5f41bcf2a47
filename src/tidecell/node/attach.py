"""Runs a command on its submitter's terminal: `attach.py COMMAND...`.

`tidecell run -it` listens on this machine, and hands over a terminal to whoever knows the secret.
"""

import os
import socket
import sys

SOCKET, SECRET = "TIDECELL_TERMINAL", "TIDECELL_TERMINAL_SECRET"


def main(command: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(f"\0{os.environ.pop(SOCKET)}")
        channel.sendall(os.environ.pop(SECRET).encode())
        (terminal,) = socket.recv_fds(channel, 1, 1)[1]
    os.login_tty(terminal)
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ConnectionError, ValueError):
        sys.exit("tidecell: its terminal has gone")
    except OSError as error:
        print(f"tidecell: cannot run {sys.argv[1]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
