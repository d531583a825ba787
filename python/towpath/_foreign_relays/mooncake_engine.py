import os
from collections.abc import Mapping
from typing import Any

from mooncake.engine import TransferEngine

from towpath import _arguments
from towpath._foreign_relays.engine import poll_until

_DONE, _FAILED = 1, -1


class Engine:
    def __init__(self, options: Mapping[str, Any], host: str) -> None:
        protocol = _arguments.text("mooncake_protocol", options.get("mooncake_protocol", "rdma"))
        devices = _arguments.text("mooncake_devices", options.get("mooncake_devices", ""))
        # Over TCP it would open a connection for each read, until no port is left.
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        self._host = f"[{host}]" if ":" in host else host
        self._engine = TransferEngine()
        if status := self._engine.initialize(self._host, "P2PHANDSHAKE", protocol, devices):
            raise RuntimeError(f"initialize returned {status}")

    def register_memory(self, address: int, size: int) -> None:
        if status := self._engine.register_memory(address, size):
            raise RuntimeError(f"register_memory returned {status}")

    def describe(self) -> bytes:
        return f"{self._host}:{self._engine.get_rpc_port()}".encode()

    def read(self, peer: bytes, remote: int, local: int, size: int) -> None:
        segment = peer.decode()
        # A blocking read gives up after a time, while its bytes may yet arrive.
        batch = self._engine.batch_transfer_async_read(segment, [local], [remote], [size])
        if not batch or batch == 2**64 - 1:
            raise RuntimeError(f"it could not start a read from {segment}")

        def has_ended() -> bool:
            status = self._engine.transfer_check_status(batch)
            if status == _FAILED:
                raise RuntimeError(f"a read from {segment} failed")
            return bool(status == _DONE)

        poll_until(has_ended)

    def drop(self, peer: bytes) -> None:
        """Its Python interface cannot close a segment."""

    def close(self) -> None:
        del self._engine
