"""vLLM's KV cache groups, and which of a group's blocks a hit needs.

Full attention needs every block, and its groups are the trunk of a prefix. Sliding windows and
states need only the last blocks before a position. Those are tails, and a position that has the
tails of all groups is a checkpoint.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

from vllm import envs
from vllm.v1 import kv_cache_interface as specs

from towpath._errors import Unsupported

Kind = Literal["full", "sliding", "chunked", "state"]

# Exactly these types. Their subclasses keep things that a block's tokens do not determine.
_KINDS: dict[type, Kind] = {
    specs.FullAttentionSpec: "full",
    specs.MLAAttentionSpec: "full",
    specs.SlidingWindowSpec: "sliding",
    specs.ChunkedLocalAttentionSpec: "chunked",
    specs.MambaSpec: "state",
}


@dataclass(frozen=True)
class Group:
    #: Its position among vLLM's groups.
    index: int
    kind: Kind
    block_size: int
    #: How many earlier tokens a sliding window keeps, or the length of a chunk.
    reach: int = 0

    def first_needed(self, tokens: int) -> int:
        """The first block that is needed to go on after `tokens`."""
        if self.kind == "full":
            return 0
        if self.kind == "chunked":
            return tokens // self.reach * self.reach // self.block_size
        return max(tokens - (1 if self.kind == "state" else self.reach), 0) // self.block_size


class Groups:
    def __init__(self, groups: list[Group], dropped: int = 0) -> None:
        self.all = groups
        self.trunk = [each for each in groups if each.kind == "full"]
        self.tails = [each for each in groups if each.kind != "full"]
        self.states = [each for each in groups if each.kind == "state"]
        #: Hits and checkpoints are at multiples of this.
        self.alignment = math.lcm(*(each.block_size for each in groups))
        #: How many matching blocks a hit leaves out. A draft model's block depends on the token
        #: after it, so only a match of the next block shows that it fits.
        self.dropped = dropped

    @classmethod
    def of(cls, config: Any, cache_config: Any) -> "Groups":
        """Raises for an engine whose blocks cannot be shared."""
        _check_engine(config)
        groups = []
        for index, group in enumerate(cache_config.kv_cache_groups):
            for name, spec in layer_specs(group).items():
                _check_layer(config, name, spec)
            if not group.enable_kv_transfer:
                raise _refusal(f"a model that keeps KV cache group {index} from connectors")
            # A pipeline stage may have none of a group's layers, so this asks the group itself.
            spec = getattr(group.kv_cache_spec, "first_spec", group.kv_cache_spec)
            _check_layer(config, f"group {index}", spec)
            kind, reach = _KINDS[type(spec)], 0
            if kind == "sliding":
                reach = spec.sliding_window - 1 + spec.extra_retained_tokens
            elif kind == "chunked":
                reach = spec.attention_chunk_size
            groups.append(Group(index, kind, spec.block_size, reach))
        if not groups:
            raise _refusal("a model with no KV cache")
        draft = config.speculative_config
        return cls(groups, int(bool(draft and draft.use_eagle_block_drop())))

    @property
    def opaque(self) -> bool:
        """Whether pages are stored as each rank's plain bytes, and not head by head."""
        return bool(self.states) or any(each.block_size != self.alignment for each in self.all)

    def number(self, index: int) -> int:
        """Towpath's number for a group. Its group 0 cannot hold opaque pages."""
        return index + self.opaque

    def prompt_end(self, tokens: int) -> int:
        """The longest hit for a prompt of this length. One token is left to sample from."""
        return self.floor(min(tokens - 1, tokens - self.dropped * self.alignment))

    def floor(self, tokens: int) -> int:
        return max(tokens, 0) // self.alignment * self.alignment


def layer_specs(group: Any) -> dict[str, Any]:
    own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}


def _refusal(what: str, cure: str = "run it without the connector") -> Unsupported:
    return Unsupported(f"TowpathConnector cannot serve {what}; {cure}")


def _check_engine(config: Any) -> None:
    parallel = config.parallel_config
    for kind in ("decode_context", "prefill_context"):
        if (size := getattr(parallel, f"{kind}_parallel_size")) > 1:
            raise _refusal(f"an engine whose {kind}_parallel_size is {size}")
    # Each rank would have a scheduler of its own, and they could disagree about a hit.
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if parallel.distributed_executor_backend == "external_launcher" and ranks > 1:
        raise _refusal("several ranks under external_launcher", "use the mp or ray executor")
    # That executor passes on only the last stage's reports.
    is_ray = parallel.distributed_executor_backend == "ray"
    if is_ray and parallel.pipeline_parallel_size > 1 and not envs.VLLM_USE_RAY_V2_EXECUTOR_BACKEND:
        raise _refusal(
            "a pipeline on Ray's compiled graphs", "unset VLLM_USE_RAY_V2_EXECUTOR_BACKEND"
        )
    if config.model_config.is_diffusion:
        raise _refusal("a model whose tokens attend to later ones")
    if not config.model_config.is_prefix_caching_supported:
        raise _refusal("a model for which vLLM supports no prefix caching")


def _check_layer(config: Any, name: str, spec: Any) -> None:
    kind = _KINDS.get(type(spec))
    if kind is None or (kind != "state" and spec.tokens_per_state != 1):
        raise _refusal(f"a model whose layer {name} keeps a {type(spec).__name__}")
    if kind == "state" and spec.mamba_cache_mode != "align":
        raise _refusal(
            f"the state of {name}, of which vLLM keeps no checkpoints",
            "start it with --enable-prefix-caching",
        )
    if getattr(spec, "non_causal", False):
        raise _refusal("a model whose tokens attend to later ones")
    # Only workers have the layers. This backend's output changes if it continues from a prefix.
    layer = config.compilation_config.static_forward_context.get(name)
    if layer is not None and kind != "state" and layer.get_attn_backend().get_name() == "CPU_MLA":
        raise _refusal("MLA on a CPU without AMX, for which vLLM supports no prefix caching")
