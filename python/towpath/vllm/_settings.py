"""The connector's configuration, and the engines that it refuses."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from vllm.v1 import kv_cache_interface as specs

from towpath import _arguments
from towpath._errors import InvalidArgument, Unsupported
from towpath.vllm._messages import Geometry

# Exactly these: their subclasses keep state that a block's tokens do not determine.
_PAGED_SPECS = (
    specs.FullAttentionSpec,
    specs.MLAAttentionSpec,
    specs.SlidingWindowSpec,
    specs.ChunkedLocalAttentionSpec,
)


@dataclass(frozen=True)
class Settings:
    """The keys of `kv_connector_extra_config`."""

    model: str
    node: str | list[str] = "127.0.0.1:7411"
    revision: str | None = None
    timeout: float = 10.0
    credentials: str | None = None
    require: str | None = None
    tls: bool = False

    @classmethod
    def of(cls, config: Any) -> "Settings":
        given = config.kv_transfer_config.kv_connector_extra_config
        known = [each.name for each in fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            raise InvalidArgument(
                f"kv_connector_extra_config has no key {unknown[0]!r}; known: {', '.join(known)}"
            )
        made = cls(**{"model": config.model_config.served_model_name, **given})
        if not made.node:
            raise InvalidArgument('node must be "HOST:PORT", the path of a socket, or a list')
        if not _arguments.amount("timeout", made.timeout):
            raise InvalidArgument("timeout must be more than 0 seconds")
        if not isinstance(made.tls, bool):
            raise InvalidArgument(f"tls must be true or false, not {made.tls!r}")
        for name in ("model", "revision", "credentials"):
            _arguments.raw(name, getattr(made, name))
        return made

    @property
    def lookup_timeout(self) -> float:
        """Shorter, since a request waits for it with nothing to show."""
        return self.timeout / 5

    def cache_options(self, geometry: Geometry) -> dict[str, Any]:
        connection = {"credentials": self.credentials, "require": self.require, "tls": self.tls}
        return {"model": self.model, "dtype": "uint8", **connection, **asdict(geometry)}


def starting_revision(config: Any, settings: Settings) -> str | None:
    """A name for the weights as loaded, if one can be trusted. Any number of ranks can share it."""
    from_hub = config.load_config.load_format in ("auto", "hf", "safetensors")
    commit = getattr(config.model_config.revision, "resolved", None)
    return settings.revision or (commit if from_hub else None)


def layer_specs(config: Any, cache_config: Any) -> dict[str, Any]:
    """Each cached layer's specification. Raises for an engine whose blocks cannot be shared."""

    def refuse(what: str) -> Unsupported:
        return Unsupported(f"TowpathConnector cannot serve {what}; run it without the connector")

    parallel = config.parallel_config
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if (size := getattr(parallel, f"{kind}_parallel_size")) > 1:
            raise refuse(f"an engine whose {kind}_parallel_size is {size}")
    found = {}
    for group in cache_config.kv_cache_groups:
        for name in group.layer_names:
            own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
            spec = found[name] = own.get(name, group.kv_cache_spec)
            if type(spec) not in _PAGED_SPECS or spec.tokens_per_state != 1:
                raise refuse(f"a model whose layer {name} keeps a {type(spec).__name__}")
            if getattr(spec, "non_causal", False) or config.model_config.is_diffusion:
                raise refuse("a model whose tokens attend to later ones")
    if len(cache_config.kv_cache_groups) != 1:
        raise refuse(f"a model with {len(cache_config.kv_cache_groups)} groups of KV cache")
    if not config.model_config.is_prefix_caching_supported:
        raise refuse("a model for which vLLM supports no prefix caching")
    # Only workers have the layers. This backend's output changes if it continues from a prefix.
    for name, layer in config.compilation_config.static_forward_context.items():
        if name in found and layer.get_attn_backend().get_name() == "CPU_MLA":
            raise refuse("MLA on a CPU without AMX, for which vLLM supports no prefix caching")
    return found
