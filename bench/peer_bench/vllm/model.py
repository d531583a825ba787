"""A small random Llama with much KV and little compute, and the answers that it should give."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from peer_bench.measuring import require

VOCABULARY = 256
# In FP32 this is 64 KiB of KV a token. BF16 would be emulated on many processors, and would round
# so coarsely that a wrong block could pass the check.
LAYERS, HEADS, HEAD_SIZE = 16, 4, 128
MAX_TOKENS = 2304
TOLERANCE = 2e-3


class Model:
    """All entrants share `folder`, so the weights and each reference are computed only once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "model.safetensors").exists():
            self._make()

    def check(self, text: list[int], prompt_tokens: int, logprobs: list[dict[int, float]]) -> None:
        """Compares an answer to `text[:prompt_tokens]` with what transformers computes uncached.

        Any text will do that goes on as the answer did, so one pass serves a whole conversation.
        """
        expected = self._reference(text)[prompt_tokens - 1 :]
        error = max(
            abs(value - expected[position, token])
            for position, likeliest in enumerate(logprobs)
            for token, value in likeliest.items()
        )
        require(error < TOLERANCE, f"an answer's log probabilities are off by {error:.2g}")

    def _make(self) -> None:
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(1)
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            head_dim=HEAD_SIZE,
            max_position_embeddings=MAX_TOKENS,
            # With smaller weights, the answer would hardly depend on the prefix.
            initializer_range=0.1,
            tie_word_embeddings=False,
        )
        LlamaForCausalLM(config).save_pretrained(self.folder)

    @functools.cached_property
    def _network(self) -> Any:
        from transformers import LlamaForCausalLM

        return LlamaForCausalLM.from_pretrained(self.folder)

    def _reference(self, text: list[int]) -> Any:
        import torch

        path = self.folder / f"{hashlib.sha256(bytes(text)).hexdigest()}.npy"
        if not path.exists():
            with torch.inference_mode():
                logits = self._network(torch.tensor([text]), use_cache=False).logits[0]
            np.save(path, logits.log_softmax(-1).numpy())
        return np.load(path)
