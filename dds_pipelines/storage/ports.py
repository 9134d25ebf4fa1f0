"""Checks whether a network port is free."""

import os
import socket


def why_not_listen(host: str, port: int) -> str | None:
    """The reason why no server could listen there, if there is one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        return f"Cannot listen on port {port} of {host}: {cause}."
    return None
