"""Keeps track of which weights and adapters one rank computes with.

vLLM tells a connector neither, so this wraps the worker's methods that change them.
"""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.model_loader import get_model_loader

from towpath._errors import Unsupported
from towpath._weight_sums import weight_sums
from towpath.vllm._identity import digest
from towpath.vllm._internals import call_before, require
from towpath.vllm._keys import adapter_digest
from towpath.vllm._messages import Scope, Weights
from towpath.vllm._ranks import gather_replicas

_UPDATES = ("reload_weights", "update_weights", "finish_weight_update", "apply_model")


def _tensor_digest(tensor: Any) -> str:
    sums = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if tensor.numel():
        for part in weight_sums(tensor.to_dense() if tensor.is_mkldnn else tensor):
            sums.update(part)
    return sums.hexdigest()


class WeightWatch:
    def __init__(self, worker: Any, config: Any, rank: int, *, named: bool) -> None:
        """`named` says that the weights, as they are now, go by a revision's name."""
        self._config, self._rank = config, rank
        self._model = worker.get_model()
        self._touched = False
        self._loaded: dict[str, str] = {}
        self._adapters: dict[int, str | None] = {}
        self._adapter_manager = None
        if config.lora_config is not None:
            require(worker.model_runner, ["lora_manager"])
            self._adapter_manager = worker.model_runner.lora_manager
        # The CPU backend packs weights where torch cannot see them, and leaves empty parameters.
        self._packed = any(each.numel() == 0 and each.is_cpu for each in self._model.parameters())
        if self._packed and not named:
            self._read_checkpoint()
        self._first = self._last = self._fingerprint()
        # Data-parallel engines compute with each other's experts, so their weights count too.
        replicas = gather_replicas(config, self._first)
        self._sees_all = len(replicas) == 1 and not config.parallel_config.enable_elastic_ep
        self._first_name = None if named else digest(replicas) if replicas[1:] else self._first
        self.state = Weights({rank: self._first_name}, 0, {}, 0)
        for method in _UPDATES:
            call_before(worker, method, self._touch)
        self._watch_loading()
        if self._adapter_manager is not None:
            self._watch_adapters(self._adapter_manager)

    def refresh(self, resets: int) -> None:
        """Reads the weights again if anything may have changed them."""
        if self._touched or resets != self.state.resets:
            now = self._fingerprint()
            name = self._first_name if now == self._first else now
            if not self._sees_all:
                # The other engines cannot be asked here, so new weights get a name of their own.
                changed = self._touched or now != self._last
                name = secrets.token_hex() if changed else self.state.fingerprints[self._rank]
            self._touched, self._last = False, now
            self.state = replace(
                self.state,
                fingerprints={self._rank: name},
                updates=self.state.updates + 1,
                resets=resets,
            )

    def allows(self, scope: Scope) -> bool:
        """Whether keys of this scope describe what this rank computes."""
        number, files = scope.adapter or (0, None)
        if self._touched or scope.stamp != self.state.stamp(number):
            return False
        if scope.adapter is None or self._adapter_manager is None:
            return True
        is_loaded = number in self._adapter_manager.list_adapters()
        return not is_loaded or self._adapters.get(number) == files

    def _touch(self, *_: Any, **__: Any) -> None:
        self._touched = True

    def _fingerprint(self) -> str:
        held = {
            name.replace(".base_layer.", "."): _tensor_digest(tensor)
            for name, tensor in self._model.state_dict().items()
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta
        }
        return digest(held, self._loaded)

    def _read_checkpoint(self) -> None:
        loading = self._config.load_config
        loader = get_model_loader(loading)
        if hasattr(loader, "get_all_weights"):
            for name, tensor in loader.get_all_weights(self._config.model_config, self._model):
                self._loaded[name] = _tensor_digest(tensor)
        elif loading.load_format != "dummy":
            raise Unsupported(
                f"weights loaded as {loading.load_format} cannot be fingerprinted on the CPU; "
                "name them with revision in kv_connector_extra_config"
            )

    def _watch_loading(self) -> None:
        """Trainers' own worker extensions call the model's `load_weights` directly."""
        load_weights = self._model.load_weights

        def noted(weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
            for name, tensor in weights:
                self._loaded[name] = _tensor_digest(tensor)
                yield name, tensor

        def watched(weights: Any, *arguments: Any, **options: Any) -> Any:
            self._touch()
            return load_weights(noted(weights) if self._packed else weights, *arguments, **options)

        self._model.load_weights = watched

    def _watch_adapters(self, manager: Any) -> None:
        """An adapter's files can change while the worker goes on with what it read of them."""
        require(manager, ["_load_adapter", "list_adapters"])
        load_adapter = manager._load_adapter

        def watched(lora: Any) -> Any:
            before = adapter_digest(self._config, lora)
            loaded = load_adapter(lora)
            files = before if before == adapter_digest(self._config, lora) else None
            number = lora.lora_int_id
            if self._adapters.get(number, files) != files:
                counts = self.state.adapter_updates
                self.state = replace(
                    self.state, adapter_updates=counts | {number: counts.get(number, 0) + 1}
                )
            self._adapters[number] = files
            return loaded

        manager._load_adapter = watched
