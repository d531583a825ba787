"""Small random checkpoints as each family stores them, and what their experts should give."""

import json

import ml_dtypes
import numpy as np

LAYERS, EXPERTS = 2, 4
TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I64": np.int64,
}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
COUNT_KEYS = {
    "deepseek_v3": "n_routed_experts",
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "olmoe"], "num_experts"),
}


def write_safetensors(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        kind = next(key for key, value in TYPES.items() if tensor.dtype == value)
        ends = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": ends}
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


class Checkpoint:
    """`kind` is a key of TYPES, in which U8 stands for MXFP4."""

    def __init__(self, family="qwen3_moe", kind="BF16", *, hidden=64, middle=176, stacked=False):
        self.family, self.kind, self.hidden = family, kind, hidden
        self.random = np.random.default_rng(1)
        self.tensors, self.exact = {}, {}
        self.layers = range(1 if family == "deepseek_v3" else 0, LAYERS)
        self.config = {
            "model_type": family,
            "hidden_size": hidden,
            "intermediate_size": middle,
            "num_hidden_layers": LAYERS,
            "first_k_dense_replace": self.layers[0],
            COUNT_KEYS.get(family, "num_local_experts"): EXPERTS,
        }
        for layer in self.layers:
            self.exact[layer] = self.add_layer(f"model.layers.{layer}.", hidden, middle, stacked)

    def add(self, name, *shape):
        """Returns the values that the stored tensor stands for."""
        if self.kind == "U8":
            codes = self.random.integers(16, size=(*shape[:-1], shape[-1] // 32, 32), dtype="u1")
            powers = self.random.integers(121, 124, size=codes.shape[:-1], dtype="u1")
            self.tensors[name + "_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            self.tensors[name + "_scales"] = powers
            return (FP4[codes] * 2.0 ** (powers[..., None] - 127.0)).reshape(shape)
        values = self.random.normal(size=shape)
        if self.kind != "F8_E4M3":
            values = (values / shape[-1] ** 0.5).astype(TYPES[self.kind])
            self.tensors[name] = values.swapaxes(1, 2) if self.family == "gpt_oss" else values
            return values.astype(float)
        self.tensors[name] = values = (values * 50).astype(TYPES[self.kind])
        scales = self.random.uniform(1e-3, 4e-3, [-(-size // 128) for size in shape]).astype("f4")
        self.tensors[name + "_scale_inv"] = scales
        return values.astype(float) * np.kron(scales, np.ones((128, 128)))[: shape[0], : shape[1]]

    def add_layer(self, prefix, hidden, middle, stacked):
        granite, mixtral = self.family == "granitemoe", self.family == "mixtral"
        prefix += "block_sparse_moe." if granite or mixtral else "mlp."
        if not (stacked or granite or self.family == "gpt_oss"):
            names = ["w1", "w3", "w2"] if mixtral else ["gate_proj", "up_proj", "down_proj"]
            shapes = [(middle, hidden), (middle, hidden), (hidden, middle)]
            return [
                [self.add(f"{prefix}experts.{at}.{name}.weight", *shape) for at in range(EXPERTS)]
                for name, shape in zip(names, shapes, strict=True)
            ]
        names = ["experts.gate_up_proj", "experts.down_proj"]
        names = ["input_linear.weight", "output_linear.weight"] if granite else names
        both = self.add(prefix + names[0], EXPERTS, 2 * middle, hidden)
        down = self.add(prefix + names[1], EXPERTS, hidden, middle)
        if self.family != "gpt_oss":
            return both[:, :middle], both[:, middle:], down
        biases = [self.random.normal(0, 4, each.shape[:2]).astype("f4") for each in (both, down)]
        for name, bias in zip(names, biases, strict=True):
            self.tensors[f"{prefix}{name}_bias"] = bias
        return both[:, ::2], both[:, 1::2], down, *biases

    def redo(self, layer, expert, matrix, kind, scales=None):
        """Stores one matrix as another kind. `scales` is for FP8, and its shape gives the block."""
        part = ("gate", "up", "down")[matrix]
        name = f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
        rows, columns = self.tensors[name].shape
        self.tensors.pop(name + "_scale_inv", None)
        usual, self.kind = self.kind, kind
        values = self.add(name, rows, columns)
        self.kind = usual
        if scales is not None:
            self.tensors[name + "_scale_inv"] = scales
            grid = np.atleast_2d(2.0 ** (scales - 127.0) if scales.dtype == "u1" else scales)
            block = np.ones((rows // grid.shape[0], columns // grid.shape[1]))
            values = self.tensors[name].astype(float) * np.kron(grid.astype(float), block)
        self.exact[layer][matrix][expert] = values

    def save(self, folder, shards=2):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        if shards == 1:
            write_safetensors(folder / "model.safetensors", self.tensors)
            return folder
        files = {name: f"model-{at % shards}.safetensors" for at, name in enumerate(self.tensors)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        for file in set(files.values()):
            part = {name: each for name, each in self.tensors.items() if files[name] == file}
            write_safetensors(folder / file, part)
        return folder

    def batch(self, tokens=9, top_k=2, dtype=np.float32):
        x = self.random.normal(size=(tokens, self.hidden)).astype(dtype)
        ids = self.random.random((tokens, EXPERTS)).argsort()[:, :top_k]
        return x, ids, self.random.random((tokens, top_k), np.float32)

    def expected(self, layer, x, ids, weights):
        gates, ups, downs, *biases = self.exact[layer]
        x = x.astype(float)
        out = np.zeros(x.shape)
        for at in range(EXPERTS):
            gate, up = x @ gates[at].T, x @ ups[at].T
            if biases:
                gate = np.minimum(gate + biases[0][at, ::2], 7)
                up = np.clip(up + biases[0][at, 1::2], -7, 7) + 1
            rows = (up * gate / (1 + np.exp(-gate * (1.702 if biases else 1)))) @ downs[at].T
            rows += biases[1][at] if biases else 0
            out += (weights * (ids == at)).sum(1, keepdims=True) * rows
        return out


def relative_error(found, exact):
    return np.linalg.norm(found.astype(float) - exact) / np.linalg.norm(exact)
