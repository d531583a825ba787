"""Towpath: relays tensors between stages, shares a KV cache, and runs experts on other hosts."""

from towpath import _native, backends
from towpath._errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    NoCapableBackend,
    NotFound,
    PeerLost,
    StaleHandle,
    Unreachable,
    Unsupported,
)
from towpath._experts import (
    ExpertCounters,
    ExpertHost,
    ExpertIdentity,
    ExpertModel,
    ExpertProof,
    Experts,
)
from towpath._kv_cache import KVCache
from towpath._kv_worker import KVPool, KVTransfer, KVWorker
from towpath._relay import Operation, Relay
from towpath._relay_types import create_relay, register_relay
from towpath._request_id import request_id

_native.find_python_functions()

__all__ = [
    "Cancelled",
    "DeadlineExceeded",
    "Error",
    "ExpertCounters",
    "ExpertHost",
    "ExpertIdentity",
    "ExpertModel",
    "ExpertProof",
    "Experts",
    "InvalidArgument",
    "KVCache",
    "KVPool",
    "KVTransfer",
    "KVWorker",
    "NoCapableBackend",
    "NotFound",
    "Operation",
    "PeerLost",
    "Relay",
    "StaleHandle",
    "Unreachable",
    "Unsupported",
    "backends",
    "create_relay",
    "register_relay",
    "request_id",
]
