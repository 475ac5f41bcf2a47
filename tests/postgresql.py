"""A real PostgreSQL server on loopback, and a line to it that a test can cut."""

import os
import pwd
import secrets
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.live import PATIENCE, eventually, free_port, need

PASSWORD = "correct-horse"

_DEBIANS = "usr/lib/postgresql/*/bin"


def need_postgresql():
    """The folder of its programs."""
    folders = [*map(str, sorted(Path("/").glob(_DEBIANS), reverse=True)), os.environ["PATH"]]
    found = shutil.which("initdb", path=os.pathsep.join(folders))
    need(found or "initdb", "install PostgreSQL")
    return Path(found).parent


class PostgreSQL:
    def __init__(self, durable=False):
        self._programs = need_postgresql()
        self._folder = Path(tempfile.mkdtemp(prefix="postgresql-"))
        self._as = {"cwd": self._folder}
        if not os.geteuid():  # It will not run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.port = free_port()
        self._settings = [f"port={self.port}", "listen_addresses=127.0.0.1", f"fsync={durable:d}"]
        self._settings.append(f"unix_socket_directories={self._folder}")
        trust = ["--auth-local=trust", "--auth-host=scram-sha-256", "--username=admin"]
        initdb = [self._programs / "initdb", "data", "--no-sync", "-EUTF8", "--locale=C", *trust]
        subprocess.run(initdb, check=True, capture_output=True, **self._as)
        self.start()
        # No superuser, as none is needed.
        self.sql(f"CREATE USER tidecell PASSWORD '{PASSWORD}'")

    def start(self):
        command = [self._programs / "postgres", "-Ddata", *(f"--{s}" for s in self._settings)]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        eventually(self._answers)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(PATIENCE)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        """Its URL."""
        name = f"d{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name} OWNER tidecell")
        return f"postgresql://tidecell:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def sql(self, statement):
        where = {"host": str(self._folder), "port": self.port, "dbname": "postgres"}
        with psycopg.connect(user="admin", autocommit=True, **where) as connection:
            connection.execute(statement)

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            self.sql("SELECT 1")
            return True
        return False


class Line:
    """`url` reaches the database by way of this."""

    def __init__(self, postgresql, url):
        self.is_cut = False
        self.cuts_after = None  # Bytes that still reach the database, though its answer is lost.
        self.cuts_after_commit_of = None  # The same for the commit that follows these bytes.
        self._port = postgresql.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.url += "?sslmode=disable"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_cut = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        cuts_commit = False
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as far:
            for each in (client, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.is_cut:
                for source in select.select([client, far], [], [], 0.02)[0]:
                    if self.is_cut or not (data := source.recv(2**16)):
                        return
                    (far if source is client else client).sendall(data)
                    if source is far:
                        continue
                    if self.cuts_after_commit_of and self.cuts_after_commit_of in data:
                        self.cuts_after_commit_of, cuts_commit = None, True
                    if (cuts := b"COMMIT\0" if cuts_commit else self.cuts_after) and cuts in data:
                        self.cuts_after = None
                        far.recv(2**16)
                        return
