import base64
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
from towpath._foreign_relays.engine import Poll

# How long the progress thread sleeps when there is no event. The class `nixl_agent` has it spin.
_IDLE_MICROSECONDS = 100_000

# NIXL's wheel has its own libnl. If the system's is loaded after it, as RDMA drivers do, the two
# share their lists, and the process crashes as it exits.
with contextlib.suppress(OSError):
    ctypes.CDLL("libnl-route-3.so.200")


def _backend(host: str, options: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    name = _arguments.text("nixl_backend", options.get("nixl_backend", "UCX"))
    given = options.get("nixl_backend_params", {})
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"nixl_backend_params must be a dict, not {given!r}")
    chosen = given or "UCX_NET_DEVICES" in os.environ
    if name == "UCX" and not chosen and host.startswith(("127.", "::1", "localhost")):
        # It would listen on every interface.
        return name, {"engine_config": "NET_DEVICES=lo"}
    return name, {str(key): str(value) for key, value in given.items()}


def _region(address: int, size: int) -> Any:
    return nixl.nixlXferDList(nixl.DRAM_SEG, [(address, size, 0)])


class Engine:
    def __init__(self, host: str, address: int, size: int, options: Mapping[str, Any]) -> None:
        backend, parameters = _backend(host, options)
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_MICROSECONDS
        self._name = f"towpath-{uuid.uuid4().hex}"
        self._agent = nixl.nixlAgent(self._name, config)
        if backend not in (known := self._agent.getAvailPlugins()):
            raise InvalidArgument(f"NIXL has no backend {backend!r}; known: {', '.join(known)}")
        self._agent.createBackend(backend, parameters)
        self._memory = nixl.nixlRegDList(nixl.DRAM_SEG, [(address, size, 0, "")])
        self._agent.registerMem(self._memory, [])
        self.card = base64.b64encode(self._agent.getLocalMD()).decode()
        self._lock = threading.Lock()
        self._names: dict[str, Any] = {self.card: self._name}

    def start_read(self, card: str, remote: int, local: int, size: int) -> Poll:
        with self._lock:
            if card not in self._names:
                self._names[card] = self._agent.loadRemoteMD(base64.b64decode(card))
            request = self._agent.createXferReq(
                nixl.NIXL_READ, _region(local, size), _region(remote, size), self._names[card]
            )
        self._step(self._agent.postXferReq, request, release=False)
        return lambda: self._step(self._agent.getXferStatus, request, release=True)

    def _step(self, call: Any, request: int, *, release: bool) -> bool:
        with self._lock:
            try:
                ended = bool(call(request) == nixl.NIXL_SUCCESS)
            except Exception:
                self._agent.releaseXferReq(request)
                raise
            if ended and release:
                self._agent.releaseXferReq(request)
            return ended

    def forget(self, card: str) -> None:
        with self._lock:
            name = None if card == self.card else self._names.pop(card, None)
            # NIXL itself forgets a sender that a read has failed on.
            nothing = nixl.nixlXferDList(nixl.DRAM_SEG)
            if name and self._agent.checkRemoteMD(name, nothing) == nixl.NIXL_SUCCESS:
                self._agent.invalidateRemoteMD(name)

    def close(self) -> None:
        self._agent.deregisterMem(self._memory, [])
        del self._agent
