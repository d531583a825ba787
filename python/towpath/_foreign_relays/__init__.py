"""The relay types whose bytes move through another project's library.

Each is the native relay over `transports/mover_transport.hpp`. An engine here supplies only the
moving of bytes, from the sender's pool into the transport's buffers.

This module is imported with `towpath`, and so imports none of its siblings until they are used.
"""

import importlib
import os
import threading
from typing import Any

from towpath import _native
from towpath._errors import NoCapableBackend

# Each type is named after the module that it needs. These are their packages.
PACKAGES = {"nixl": "nixl", "mooncake": "mooncake-transfer-engine"}
OPTIONS = ("nixl_backend", "nixl_backend_params", "mooncake_protocol", "mooncake_devices")
_PRIORITY = -100
_lock = threading.Lock()
_registered = False
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _missing(name: str) -> str:
    from importlib.util import find_spec

    try:
        found = find_spec(name)
    except ValueError:
        found = None
    # A folder that merely has the name has no origin.
    if found is None or found.origin is None:
        return f"the Python package {PACKAGES[name]} is not installed"
    return ""


def register() -> None:
    """Enters the types into the registry, unless that has been done."""
    global _registered
    if _registered:
        return
    with _lock:
        if not _registered:
            for name in PACKAGES:
                reason = _missing(name)
                _native.add_relay_type(name, _PRIORITY)
                _native.set_unavailable("relay", name, reason)
            _registered = True


def create(name: str, native_options: _native.RelayOptions, options: dict[str, Any]) -> Any:
    try:
        engine = importlib.import_module(f"{__name__}.{name}_engine").Engine
        from towpath._foreign_relays.relay import ForeignRelay
    except (ImportError, OSError) as problem:
        reason = f"its library does not load: {problem}"
        _native.set_unavailable("relay", name, reason)
        raise NoCapableBackend(f"the relay type {name} cannot be used, as {reason}") from problem
    given = {key: value for key, value in options.items() if value is not None}
    return ForeignRelay(name, engine, native_options, given)
