"""A relay to a local server that can fall silent, as a dead host or a firewall does."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict


class Link:
    """One connection through a relay."""

    def __init__(self, relay, client, server):
        self.relay, self.client, self.server = relay, client, server
        self.last_request = b""
        self.is_stalled = False

    def cut(self):
        for one in (self.client, self.server):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


class Relay:
    """`url` reaches the same database or folder as the URL that it was made for."""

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
            self.url = url.replace(f"{parts.hostname}:{parts.port}", address)
            self.url += "?charset=utf8mb4" * url.startswith("mysql")
        self.is_dead = self.refuses = False
        # A connection stalls once it has carried so many bytes in one direction.
        self.stall_after = float("inf")
        # Whether all other connections, and new ones, stall with it.
        self.dies_on_stall = False
        self.stalled = threading.Event()
        # Called with the link, each message and the socket for which it is meant. It may take its
        # time, and returns what is left to pass on.
        self.tap = lambda link, data, sink: data
        self._links = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        for link in self._links:
            link.client.close()
            link.server.close()

    def cut(self):
        for link in list(self._links):
            link.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                link = Link(self, self._listener.accept()[0], socket.socket(self._server[0]))
                self._links.append(link)
                if self.refuses or link.server.connect_ex(self._server[1]):
                    link.cut()
                    continue
                for pair in ((link.client, link.server), (link.server, link.client)):
                    if pair[0].family == socket.AF_INET:
                        pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(link, *pair), daemon=True).start()

    def _carry(self, link, source, sink):
        carried = 0
        with suppress(OSError):
            while data := source.recv(2**16):
                carried += len(data)
                if sink is link.server:
                    link.last_request = data
                data = self.tap(link, data, sink)
                if self.is_dead or link.is_stalled or carried > self.stall_after:
                    self.is_dead |= self.dies_on_stall
                    return self.stalled.set()
                sink.sendall(data)
        if not link.is_stalled:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
        return None
