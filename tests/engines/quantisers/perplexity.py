"""Prints Granite's perplexity with its experts on a host in each format.

    cd tests/engines/quantisers
    ../../../build/engines/quantisers/bin/python perplexity.py LIBGGML_BASE [FORMAT...]

LIBGGML_BASE is the libggml-base.so that `bench/peers moe` builds. It makes the GGUF types.
"""

import ctypes
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import torch
import towpath
from huggingface_hub import snapshot_download
from quantisers import Awq, Compressed, Gptq, ModelOptNvfp4
from safetensors.torch import load_file, save_file
from towpath.transformers import load_with_remote_experts
from transformers import AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOPICS, TOKENS = ["execmodel", "import", "objects", "typesmapping"], 512
SAFETENSORS = {
    "FP8": lambda: Compressed("float-quantized", "FP8_DYNAMIC"),
    "INT4": lambda: Compressed("pack-quantized", "W4A16", group_size=32),
    "GPTQ": Gptq,
    "AWQ": Awq,
    "NVFP4": ModelOptNvfp4,
}
FORMATS = ["BF16", "int8", "int4", *SAFETENSORS, "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "MXFP4"]


def matrices_of(folder, config):
    """Yields each layer's gate, up and down matrices, with the experts stacked."""
    stored = load_file(folder / "model.safetensors")
    for layer in range(config["num_hidden_layers"]):
        stem = f"model.layers.{layer}.block_sparse_moe."
        stacks = (
            *stored[stem + "input_linear.weight"].chunk(2, 1),
            stored[stem + "output_linear.weight"],
        )
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            yield layer, part, stack.float().contiguous()


def write_safetensors(source, config, quantiser, folder):
    stored = {}
    for layer, part, stack in matrices_of(source, config):
        for expert, weight in enumerate(stack):
            stem = f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj."
            stored |= {stem + end: x.contiguous() for end, x in quantiser.store(weight)[0].items()}
    save_file(stored, folder / "model.safetensors")
    # This family computes the same, and has a tensor for each expert, as the quantisers write them.
    config = config | {"model_type": "olmoe", "num_experts": config["num_local_experts"]}
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantiser.config})
    )


def write_gguf(source, config, kind, folder):
    quantise = ctypes.CDLL(sys.argv[1]).ggml_quantize_chunk
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    quantise.argtypes = [ctypes.c_int, pointer, pointer, size, size, size, pointer]
    writer = gguf.GGUFWriter(folder / "model.gguf", "granitemoe")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_count(config["num_local_experts"])

    def quantised(weight):
        blocks = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind), "u1")
        quantise(kind, weight.data_ptr(), blocks.ctypes.data, 0, *weight.shape, None)
        return blocks

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for layer, part, stack in matrices_of(source, config):
            blocks = np.stack(list(threads.map(quantised, stack)))
            writer.add_tensor(f"blk.{layer}.ffn_{part}_exps.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def log_probabilities(source, settings, texts, activations):
    """The rest of the model is FP32, and only what its experts get is rounded to `activations`."""
    with towpath.Experts(None, settings=settings) as experts:
        model = load_with_remote_experts(source, experts, dtype=torch.float32, verify=False)
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(
                    lambda _, given: (given[0].to(activations), *given[1:])
                )
                module.register_forward_hook(lambda _, given, out: out.float())
        return model(texts).logits[:, :-1].log_softmax(-1)


def main():
    torch.set_grad_enabled(False)
    source = Path(snapshot_download(MODEL))
    config = json.loads((source / "config.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = torch.tensor(
        [tokenizer(" ".join(topics[x].split())).input_ids[:TOKENS] for x in TOPICS]
    )
    exact = log_probabilities(source, {"experts": source}, texts, torch.float32)

    def report(name, found):
        perplexity = (-found.gather(-1, texts[:, 1:, None]).mean()).exp()
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        print(f"| {name} | {perplexity:.2f} | {divergence:.4f} |", flush=True)

    print("| experts | perplexity | KL divergence |")
    report("BF16, with FP32 activations", exact)
    for name in sys.argv[2:] or FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"experts": folder}
            if name in SAFETENSORS:
                write_safetensors(source, config, SAFETENSORS[name](), Path(folder))
            elif name in FORMATS[:3]:
                settings = {
                    "experts": source,
                    "experts_quantize": "none" if name == "BF16" else name,
                }
            else:
                write_gguf(source, config, gguf.GGMLQuantizationType[name], Path(folder))
            report(name, log_probabilities(source, settings, texts, torch.bfloat16))


if __name__ == "__main__":
    main()
