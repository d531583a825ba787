"""A KV connector for vLLM, and a tier under vLLM's own offloading. vLLM loads either by name.

It finds the plugin for remote experts, `_plugin`, through the package's entry point.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towpath.vllm._connector import TowpathConnector
    from towpath.vllm._tier import TowpathTier

__all__ = ["TowpathConnector", "TowpathTier"]

_MODULES = {"TowpathConnector": "_connector", "TowpathTier": "_tier"}


def __getattr__(name: str) -> Any:
    # Each is imported when it is asked for, so that it needs only its own part of vLLM.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "TowpathConnector":
        importlib.import_module(f"{__name__}._internals").require_all()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
