"""The server's socket."""

import os
import socket
from dataclasses import dataclass

from quant_peft.errors import Error
from quant_peft.serving.access import Access, is_loopback

KEY_VARIABLE = "QUANT_PEFT_API_KEY"
BACKLOG = 1024


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    access: Access

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def listen(host: str, port: int, key: str | None) -> Listener:
    """`key` is by default that of the environment."""
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    key = (os.environ.get(KEY_VARIABLE, "") if key is None else key).strip() or None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot find the host '{host}': {error}") from error
    # A name with both kinds of address gets IPv4, which every client tries.
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    is_local = is_loopback(str(address[0]))
    if not is_local and key is None:
        remedy = f"set {KEY_VARIABLE} or give --api-key"
        raise Error(f"other machines can reach {host}, so it needs an API key; {remedy}")
    try:
        server = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise Error(f"cannot listen on port {port} of {host}: {cause}") from error
    return Listener(server, Access(host, is_local, key))
