"""Draws a random program, and the calls to make of it, from a seed."""

import dataclasses
import random
import re
import string

import torch

# Every value is an image with the program's C channels. In a template, {a} and {b} are values of
# one size, and any other field is drawn from LAYERS or CHOICES.
LAYERS = {
    "conv": ["nn.Conv2d(C, C, 3, padding=1)", "nn.Conv2d(C, C, 3, padding=1, bias=False)"],
    "other_conv": [
        "nn.Conv2d(C, C, 1)",
        "nn.Conv2d(C, C, (1, 5), padding='same')",
        "nn.Conv2d(C, C, 3, padding=2, dilation=2)",
        "nn.Conv2d(C, C, 3, padding=1, groups=C)",
        "nn.Conv2d(C, C, 3, padding=1, padding_mode='replicate')",
    ],
    "unpadded_conv": ["nn.Conv2d(C, C, 3)"],
    "strided_conv": ["nn.Conv2d(C, C, 3, stride=2)"],
    "joining_conv": ["nn.Conv2d(2 * C, C, 3, padding=1)", "nn.Conv2d(2 * C, C, 1)"],
    "transposed_conv": ["nn.ConvTranspose2d(C, C, 2, stride=2)"],
    "norm": ["nn.GroupNorm(1, C)", "nn.GroupNorm(max(C // 4, 1), C)", "nn.BatchNorm2d(C)"],
    "layer_norm": ["nn.LayerNorm(C)"],
    "linear": ["nn.Linear(C, C)", "nn.Linear(C, C, bias=False)"],
    "widening_linear": ["nn.Linear(C, 2 * C)"],
}
CHOICES = {
    "factor": ["2", "2.0", "2.01", "1.01", "1.5", "0.7", "3", "(2, 1)"],
    "mode": ["'nearest'", "'nearest'", "'nearest-exact'", "'bilinear'", "'bicubic'", "'area'"],
    "sides": ["(1, 1, 1, 1)", "(0, 1, 0, 1)", "(2, 0)"],
    "filling": ["value=0.0", "value=-9999.0", "mode='reflect'", "mode='circular'"],
    "attending": ["", "", ", scale=0.3", ", is_causal=True"],
}
SAME_SIZE = [
    "{conv}({a})",
    "{conv}({a}) + {b}",
    "{b} + ({conv}({a}) + {b}.mean((2, 3), keepdim=True))",
    "{conv}(F.silu({norm}({a})))",
    "{other_conv}({a})",
    "{unpadded_conv}(F.pad({a}, (1, 1, 1, 1), {filling}))",
    "{joining_conv}(torch.cat([{a}, {b}], 1))",
    "{norm}({a})",
    "F.silu({a})",
    "{a} * torch.sigmoid({a})",
    "{a}.relu()",
    "{a} + {b}",
    "torch.add({a}, {b}, alpha=scale)",
    "{a} * {b}.tanh()",
    "{a} * scale",
    "{a} / {a}.shape[3]",
    "{a} - {b}.mean(1, keepdim=True)",
    "{a}.softmax(1)",
    "{a}.flip(3)",
    "{a}.cumsum(2)",
    "F.max_pool2d({a}, 3, 1, 1)",
    "{a} * 2 if {a}.shape[2] % 2 else -{a}",
    "image({linear}(tokens({a})), {a})",
    "image({linear}({layer_norm}(tokens({a}))) + tokens({b}), {a})",
    "image(geglu({widening_linear}(tokens({a}))), {a})",
    "image(attend({linear}(t := tokens({a})), {linear}(t), {linear}(t){attending}), {a})",
    "image(attend(tokens({a}), tokens({b}), tokens({b}){attending}), {a})",
    "{a} + torch.randn_like({a})",
    "{a} * torch.rand({a}.shape[2:], device={a}.device)",
    "F.dropout({a}, 0.3)",
    "(torch.randn(3), {a})[1]",
]
VIEWS_AND_COPIES = [
    "{a}.data",
    "{a}.data - {b}",
    "{a}.detach()",
    "{a}[:]",
    "{a}.view(-1).view({a}.shape)",
    "{a}.reshape(-1).view({a}.shape)",
    "{a}.flatten(2).unflatten(2, {a}.shape[2:])",
    "{a}[:, :1].expand_as({b})",
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.clone()",
    "{a}.float()",
    "{a}.double().float()",
    "{a} / 1",
    "F.dropout({a}, 0.5, training=False)",
]
OTHER_SIZE = [
    "{a}.transpose(2, 3)",
    "{a}[..., ::2]",
    "{a}[:, :, {a}.shape[2] // 2 :]",
    "{a}[-1:]",
    "torch.cat([{a}, {b}], 3)",
    "F.interpolate({a}, scale_factor={factor}, mode={mode})",
    "{conv}(F.interpolate({a}, scale_factor={factor}))",
    "{conv}(F.interpolate({a}, [2 * side - 1 for side in {a}.shape[2:]]))",
    "F.pad({a}, {sides}, {filling})",
    "{conv}(F.pad({a}, (1, -1, 0, 2)))",
    "{strided_conv}(F.pad({a}, (0, 1, 0, 1)))",
    "{transposed_conv}({a})",
    "F.avg_pool2d({a}, 2, ceil_mode=True)",
    "F.max_pool2d({a}, 2)",
    "F.adaptive_avg_pool2d({a}, (3, 1))",
]
WRITES = [
    "{a} += {b}",
    "{a}.mul_(scale)",
    "{a}.relu_()",
    "{a}.copy_({b})",
    "{a}.data.sub_(1)",
    "{a}[:, 0] = 0",
    "{a}[..., -1:] = {b}[..., :1] * 2",
    "{a}[:, :, ::2].neg_()",
    "{a}.flatten(2)[..., 0].fill_(-9999.0)",
    "{a}[:, -1].normal_()",
    "torch.mul({b}, 0.5, out={a})",
]
# What a followed call cannot put off. `e` is the operand that was about to be used.
SIDE_EXITS = [
    "float(e.sum())",
    "e.data_ptr()",
    "os.getpid()",
    "torch.rot90(e)",
    "e.nonzero()",
    "setattr(e, 'data', e.data)",
    "x.mul_(-1)",
    "e.mul_(-1).rot90()",
    "e[..., 9999]",
    "e @ torch.ones(9999, 1)",
    "forgive(lambda: torch.cat([e, torch.ones(3)]))",
]
SOURCE = """\
import os
import torch
import torch.nn.functional as F
from torch import nn

C = {channels}

def tokens(x):
    return x.flatten(2).transpose(1, 2)

def image(x, like):
    return x.transpose(1, 2).reshape(like.shape)

def geglu(x):
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)

def attend(*operands, **options):
    heads = [x.unflatten(2, (2 - C % 2, -1)).transpose(1, 2) for x in operands]
    return F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)

def forgive(attempt):
    try:
        attempt()
    except RuntimeError:
        pass

class Model(nn.Module):
    exits = False

    def __init__(self):
        super().__init__(){layers}

    def forward(self, x, y, scale):{statements}
"""


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments x and y, which are views of one buffer, and a number."""

    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    offsets: tuple[int, ...]
    one_object: bool
    scale: float
    values: str
    seed: int
    repeats: bool  # the previous call but for the values, so that it must be replayed

    def arguments(self, device):
        generator = torch.Generator().manual_seed(self.seed)
        length = max(self.offsets) + max(span(self.sizes, strides) for strides in self.strides)
        buffer = torch.randn(length, generator=generator)
        if self.values == "whole":
            buffer = buffer.mul(3).round()
        elif self.values == "half dark":
            buffer[: length // 2] *= 1e-4
        elif self.values != "normal":
            buffer[torch.randint(length, (3,), generator=generator)] = float(self.values)
        buffer = buffer.to(device)
        x, y = map(buffer.as_strided, [self.sizes] * 2, self.strides, self.offsets)
        return buffer, x, x if self.one_object else y


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    source: str
    calls: list[Call]

    def build(self):
        namespace = {}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), namespace)
        torch.manual_seed(self.seed)
        model = namespace["Model"]().eval().requires_grad_(False)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # or every norm would scale by one and shift by zero
                parameter += torch.randn_like(parameter) / 4
        return model

    def __str__(self):
        return f"The program of seed {self.seed}:\n\n{self.source}"


def span(sizes, strides):
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def draw_strides(rng, sizes):
    inner_first = rng.choice([(3, 2, 1, 0)] * 3 + [(1, 3, 2, 0)] * 2 + [(2, 3, 1, 0), (0, 3, 1, 2)])
    strides, stride = [0] * 4, rng.choice([1] * 7 + [2])
    for dim in inner_first:
        if rng.random() > 0.02:  # or else it is expanded
            strides[dim] = stride
            stride *= sizes[dim] + (rng.random() < 0.05)
    return tuple(strides)


def draw_calls(rng, channels, may_be_large):
    """At each size, x and y move about their buffer: apart, overlapping, or in one place."""
    calls = []
    for _ in range(3):
        sides = [rng.choice([1, 2, 3, 5, 8, 8, 12, 13, 16]) for _ in range(2)]
        if may_be_large and rng.random() < 0.25:  # PyTorch has other kernels for these
            sides = [rng.choice([37, 64]) for _ in range(2)]
        sizes = (rng.choice([1, 1, 2]), channels, *sides)
        first = draw_strides(rng, sizes)
        strides = (first, first if rng.random() < 0.7 else draw_strides(rng, sizes))
        apart = max(span(sizes, each) for each in strides)
        for _ in range(2):
            start = rng.choice([0, 0, 1, apart])
            gap = rng.choice([0, 0, 1, first[2], apart, apart, apart + 3, 2 * apart])
            offsets = tuple(rng.sample([start, start + gap], 2))
            one_object = gap == 0 and rng.random() < 0.4
            scale = rng.choice([0.5, 0.5, 0.5, 1, -2.0])
            for repeats in (False, True):
                values = rng.choice(["normal"] * 8 + ["whole", "half dark", "-9999", "1e6", "nan"])
                seed = rng.getrandbits(32)
                calls.append(
                    Call(sizes, strides, offsets, one_object, scale, values, seed, repeats)
                )
    return [*calls, dataclasses.replace(calls[0], seed=rng.getrandbits(32))]


def with_side_exit(rng, statements):
    """Before a random operation, the program does something else if the model's `exits` is set."""
    uses = [
        (index, use)
        for index, statement in enumerate(statements)
        for use in re.finditer(r"(?<!^)\b(x|y|v\d+)\b(?! =)", statement)
    ]
    index, use = rng.choice(uses)
    line = statements[index]
    turning = f"{line[: use.start()]}turn({use[0]}){line[use.end() :]}"
    turn = f"turn = lambda e: (self.exits and [{rng.choice(SIDE_EXITS)}], e)[1]"
    return [turn, *statements[:index], turning, *statements[index + 1 :]]


def generate(seed, returns_all=False, side_exit=False):
    rng = random.Random(seed)
    channels = rng.choice([1, 3, 8, 16, 16, 32])
    layers, statements = [], []
    size_of = {"x": "x", "y": "x"}  # each value, and the first one that has its size

    def fill(template, a):
        text = ""
        for literal, field, _, _ in string.Formatter().parse(template):
            text += literal
            if field == "a":
                text += a
            elif field == "b":
                text += rng.choice([name for name in size_of if size_of[name] == size_of[a]])
            elif field in CHOICES:
                text += rng.choice(CHOICES[field])
            elif field is not None:
                name = f"self.{field}{len(layers)}"
                layers.append(f"{name} = {rng.choice(LAYERS[field])}")
                text += name
        return text

    resizings = 0
    for index in range(rng.randint(2, 10)):
        # Chains of values that are used once are what the rewrites look for.
        a = list(size_of)[-1] if rng.random() < 0.6 else rng.choice(list(size_of))
        weights = [5, 2, 2, 2 if resizings < 2 else 0]
        (kind,) = rng.choices([SAME_SIZE, VIEWS_AND_COPIES, WRITES, OTHER_SIZE], weights)
        text = fill(rng.choice(kind), a)
        if kind is not WRITES:
            name = f"v{index}"
            text = f"{name} = {text}"
            size_of[name] = name if kind is OTHER_SIZE else size_of[a]
            resizings += kind is OTHER_SIZE
        statements.append(text)
    results = [list(size_of)[-1], *rng.choices(list(size_of), k=rng.choice([0, 0, 1, 2]))]
    statements.append(f"return [{', '.join(size_of if returns_all else results)}]")
    if side_exit:
        statements = with_side_exit(random.Random(seed), statements)

    def block(lines):
        return "".join(f"\n        {line}" for line in lines)

    source = SOURCE.format(channels=channels, layers=block(layers), statements=block(statements))
    may_be_large = channels <= 8 and not any("attend(" in line for line in statements)
    return Program(seed, source, draw_calls(rng, channels, may_be_large))
