"""One worker's connection to the hosts."""

import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from huggingface_hub import try_to_load_from_cache
from vllm.platforms import current_platform

from towpath import _rdma
from towpath._errors import Error, InvalidArgument, Unreachable, Unsupported
from towpath._experts import Experts
from towpath._ranges import format_experts, format_ranges
from towpath.vllm._experts import KEY
from towpath.vllm._experts.settings import ExpertSettings
from towpath.vllm._log import log

_ACTIVATION = re.compile("hidden_act|activation|act_fn|swiglu")
_LOOPBACK = re.compile(r"127\.|localhost:|\[::1\]:|/")


class Hosts:
    def __init__(self, settings: ExpertSettings) -> None:
        self._settings = settings
        try:
            self.router = Experts(
                settings.node,
                model=settings.model,
                require=settings.require,
                tls=settings.tls,
                credentials=settings.credentials,
                discover=settings.discover,
                **_rdma.among(vars(settings)),
            )
        except Error as problem:
            raise type(problem)(f"{KEY} can use none of its hosts: {problem}") from None
        self._served = self.router.model
        self._shares_cores = current_platform.is_cpu() and any(
            each.transport == "shm" or _LOOPBACK.match(each.address) for each in self.router.hosts()
        )

    def check_layer(self, layer: int, hidden_size: int, experts: int) -> None:
        served = self._served
        same_sizes = (hidden_size, experts) == (served.hidden_size, served.experts_a_layer)
        if not same_sizes or layer not in served.layers:
            raise InvalidArgument(
                f"{KEY}: the hosts serve {served.name}, which has {served.experts_a_layer} experts "
                f"of the hidden size {served.hidden_size} in layers {format_ranges(served.layers)};"
                f" this model has {experts} of {hidden_size} in layer {layer}"
            )

    def verify(self, config: Any) -> None:
        """From now on, hosts with other experts are refused. Call it once the files are there."""
        wanted = self._settings.verify
        if wanted is False:
            return
        try:
            checkpoint = wanted if isinstance(wanted, str) else _own_checkpoint(config)
            changes = {} if isinstance(wanted, str) else _overrides(config.model_config)
            proof = self.router.verify(checkpoint, config=changes)
        except Error as problem:
            if wanted is True and isinstance(problem, Unsupported):
                log.warning(
                    "It is not known whether the hosts have this model's experts: %s. The setting "
                    "verify can name the checkpoint that they should have.",
                    problem,
                )
                return
            raise type(problem)(f"{KEY} cannot verify its hosts: {problem}") from None
        if not self.router.identity().digest:
            log.warning("It is not known whether the gRPC workers have exactly these experts")
        if proof.compared < proof.experts:
            log.warning(
                "%d of the hosts' %d experts were compared whole with %s, the others by a sample",
                *(proof.compared, proof.experts, checkpoint),
            )

    def report(self, layers: Sequence[int]) -> None:
        """Missing experts are no error, since their hosts may still be starting."""
        hosts = [
            f"{each.address} ({each.problem or f'{each.transport}, {each.numerics}'})"
            for each in self.router.hosts()
        ]
        log.info(
            "Towpath runs experts of %s, layers %s, on %s",
            *(self._served.name, format_ranges(layers), ", ".join(hosts)),
        )
        local, missing = set(self._settings.local_ids), self.router.missing()
        if needed := format_experts({x: set(missing[x]) - local for x in missing if x in layers}):
            log.warning("No host has the experts %s yet", needed)

    def forward(self, layer: int, tensors: Sequence[Any], meanwhile: Callable[[], None]) -> None:
        """An error would end the engine, so this waits for a host that is away, as in a restart.

        `meanwhile` may be called more than once.
        """
        timeout = self._settings.timeout
        deadline, has_warned = time.monotonic() + timeout, False
        x, ids, weights, out = tensors
        while True:
            try:
                return self.router._forward(
                    layer, x, ids, weights, out, timeout, None, meanwhile, self._shares_cores
                )
            except Unreachable as problem:
                # The router has waited for a replica for a while, so this does not spin.
                if time.monotonic() >= deadline:
                    raise Unreachable(
                        f"{KEY} has waited for {timeout:g} s, its timeout: {problem}"
                    ) from None
                if not has_warned:
                    log.warning("Towpath waits up to %g s for a host: %s", timeout, problem)
                has_warned = True


def _own_checkpoint(config: Any) -> str:
    model, loading = config.model_config, config.load_config
    if loading.load_format == "dummy" or model.model_weights:
        source = model.model_weights or "--load-format dummy"
        raise Unsupported(f"the engine's weights come from {source}")
    if os.path.isdir(model.model):
        return str(model.model)
    revision = getattr(model.revision, "resolved", None) or model.revision
    # With a `download_dir`, the weights are there, and the configuration may be elsewhere.
    for name in ("model.safetensors", "model.safetensors.index.json"):
        found = try_to_load_from_cache(model.model, name, loading.download_dir, revision)
        if isinstance(found, str):
            folder = os.path.dirname(found)
            if os.path.exists(os.path.join(folder, "config.json")):
                return folder
    raise Unsupported(f"no folder has both the safetensors and the config.json of {model.model}")


def _overrides(model: Any) -> dict[str, Any]:
    """What `--hf-overrides` can change of how the experts compute."""
    text = model.hf_text_config.to_dict() if model.hf_overrides else {}
    return {name: value for name, value in text.items() if _ACTIVATION.search(name)}
