"""Gives a model's linear layers 8-bit weights, for the benchmark and the tests."""

from collections.abc import Callable
from typing import Any

import gguf
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torchao import quantization


def to_gguf(model: Any, kind: gguf.GGMLQuantizationType = gguf.GGMLQuantizationType.Q8_0) -> None:
    for name, old in list(model.named_modules()):
        if isinstance(old, torch.nn.Linear):
            new: Any = GGUFLinear(old.in_features, old.out_features, True, old.weight.dtype, "meta")
            blocks = gguf.quants.quantize(old.weight.detach().float().numpy(), kind)
            new.weight, new.bias = (
                GGUFParameter(torch.from_numpy(blocks), quant_type=kind),
                old.bias,
            )
            model.set_submodule(name, new)


def to_torchao_int8(model: Any) -> None:
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


FORMATS: dict[str, Callable[[Any], None]] = {"torchao int8": to_torchao_int8, "GGUF Q8_0": to_gguf}
