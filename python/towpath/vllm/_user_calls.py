"""Notices the calls by which a user's program can change the workers' model.

`reload_weights`, `apply_model`, a weight transfer and a trainer's own worker extension all go
through the engine core's `collective_rpc`, which vLLM does not use for its own steps.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore

from towpath._callers import calling, wrap_before

_HARMLESS = (
    *("get_", "list_", "save_", "check_health", "checkpoint_", "compute_weight_checksums"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine", "synchronize_device"),
    *("reset_mm_cache", "reset_encoder_cache", "profile"),
)


def watch_user_calls(on_call: Callable[[str], None]) -> Any:
    """Call it while the engine core makes its scheduler. Returns the core, or None without one."""

    def before(method: Any, *_: Any, **__: Any) -> None:
        if not isinstance(method, str):
            on_call("a function")
        elif not method.startswith(_HARMLESS):
            on_call(method)

    if core := calling(EngineCore):
        wrap_before(core, "collective_rpc", before)
    return core
