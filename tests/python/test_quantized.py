"""Quantized weights are replayed whole."""

import sys

import bitsandbytes
import gguf
import pytest
import torch
from torch import nn
from torchao import quantization

import polytrace
from pairs import Pair
from quantized_weights import to_gguf


def layers():
    return nn.Sequential(nn.Linear(256, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))


def replace_linears(model, make):
    for index in (0, 3):
        model[index] = make(model[index])


def in_bitsandbytes(layer, **options):
    def make(old):
        new = layer(old.in_features, old.out_features, **options)
        new.load_state_dict(old.state_dict())
        return new.to("cpu").eval()

    return lambda model: replace_linears(model, make)


def in_torchao(config):
    return lambda model: quantization.quantize_(model, config())


KINDS = {
    "gguf Q8_0": to_gguf,
    "gguf Q4_1": lambda model: to_gguf(model, gguf.GGMLQuantizationType.Q4_1),
    "int8": in_torchao(quantization.Int8WeightOnlyConfig),
    "dynamic int8": in_torchao(quantization.Int8DynamicActivationInt8WeightConfig),
    "fp8": in_torchao(quantization.Float8WeightOnlyConfig),
    "dynamic fp8": in_torchao(quantization.Float8DynamicActivationFloat8WeightConfig),
    "nf4": in_bitsandbytes(bitsandbytes.nn.Linear4bit, quant_type="nf4"),
    "LLM.int8": in_bitsandbytes(bitsandbytes.nn.Linear8bitLt, has_fp16_weights=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_weights(kind, monkeypatch):
    # torchao offers dynamic FP8 only on some GPUs, though its code runs anywhere.
    monkeypatch.setattr(quantization.quant_api, "_check_hardware_support", lambda _: None)
    # It looks for a package in each call, and pytest's own finder reads files.
    monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if "pytest" not in repr(f)])
    pair = Pair(layers())
    pair.replays(torch.randn(2, 40, 256))
    pair.edit(KINDS[kind])
    for tokens in (40, 40, 23):
        pair.replays(torch.randn(2, tokens, 256), settling=2)
    assert pair.stats.fallbacks == 0, pair.explanation
    is_packed = "widen_in_packer x2" in pair.explanation
    assert is_packed or kind not in ("gguf Q8_0", "int8", "fp8"), pair.explanation


def test_a_change_inside_a_quantized_weight_is_seen():
    pair, x = Pair(layers()), torch.randn(4, 256)
    pair.edit(KINDS["int8"])
    pair.replays(x)
    pair.edit(lambda model: model[0].weight.scale.mul_(2))
    pair.replays(x, settling=0)
    pair.edit(lambda model: setattr(model[3].weight, "qdata", model[3].weight.qdata // 2))
    pair.replays(x, settling=0)


@pytest.mark.parametrize("step", [lambda x: x.to(torch.int8).float(), torch.round])
def test_a_model_that_quantizes_its_activations_keeps_eagers_bits(step):
    class Requantizing(nn.Sequential):
        def forward(self, x):
            return self[3](step(self[1](self[0](x)) * 30))

    pair = Pair(Requantizing(*layers()), tolerance=0)
    for rows in (64, 50):
        pair.replays(torch.randn(rows, 256))
    assert "@cpu" not in polytrace.explain(pair.wrapped, plans=True)


def test_a_subclass_that_only_dispatches_falls_back():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = Pair(nn.Linear(4, 4))
    pair.edit(lambda model: setattr(model, "extra", TwoTensor(torch.ones(4), torch.ones(4))))
    pair.replays(torch.randn(2, 4))
    pair.wrapped.weight = nn.Parameter(TwoTensor(torch.ones(4, 4), torch.zeros(4, 4)))
    result = pair.wrapped(torch.ones(1, 4))
    torch.testing.assert_close(result.a - result.b, torch.full((1, 4), 4.0))
    assert pair.stats.fallbacks == 1
