"""An L2 adapter for LMCache's multiprocess server, and a storage plugin for its in-process mode."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towpath.lmcache._l2_adapter import TowpathL2Adapter
    from towpath.lmcache._plugin import TowpathBackend

__all__ = ["TowpathBackend", "TowpathL2Adapter"]

_MODULES = {"TowpathBackend": "_plugin", "TowpathL2Adapter": "_l2_adapter"}


def __getattr__(name: str) -> Any:
    # Each is imported when it is asked for, so that it needs only its own part of LMCache.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
