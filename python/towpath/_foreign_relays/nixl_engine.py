import contextlib
import ctypes
import os
import threading
import uuid
from collections.abc import Mapping
from typing import Any

import nixl

from towpath import _arguments
from towpath._errors import InvalidArgument
from towpath._foreign_relays.engine import poll_until

# How long the progress thread sleeps when there is no event. The class `nixl_agent` has it spin.
_IDLE_MICROSECONDS = 100_000

# NIXL's wheel has its own libnl. If the system's is loaded after it, as RDMA drivers do, the two
# share their lists, and the process crashes as it exits.
with contextlib.suppress(OSError):
    ctypes.CDLL("libnl-route-3.so.200")


def _backend(host: str, options: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    name = _arguments.text("nixl_backend", options.get("nixl_backend", "UCX"))
    given = _arguments.mapping("nixl_backend_params", options.get("nixl_backend_params"))
    chosen = given or "UCX_NET_DEVICES" in os.environ
    if name == "UCX" and not chosen and host.startswith(("127.", "::1", "localhost")):
        # It would listen on every interface.
        return name, {"engine_config": "NET_DEVICES=lo"}
    return name, {str(key): str(value) for key, value in given.items()}


def _region(address: int, size: int) -> Any:
    return nixl.nixlXferDList(nixl.DRAM_SEG, [(address, size, 0)])


class Engine:
    def __init__(self, options: Mapping[str, Any], host: str) -> None:
        backend, parameters = _backend(host, options)
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_MICROSECONDS
        self._name = f"towpath-{uuid.uuid4().hex}"
        self._agent = nixl.nixlAgent(self._name, config)
        if backend not in (known := self._agent.getAvailPlugins()):
            raise InvalidArgument(f"NIXL has no backend {backend!r}; known: {', '.join(known)}")
        self._agent.createBackend(backend, parameters)
        self._registered: list[Any] = []
        self._lock = threading.Lock()
        # The name of each agent that is loaded, by its description.
        self._names: dict[bytes, Any] = {}

    def register_memory(self, address: int, size: int) -> None:
        memory = nixl.nixlRegDList(nixl.DRAM_SEG, [(address, size, 0, "")])
        self._agent.registerMem(memory, [])
        self._registered.append(memory)

    def describe(self) -> bytes:
        self._description = bytes(self._agent.getLocalMD())
        self._names[self._description] = self._name
        return self._description

    def read(self, peer: bytes, remote: int, local: int, size: int) -> None:
        with self._lock:
            if peer not in self._names:
                self._names[peer] = self._agent.loadRemoteMD(peer)
            request = self._agent.createXferReq(
                nixl.NIXL_READ, _region(local, size), _region(remote, size), self._names[peer]
            )
        try:
            if not self._has_ended(self._agent.postXferReq, request):
                poll_until(lambda: self._has_ended(self._agent.getXferStatus, request))
        finally:
            with self._lock:
                self._agent.releaseXferReq(request)

    def _has_ended(self, call: Any, request: int) -> bool:
        with self._lock:
            return bool(call(request) == nixl.NIXL_SUCCESS)

    def drop(self, peer: bytes) -> None:
        with self._lock:
            name = None if peer == self._description else self._names.pop(peer, None)
            # NIXL itself forgets a sender that a read has failed on.
            nothing = nixl.nixlXferDList(nixl.DRAM_SEG)
            if name and self._agent.checkRemoteMD(name, nothing) == nixl.NIXL_SUCCESS:
                self._agent.invalidateRemoteMD(name)

    def close(self) -> None:
        for memory in self._registered:
            self._agent.deregisterMem(memory, [])
        del self._agent
