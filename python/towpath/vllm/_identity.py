"""The parts of vLLM's configuration that shape keys and values, in a form that never varies."""

import hashlib
import json
import re
from typing import Any

# Where the model was loaded from, and by what, does not shape its keys and values.
_IRRELEVANT_CONFIG = {"_name_or_path", "transformers_version", "_commit_hash"}


def _plain(value: Any) -> Any:
    """The value without what differs between processes or machines."""
    if isinstance(value, dict):
        return {str(k): _plain(v) for k, v in value.items() if k not in _IRRELEVANT_CONFIG}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _text(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True, default=str)


def digest(*values: Any) -> str:
    return hashlib.sha256(_text(values).encode()).hexdigest()[:32]


def depends_on_length(model: Any) -> bool:
    """vLLM picks these RoPE frequencies once, by the longest request that it allows."""
    architecture = _text(model.hf_config.to_dict())
    return bool(re.search(r'"(rope_)?type": "(longrope|su|dynamic)"', architecture))


def computation(config: Any) -> list[Any]:
    """Stored blocks are found under this, so its form must stay."""
    model, draft = config.model_config, config.speculative_config
    media = model.multimodal_config
    return [
        _text(model.hf_config.to_dict()),
        model.max_model_len if depends_on_length(model) else None,
        [model.dtype, model.quantization, getattr(model, "quantization_config", None)],
        [model.model_impl, model.disable_sliding_window, config.cache_config.cache_dtype],
        media and [media.mm_processor_kwargs, media.media_io_kwargs, media.video_pruning_rate],
        draft and [draft.method, draft.model],
    ]
