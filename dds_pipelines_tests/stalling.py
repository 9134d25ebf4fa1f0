"""A relay to a local server that can fall silent, as a dead host or a firewall does."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict


class Relay:
    """`url` reaches the same database as the URL that it was made for."""

    def __init__(self, url):
        self._listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        if url.startswith("postgresql"):
            parts = conninfo_to_dict(url)
            self._server = (socket.AF_UNIX, f"{parts['host']}/.s.PGSQL.{parts['port']}")
            self.url = f"postgresql://{parts['user']}@{address}/{parts['dbname']}?sslmode=disable"
        else:
            parts = urlsplit(url)
            self._server = (socket.AF_INET, (parts.hostname, parts.port))
            self.url = f"{parts.scheme}://{parts.username}@{address}{parts.path}?charset=utf8mb4"
        self.is_dead = False
        # A connection stalls once it has carried so many bytes in one direction.
        self.stall_after = float("inf")
        # Whether all other connections, and new ones, stall with it.
        self.dies_on_stall = False
        self.stalled = threading.Event()
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in self._sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket(self._server[0])
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [client, server]
                server.connect(self._server[1])
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        carried = 0
        with suppress(OSError):
            while data := source.recv(2**16):
                carried += len(data)
                if self.is_dead or carried > self.stall_after:
                    self.is_dead |= self.dies_on_stall
                    return self.stalled.set()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        return None
