"""The control connection, which carries one JSON object a line.

A receiver asks `{"get": N, "do": "claim", "put": SECRET, "contents": DIGEST, "rank": R}`, and then
`{"get": N, "do": "finish"}` or `{"get": N, "do": "abandon"}`. A sender answers a claim with the
bytes' `address`, the first time also with its engine's `card`, and a finish with `get` alone.
At any time it may answer with a `code` and an `error` instead, which end that get.
"""

import asyncio
import hashlib
import json
import socket
from typing import Any

from towpath._errors import InvalidArgument

VERSION = 1
LONGEST_LINE = 1 << 20
Message = dict[str, Any]


def send(writer: asyncio.StreamWriter, message: Message) -> None:
    if not writer.is_closing():
        writer.write(json.dumps(message).encode() + b"\n")


async def receive(reader: asyncio.StreamReader) -> Message | None:
    """None once the peer has gone, or has sent what is no message."""
    try:
        message = json.loads(await reader.readline())
    except (OSError, ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) and type(message.get("get")) is int else None


def tune(writer: asyncio.StreamWriter) -> None:
    """Sends at once, and notices within half a minute that a machine has gone."""
    link = writer.get_extra_info("socket")
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        link.setsockopt(socket.IPPROTO_TCP, option, 5)


def digest(tensors: list[dict[str, Any]], size: int) -> str:
    return hashlib.blake2b(json.dumps([tensors, size]).encode(), digest_size=16).hexdigest()


def split_address(name: str, address: str, default_port: int | None = None) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if default_port is not None and (not host or address.endswith("]")):
        host, port = address, str(default_port)
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InvalidArgument(f"{name} must be HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
