"""Decides whether a call of `generate` can start from a cached prefix."""

from typing import Any

from towpath._block_bypasses import Bypass

# With any of these, generation does not keep one cache that starts with the prompt.
_OTHER_DECODING = (
    "assistant_early_exit",
    "assistant_model",
    "cache_implementation",
    "custom_generate",
    "dola_layers",
    "guidance_scale",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_FOR_EVERY_TOKEN = ("output_attentions", "output_hidden_states")
_NO_INPUTS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}


def check_is_plain(model: Any, input_ids: Any, arguments: dict[str, Any]) -> None:
    """Raises `Bypass` unless it is one prompt, with no padding and no other input."""
    own = model.generation_config
    given = arguments.get("generation_config") or own

    def setting(name: str) -> Any:
        # What a given configuration leaves open, transformers takes from the model's.
        value = getattr(given, name, None)
        return arguments.get(name, getattr(own, name, None) if value is None else value)

    for name in sorted(arguments.keys() - _NO_INPUTS):
        if not hasattr(given, name):
            raise Bypass("other_inputs", f"generate was given {name}")
    if input_ids is None or input_ids.dim() != 2 or input_ids.shape[0] != 1:
        raise Bypass("batch", "input_ids is not one prompt")
    mask, pad = arguments.get("attention_mask"), setting("pad_token_id")
    # With no mask, transformers takes pad tokens in the prompt for padding.
    if mask is None and pad is not None and (input_ids == pad).any():
        raise Bypass(
            "padding", "the prompt has pad tokens; pass an attention_mask if they are no padding"
        )
    if mask is not None and (mask.shape != input_ids.shape or not (mask == 1).all()):
        raise Bypass("padding", "the attention_mask is not all ones")
    for name in _OTHER_DECODING:
        if setting(name):
            raise Bypass("other_decoding", f"{name} is set")
    for name in _FOR_EVERY_TOKEN:
        if setting(name) and setting("return_dict_in_generate"):
            raise Bypass(
                "outputs_for_every_token", f"{name} is set, and a cached token would have none"
            )
    for name in ("num_beams", "num_return_sequences"):
        if (setting(name) or 1) != 1:
            raise Bypass("other_decoding", f"{name} is over 1")
    if setting("use_cache") is False:
        raise Bypass("other_decoding", "use_cache is off")
