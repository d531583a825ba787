"""Keeps track of which weights and adapters one rank computes with.

vLLM tells a connector neither, so this wraps the worker's methods that change them, and reads the
model again whenever the scheduler has seen something else that may have.
"""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.model_executor.model_loader import get_model_loader

from towpath._errors import Unsupported
from towpath._weight_sums import has_twin, top_bit_sums, weight_sums
from towpath.vllm._experts import KEY
from towpath.vllm._identity import digest
from towpath.vllm._internals import call_before, require
from towpath.vllm._keys import adapter_digest
from towpath.vllm._log import log
from towpath.vllm._messages import Scope, Weights
from towpath.vllm._model_code import UnknownModel, attributes, code_digests, constants
from towpath.vllm._ranks import gather_replicas

_UPDATES = ("reload_weights", "update_weights", "finish_weight_update", "apply_model")


class _Sums(NamedTuple):
    #: What stored keys are made of.
    plain: str
    top_bits: str


def _sums(tensor: Any) -> _Sums:
    plain, top_bits = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode()), b""
    if tensor.numel():
        dense = tensor.to_dense() if tensor.is_mkldnn else tensor
        for part in weight_sums(dense):
            plain.update(part)
        top_bits = top_bit_sums(dense)
    return _Sums(plain.hexdigest(), hashlib.sha256(top_bits).hexdigest())


def _plain(sums: dict[str, _Sums]) -> dict[str, str]:
    return {name: each.plain for name, each in sums.items()}


class WeightWatch:
    def __init__(self, worker: Any, config: Any, rank: int, *, named: bool) -> None:
        """`named` says that the weights, as they are now, go by a revision's name."""
        self._config, self._rank = config, rank
        self._model = worker.get_model()
        self._remote: Any = getattr(worker, KEY, None)
        self._experts = self._remote and self._remote.identity()
        self._touched = False
        self._readings = 0
        self._loaded: dict[str, _Sums] = {}
        # A revision also names the code beside the weights, but not that of another repository.
        classes = getattr(config.model_config.hf_config, "auto_map", None)
        self._names_code = named and "--" not in str(classes)
        self._code: list[str] = []
        self._first_settings: dict[str, object] | None = None
        self._first_rounded: dict[str, _Sums] = {}
        self._adapters: dict[int, str | None] = {}
        self._adapter_manager = None
        if config.lora_config is not None:
            require(worker.model_runner, ["lora_manager"])
            self._adapter_manager = worker.model_runner.lora_manager
        # The CPU backend packs weights where torch cannot see them, and leaves empty parameters.
        self._packed = any(each.numel() == 0 and each.is_cpu for each in self._model.parameters())
        if self._packed and not named:
            self._read_checkpoint()
        self._first, self._unknown = self._read()
        self._last = self._first
        # Data-parallel engines compute with each other's experts, so their weights count too.
        replicas = gather_replicas(config, self._first)
        self._sees_all = len(replicas) == 1 and not config.parallel_config.enable_elastic_ep
        self._first_name: str | None = digest(replicas) if replicas[1:] else self._first
        if named:
            self._first_name = digest(self._code) if self._code else None
        self._name = self._first_name
        self.state = Weights({rank: self._full_name()}, 0, {}, (0, 0), self._why_unknown())
        for method in _UPDATES:
            call_before(worker, method, self._touch)
        self._watch_loading()
        if self._adapter_manager is not None:
            self._watch_adapters(self._adapter_manager)

    def refresh(self, resets: int, user_calls: int, experts_changed: bool) -> None:
        """Reads the model again if anything may have changed it. All ranks get the same calls."""
        # A call that changed nothing leaves vLLM's cached pages good to build on.
        is_update = experts_changed
        if self._touched or (resets, user_calls) != self.state.seen:
            is_update |= self._read_again() or resets != self.state.seen[0]
        elif not experts_changed:
            return
        if experts_changed:
            self._experts = self._remote.identity()
        self._readings += 1
        self.state = replace(
            self.state,
            fingerprints={self._rank: self._full_name()},
            updates=self._readings if is_update else self.state.updates,
            seen=(resets, user_calls),
            unknown=self._why_unknown(),
        )

    def have_experts_changed(self) -> bool:
        """Each rank learns it at its own time, and tells the scheduler, which tells them all."""
        return bool(self._remote and self._remote.identity() != self._experts)

    def allows(self, scope: Scope) -> bool:
        """Whether keys of this scope describe what this rank computes."""
        number, files = scope.adapter or (0, None)
        own = self.state.stamp(number)
        # The scope has the latest change on any rank, which may be later than this rank's.
        if self._touched or scope.stamp[0] < own[0] or scope.stamp[1:] != own[1:]:
            return False
        if self.have_experts_changed():
            return False
        if scope.adapter is None or self._adapter_manager is None:
            return True
        is_loaded = number in self._adapter_manager.list_adapters()
        return not is_loaded or self._adapters.get(number) == files

    def _touch(self, *_: Any, **__: Any) -> None:
        self._touched = True

    def _full_name(self) -> str | None:
        return digest(self._name, self._experts.digest) if self._experts else self._name

    def _why_unknown(self) -> str | None:
        if self._experts and not self._experts.digest:
            return "a gRPC worker serves some experts, and its weights cannot be known"
        return self._unknown

    def _read_again(self) -> bool:
        """Returns whether the model may have changed."""
        now, self._unknown = self._read()
        changed = self._touched or now != self._last
        if self._sees_all:
            self._name = self._first_name if now == self._first else now
        elif changed:
            # The other engines cannot be asked here, so new weights get a name of their own.
            self._name = secrets.token_hex()
        self._touched, self._last = False, now
        return changed

    def _read(self) -> tuple[str, str | None]:
        """The model's fingerprint, and why it is worthless if it is."""
        try:
            return self._fingerprint(), None
        except UnknownModel as problem:
            return "unknown", str(problem)
        except (RuntimeError, MemoryError) as problem:
            return "unknown", f"its weights cannot be read: {problem}"

    def _fingerprint(self) -> str:
        """For a model of vLLM's own, as it was loaded, this is the first release's."""
        self._code = code_digests(self._model, with_checkpoints=not self._names_code)
        held = {
            name.replace(".base_layer.", "."): _sums(tensor)
            for name, tensor in self._model.state_dict().items()
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta
        }
        weights, top_bits = digest(_plain(held), _plain(self._loaded)), digest(held, self._loaded)
        more = [self._code, self._changed_settings(), has_twin(weights, top_bits) and top_bits]
        return digest(weights, more) if any(more) else weights

    def _changed_settings(self) -> dict[str, object]:
        """At the start they follow from the configuration, which every key has."""
        now = attributes(self._model) | {
            name: _sums(buffer) for name, buffer in constants(self._model)
        }
        if self._first_settings is None:
            self._first_settings = now
            # A rotary layer rounds its table to the model's dtype when it first runs.
            self._first_rounded = {
                name: _sums(buffer.to(self._config.model_config.dtype))
                for name, buffer in constants(self._model)
            }
        changed = {
            name: value
            for name, value in now.items()
            if value not in (self._first_settings.get(name, value), self._first_rounded.get(name))
        }
        if changed:
            log.info(
                "Towpath's keys now also cover the model's changed %s", ", ".join(changed)[:200]
            )
        return changed

    def _read_checkpoint(self) -> None:
        loading = self._config.load_config
        loader = get_model_loader(loading)
        if hasattr(loader, "get_all_weights"):
            weights = loader.get_all_weights(self._config.model_config, self._model)
            for name, tensor in self._remote.local_part(weights) if self._remote else weights:
                self._loaded[name] = _sums(tensor)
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
                self._loaded[name] = _sums(tensor)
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
