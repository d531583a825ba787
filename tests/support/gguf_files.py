"""Small random GGUF models, which the `gguf` package writes and dequantises."""

import gguf
import numpy as np
from checkpoints import EXPERTS, LAYERS, Checkpoint

# The package cannot quantise to these, so their blocks are random, with scales at these bytes.
SCALES_AT = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q2_K": (80, 82)}


def random_tensor(random, kind, shape):
    """Returns the stored bytes, and the values that they stand for."""
    number = gguf.GGMLQuantizationType[kind]
    if kind in SCALES_AT:
        inputs, size = gguf.GGML_QUANT_SIZES[number]
        blocks = random.integers(256, size=(*shape[:-1], shape[-1] // inputs, size), dtype="u1")
        scales = random.normal(0, 1e-4, (*blocks.shape[:-1], 1))
        # The second scale is that of the offsets, which centres the weights as real ones are.
        for at, factor in zip(SCALES_AT[kind], (1, 15.5 if kind == "Q5_K" else 7.5), strict=False):
            blocks[..., at : at + 2] = (scales * factor).astype("f2").view("u1")
        stored = blocks.reshape(*shape[:-1], -1)
    else:
        stored = gguf.quantize(random.normal(0, shape[-1] ** -0.5, shape).astype("f4"), number)
    return stored, gguf.dequantize(stored, number)


class GgufModel(Checkpoint):
    """The matrices take turns among `kinds`. Its `save` writes the same values as FP32."""

    def __init__(self, *kinds, architecture="qwen3moe", fused=False, hidden=256, middle=512):
        super().__init__(kind="F32", hidden=hidden, middle=middle, stacked=True)
        self.architecture, self.stored = architecture, {}
        self.metadata = {"block_count": LAYERS, "embedding_length": hidden, "expert_count": EXPERTS}
        self.metadata |= {"feed_forward_length": 7 * middle, "expert_feed_forward_length": middle}
        shapes = (
            {"gate_up": (2 * middle, hidden)}
            if fused
            else dict.fromkeys(["gate", "up"], (middle, hidden))
        )
        for layer in self.layers:
            matrices = []
            for part, shape in (shapes | {"down": (hidden, middle)}).items():
                kind = kinds[len(self.stored) % len(kinds)]
                stored, values = random_tensor(self.random, kind, (EXPERTS, *shape))
                self.stored[f"blk.{layer}.ffn_{part}_exps.weight"] = stored, kind
                matrices.append(values)
            both, down = np.concatenate(matrices[:-1], 1), matrices[-1]
            self.exact[layer] = [both[:, :middle], both[:, middle:], down]
            self.tensors[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = both
            self.tensors[f"model.layers.{layer}.mlp.experts.down_proj"] = down

    def write(self, path, alignment=None, **options):
        """Returns the files. `options` are those of the writer."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        # A tokenizer makes the header longer than the reader's buffer.
        writer.add_token_list([f"token {at}" for at in range(20_000)])
        writer.add_token_scores([0.5] * 20_000)
        writer.add_chat_template("{{ text }}" * 500)
        for key, value in self.metadata.items():
            add = writer.add_array if isinstance(value, list) else writer.add_uint32
            add(f"{self.architecture}.{key}", value)
        for name, (stored, kind) in self.stored.items():
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)
