"""Each format as its own library writes and reads it, with weights rounded to the nearest.

A quantiser has the `config` for "quantization_config". Its `store` gives a matrix's tensors by the
ends of their names, and the values that its library reads from them, in FP32.
"""

import types

import torch


def scales_and_zeros(weight, bits, groups, symmetric):
    """For `groups` with each input's group, as [rows, groups]."""
    index, shape = groups.long().expand_as(weight), (len(weight), int(groups.max()) + 1)
    least, most = (torch.zeros(shape).scatter_reduce(1, index, weight, x) for x in ("amin", "amax"))
    if symmetric:
        scales = (torch.maximum(most, -least) / (2 ** (bits - 1) - 1)).clamp(min=1e-6).half()
        return scales, torch.full(shape, 2 ** (bits - 1), dtype=torch.int32)
    # The margin keeps a rounded zero point from pushing a code out of range.
    scales = ((most - least) / (2**bits - 2)).clamp(min=1e-6).half()
    return scales, (-least / scales).ceil().int()


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


class Gptq:
    def __init__(self, bits=4, group=128, *, symmetric=True, by_activation=False, version="gptq"):
        self.bits, self.group, self.symmetric = bits, group, symmetric
        self.by_activation, self.version = by_activation, version
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group}
        self.config |= {"sym": symmetric, "desc_act": by_activation, "checkpoint_format": version}

    def store(self, weight):
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.utils import model as formats

        rows, inputs = weight.shape
        groups = torch.arange(inputs) // (inputs if self.group < 0 else self.group)
        groups = (groups[torch.randperm(inputs)] if self.by_activation else groups).int()
        layer = TorchLinear(self.bits, self.group, self.symmetric, self.by_activation, inputs, rows)
        scales, zeros = scales_and_zeros(weight, self.bits, groups, self.symmetric)
        layer.pack_original(linear_of(weight), scales.float(), zeros, groups)
        if self.version == "gptq":
            settings = types.SimpleNamespace(bits=self.bits, pack_dtype=torch.int32)
            formats.convert_gptq_v2_to_v1_format_module(layer, settings)
        tensors = {x: getattr(layer, x).clone() for x in ("qweight", "qzeros", "scales", "g_idx")}
        if self.version == "gptq":
            formats.convert_gptq_v1_to_v2_format_module(layer, self.bits, torch.int32)
        layer.scales = layer.scales.float()
        return tensors, layer.dequantize_weight().T


class Awq:
    def __init__(self, group=128):
        self.group = group
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}

    def store(self, weight):
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.utils.packing_utils import dequantize_gemm

        groups = torch.arange(weight.shape[1]) // self.group
        scales, zeros = scales_and_zeros(weight, 4, groups, symmetric=False)
        layer = WQLinear_GEMM.from_linear(
            linear_of(weight), 4, self.group, False, scales.T.float(), zeros.T
        )
        values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, self.group)
        return {x: getattr(layer, x) for x in ("qweight", "qzeros", "scales")}, values.T


class Compressed:
    """`weights` has changes to the arguments of one of compressed-tensors' presets."""

    def __init__(self, packing, preset, scale_type=torch.bfloat16, **weights):
        from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

        self.packing, self.scale_type = packing, scale_type
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.scheme.weights = QuantizationArgs(**self.scheme.weights.model_dump() | weights)
        self.config = {"quant_method": "compressed-tensors", "format": packing}
        self.config["config_groups"] = {"group_0": self.scheme.model_dump(mode="json")}

    def blocks_of(self, weight):
        """As [row blocks, input blocks, the values of each]."""
        how, (rows, inputs) = self.scheme.weights, weight.shape
        usual = (rows if how.strategy == "tensor" else 1, how.group_size or inputs)
        high, wide = how.block_structure or usual
        padded = torch.nn.functional.pad(weight, (0, -inputs % wide, 0, -rows % high))
        return padded.unfold(0, high, high).unfold(1, wide, wide).flatten(2)

    def store(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        how, state = self.scheme.weights, {"weight": weight}
        if how.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        whole = state.get("weight_global_scale")
        scales, zeros = calculate_qparams(*self.blocks_of(weight).aminmax(dim=2), how, whole)
        scales = (scales.flatten() if how.strategy == "tensor" else scales).to(self.scale_type)
        state |= {"weight_scale": scales, "weight_zero_point": zeros.view(scales.shape)}
        compressor = BaseCompressor.get_value_from_registry(self.packing)
        tensors = compressor.compress(state, self.scheme)
        if whole is None:
            stored = tensors["weight_scale"]
            wide = {"weight_scale": stored.float()} if stored.is_floating_point() else {}
            return tensors, compressor.decompress(tensors | wide, self.scheme)["weight"].float()
        # Its `decompress` would round these to bfloat16.
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape).float()
        scales = tensors["weight_scale"].float()
        return tensors, dequantize(codes, scales, args=how, global_scale=whole)


class ModelOptNvfp4:
    def __init__(self):
        self.config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    def store(self, weight):
        # ModelOpt decorates a function that is not used here with it, and PyTorch has dropped it.
        vars(torch.jit).setdefault("script", lambda function: function)
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        codes, scales, whole = NVFP4QTensor.quantize(weight, 16)
        values = codes.dequantize(
            torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16}
        )
        tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
        return tensors | {"input_scale": torch.ones(())}, values
