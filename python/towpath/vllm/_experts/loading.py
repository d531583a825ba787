"""Has one worker build and load its model without the remote experts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from towpath._errors import InvalidArgument, Unsupported
from towpath._experts import ExpertIdentity
from towpath._ranges import format_ranges
from towpath.vllm._experts import KEY, tensors
from towpath.vllm._experts.hosts import Hosts
from towpath.vllm._experts.layer import RemoteLayer
from towpath.vllm._experts.settings import ExpertSettings
from towpath.vllm._log import log

Weights = Iterable[tuple[str, Any]]


class NoWeights(FusedMoEMethodBase):
    """Takes the place of whichever method the checkpoint's quantisation would have chosen."""

    supports_pre_processed_weights = True

    def create_weights(self, *_: Any, **__: Any) -> None:
        """There are none."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """There is none."""

    def maybe_roundup_sizes(self, hidden_size: int, size: int, *_: Any) -> tuple[int, int]:
        return hidden_size, size


def _load_none(weights: Weights) -> list[str]:
    """Tensors that it left in the iterator would count as unknown."""
    for _ in weights:
        pass
    return []


@contextlib.contextmanager
def _replaced(owner: type, method: str, by: Callable[..., Any]) -> Iterator[None]:
    """`by` gets the original method, and then its arguments."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *given, **named: by(original, *given, **named))
    try:
        yield
    finally:
        setattr(owner, method, original)


class RemoteModel:
    """vLLM's registry of replacements goes by a class's name, which would miss each family's own
    subclass, and it lasts for the whole process. So this replaces the one method by which all of
    them choose their weights, and only while the worker builds its main model. A draft model is
    built later, and keeps its experts.
    """

    _hosts: Hosts

    def __init__(self, worker: Any) -> None:
        settings = ExpertSettings.within(worker.vllm_config.additional_config)
        assert settings is not None
        self._config, self._settings = worker.vllm_config, settings
        #: The number of each layer that has remote experts, by the name of its module.
        self._numbers: dict[str, int] = {}
        self._layers: list[RemoteLayer] = []
        self._has_experts = self._is_built = self._is_loaded = False
        self._load_model = worker.load_model
        worker.load_model = self._load

    def identity(self) -> ExpertIdentity:
        return self._hosts.router.identity()

    def local_part(self, weights: Weights) -> Weights:
        settings, experts = self._settings, self._hosts.router.model.experts_a_layer
        return tensors.local_part(weights, settings.local_layers, settings.local_ids, experts)

    def _load(self, *given: Any, **named: Any) -> None:
        self._hosts = Hosts(self._settings)
        self._check_ranges()
        with _replaced(BaseModelLoader, "create_model", self._create_model):
            self._load_model(*given, **named)
        if not self._is_built:
            loader = self._config.load_config.load_format
            raise Unsupported(f"{KEY} does not work with --load-format {loader}")
        self._is_loaded = True
        if self._settings.local_ids:
            self._refuse_routing_kernels()
        if any(each.calls_hosts for each in self._layers):
            self._hosts.verify(self._config)
            self._hosts.report(sorted(self._numbers.values()))

    def _check_ranges(self) -> None:
        model = self._config.model_config
        for name, count in (
            ("local_layers", model.get_total_num_hidden_layers()),
            ("local_ids", self._hosts.router.model.experts_a_layer),
        ):
            if beyond := [each for each in getattr(self._settings, name) if each >= count]:
                raise InvalidArgument(
                    f"{KEY}: {name} has {format_ranges(beyond)}, and the last is {count - 1}"
                )

    def _create_model(self, create: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self._is_built:
            return create(*given, **named)
        with _replaced(RoutedExperts, "_get_quant_method", self._choose_method):
            model = create(*given, **named)
        self._is_built = True
        # A stage of a pipeline may have only dense layers.
        has_stages = self._config.parallel_config.pipeline_parallel_size > 1
        if not (self._has_experts or (has_stages and self._config.model_config.is_moe)):
            raise Unsupported(f"{KEY}: {type(model).__name__} has no layer of routed experts")
        for runner in model.modules():
            if isinstance(runner, MoERunner) and runner.layer_name in self._numbers:
                self._take_over(runner)
        self._filter_weights(model)
        return model

    def _choose_method(
        self, choose: Callable[..., Any], layer: Any, name: str, quantisation: Any, moe: Any
    ) -> Any:
        self._has_experts = True
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        if tensors.OTHER_TOWER.search(name) or set(numbers[:1]) & {*self._settings.local_layers}:
            return choose(layer, name, quantisation, moe)
        if len(numbers) != 1 or numbers[0] in self._numbers.values():
            raise Unsupported(f"{KEY} needs one set of experts in a layer, unlike {name}")
        if layer.expert_map_manager.num_fused_shared_experts:
            raise Unsupported(f"{KEY} does not work with shared experts fused into the routed ones")
        self._hosts.check_layer(numbers[0], moe.hidden_dim, moe.num_experts)
        self._numbers[name] = numbers[0]
        if not (count := len(self._settings.local_ids)):
            # A loader that hands the layer its tensors may know names that `tensors` does not.
            layer.load_weights = _load_none
            return NoWeights(moe)
        if quantisation and quantisation.get_name() == "gpt_oss_mxfp4":
            raise Unsupported(
                f"{KEY}: vLLM loads only whole layers of gpt-oss's MXFP4, so use local_layers "
                "instead of local_ids"
            )
        # To its kernel and its loader, this is a smaller layer whose tokens choose one expert.
        moe.num_experts = moe.num_local_experts = moe.num_logical_experts = count
        layer.global_num_experts = layer.local_num_experts = count
        moe.experts_per_token = layer.top_k = 1
        return choose(layer, name, quantisation, moe)

    def _take_over(self, runner: Any) -> None:
        if runner._fse_fuse_gate:
            raise Unsupported(
                f"{KEY} does not work with a shared expert's gate fused into the router"
            )
        number = self._numbers[runner.layer_name]
        self._layers.append(RemoteLayer(runner, number, self._hosts, self._settings.local_ids))

    def _filter_weights(self, model: Any) -> None:
        load_weights = model.load_weights

        def watched(weights: Weights) -> Iterator[tuple[str, Any]]:
            for name, tensor in weights:
                if self._is_loaded and tensors.is_remote(name, self._settings.local_layers):
                    log.warning_once("New weights do not reach the experts on Towpath's hosts")
                yield name, tensor

        def filtered(weights: Weights, *given: Any, **named: Any) -> Any:
            if self._is_loaded and self._settings.local_ids:
                raise Unsupported(f"{KEY} cannot load weights again with local_ids; restart vLLM")
            return load_weights(self.local_part(watched(weights)), *given, **named)

        model.load_weights = filtered

    def _refuse_routing_kernels(self) -> None:
        """Only a loaded layer knows its kernel."""
        for name in self._numbers:
            if self._config.compilation_config.static_forward_context[name].is_monolithic:
                raise Unsupported(
                    f"{KEY}: local_ids needs a kernel that does not route by itself, unlike that "
                    f"of {name}; choose another with --moe-backend, or use local_layers"
                )
