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
}


def moe_checkpoint(folder, family, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    model.save_pretrained(folder)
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
