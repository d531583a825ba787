"""Small random models with experts, and their hosts."""

import contextlib
import json
import shutil

import torch
import transformers
from processes import Node
from safetensors.torch import load_file, save_file
from vllm_models import HYBRID

SIZES = HYBRID | {"num_hidden_layers": 3, "num_experts_per_tok": 2}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
VISION |= {"out_hidden_size": 128, "deepstack_visual_indexes": [0]}
#: For each `model_type`, what it needs besides.
FAMILIES = {
    # It has a shared expert, a dense layer, and a tensor for each expert.
    "qwen2_moe": {
        "num_experts": 8,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "mlp_only_layers": [1],
    },
    "granitemoe": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64, "sliding_window": 64},
    # It weights an expert's input.
    "llama4_text": {
        "num_local_experts": 8,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 128,
        "head_dim": 32,
        "attention_chunk_size": 512,
    },
    # It routes within groups, and scales the sum.
    "glm4_moe": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "routed_scaling_factor": 2.5,
        "head_dim": 32,
    },
    # Its language model lies under a prefix, beside one for images.
    "qwen3_vl_moe": {
        "num_experts": 8,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]},
    },
}


def moe_checkpoint(folder, family, seed=0, **changes):
    torch.manual_seed(seed)
    values, kind = SIZES | FAMILIES[family] | changes, transformers.AutoModelForCausalLM
    if family == "qwen3_vl_moe":
        values = {"text_config": values, "vision_config": VISION, "tie_word_embeddings": False}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(transformers.AutoConfig.for_model(family, **values))
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
        # The hub has these transposed, which is all that vLLM takes.
        if family == "qwen3_vl_moe" and ".experts." in name:
            parameter.data = parameter.data.mT.contiguous()
    model.save_pretrained(folder)
    return folder


def with_mtp(folder):
    """Gives a GLM the layer that predicts a second token, which transformers does not write."""
    tensors = load_file(folder / "model.safetensors")
    last = {name: each for name, each in tensors.items() if ".layers.2." in name}
    added = {name.partition(".layers.2.")[2]: each for name, each in last.items()}
    added |= {f"{name}.weight": torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    added["eh_proj.weight"] = torch.randn(128, 256) / 16
    added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    added["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.3.{name}": each.clone() for name, each in added.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def mxfp4_twins(folder):
    """One gpt-oss in two folders, with its experts as floats and as MXFP4."""
    exact = moe_checkpoint(folder / "exact", "gpt_oss")
    packed = shutil.copytree(exact, folder / "packed")
    floats = load_file(exact / "model.safetensors")
    blocks = {name: each for name, each in floats.items() if not name.endswith("_proj")}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in floats.keys() - blocks.keys():
        experts, inputs, rows = floats[name].shape
        codes = torch.randint(16, (experts, rows, inputs // 32, 32), dtype=torch.uint8)
        blocks[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        blocks[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        floats[name] = (torch.cat([values, -values])[codes.long()] / 16).flatten(2).mT.contiguous()
    save_file(floats, exact / "model.safetensors")
    save_file(blocks, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (packed / "config.json").write_text(json.dumps(config))
    return exact, packed


class Hosts(contextlib.ExitStack):
    """One host for each list of flags. Each can be started again at its address."""

    def __init__(self, folder, checkpoint, *flags):
        super().__init__()
        self.checkpoint, self.credentials = checkpoint, str(folder / "credentials")
        self.nodes = [self.start("127.0.0.1:0", *each) for each in flags or [[]]]

    def start(self, address, *flags):
        own = ("--listen", address, "--credentials", self.credentials, "--experts", self.checkpoint)
        return self.enter_context(Node(*own, *flags))

    def restart(self, index, *flags):
        self.nodes[index].kill()
        self.nodes[index] = self.start(self.nodes[index].address, *flags)

    def config(self, **settings):
        """For `--additional-config`."""
        own = {"node": [each.address for each in self.nodes], "credentials": self.credentials}
        return {"towpath_experts": own | settings}

    def stats(self):
        return [each.status("--credentials", self.credentials)["experts"] for each in self.nodes]

    def rows(self):
        """They have computed one for each token and chosen expert."""
        return sum(each["rows"] for each in self.stats())
