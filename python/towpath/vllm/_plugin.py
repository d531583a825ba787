"""The entry point that every vLLM process runs once Towpath is installed, whatever it serves.

vLLM passes a plugin no configuration. So this only watches the two places that have one, and
imports the rest when it finds the key there.
"""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.worker_base import WorkerBase

from towpath._callers import wrap_after
from towpath.vllm._experts import KEY


@functools.cache
def register() -> None:
    wrap_after(VllmConfig, "__post_init__", _on_config)
    wrap_after(WorkerBase, "__init__", _on_worker)


def _is_enabled(config: Any) -> bool:
    return isinstance(config.additional_config, dict) and KEY in config.additional_config


def _on_config(config: Any, *_: Any, **__: Any) -> None:
    if _is_enabled(config):
        from towpath.vllm._experts.engine import configure

        configure(config)


def _on_worker(worker: Any, *_: Any, **__: Any) -> None:
    if _is_enabled(worker.vllm_config):
        from towpath.vllm._experts.engine import require_internals

        require_internals()
        from towpath.vllm._experts.loading import RemoteModel

        setattr(worker, KEY, RemoteModel(worker))
