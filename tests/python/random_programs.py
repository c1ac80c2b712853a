"""Seeded random programs, each held wrapped against eager over a series of calls.

`check(seed, **options)` does it for one program. Run as a module, this goes on for a given time.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
import multiprocessing
import random
import re
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.overrides import TorchFunctionMode

import polytrace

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


@dataclasses.dataclass
class Outcome:
    """Everything that a caller can see of a call."""

    tensors: list[torch.Tensor]  # the buffer, the arguments and the results
    error: str | None
    random_state: list[torch.Tensor]

    @classmethod
    def of(cls, model, call, device):
        buffer, x, y = call.arguments(device)
        torch.manual_seed(call.seed)
        try:
            results, error = model(x, y, call.scale), None
        except (RuntimeError, ValueError, IndexError) as raised:
            results, error = [], f"{type(raised).__name__}: {raised}"
        states = [torch.get_rng_state()]
        if buffer.is_cuda:
            states.append(torch.cuda.get_rng_state())
        return cls([buffer, x, y, *results], error, states)

    def layouts(self):
        """For each tensor also the first that it is, and the first whose memory it shares."""
        objects = [id(tensor) for tensor in self.tensors]
        storages = [tensor.untyped_storage()._cdata for tensor in self.tensors]
        return [
            (t.dtype, t.shape, t.stride(), t.storage_offset(), objects.index(o), storages.index(s))
            for t, o, s in zip(self.tensors, objects, storages, strict=True)
        ]


def scale_of_windows(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """A convolution's error is small beside this, even where a large value meets a small weight."""
    peaks = x.abs().nan_to_num(0, 0).amax(-3, keepdim=True)
    mean = torch.ones_like(weight[:1, :1]) / weight[0, 0].numel()
    return torch.conv2d(peaks, mean, None, stride, padding, dilation) * weight.abs().mean()


class Jitter(TorchFunctionMode):
    """Disturbs the operands and results of the functions that may round in more than one way."""

    RELATIVE = frozenset(
        {"conv2d", "conv_transpose2d", "linear", "scaled_dot_product_attention", "add", "silu"}
        | {"sigmoid", "tanh", "softmax", "mean", "cumsum", "interpolate", "avg_pool2d"}
        | {"adaptive_avg_pool2d"}
    )
    AROUND_ONE = frozenset({"group_norm", "layer_norm", "batch_norm", "gelu"})

    def __init__(self, seed, amount):
        super().__init__()
        self.generator, self.amount = torch.Generator().manual_seed(seed), amount

    def noise(self, like):
        return self.amount * torch.randn(like.shape, generator=self.generator).to(like.device)

    def disturbed(self, value):
        return value * (1 + self.noise(value)) if torch.is_tensor(value) else value

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        if name in self.RELATIVE or name in self.AROUND_ONE:
            # Copied in, so that later views alias what they did before.
            result.copy_(self.disturbed(function(*map(self.disturbed, args), **kwargs or {})))
        if name in self.AROUND_ONE:
            result += self.noise(result)
        if name == "conv2d" and result.numel():
            result += self.noise(result) * scale_of_windows(*args, **kwargs or {}) / 4
        if name == "scaled_dot_product_attention" and result.numel():
            # A weight that underflows is zero in some kernels, and subnormal in others.
            largest = args[2].abs().nan_to_num(0, 0).max()
            result += torch.finfo(result.dtype).tiny * largest * self.noise(result).sign()
        return result


def allowances(model, call, device, want, tolerance):
    """Ever wider estimates of how far each of eager's values moves under a `Jitter`."""

    def jittered(seed, amount, *arguments):
        with Jitter(seed, amount):
            return model(*arguments)

    rounding = [tolerance * tensor.abs().nan_to_num(0, 0) for tensor in want.tensors]
    allowed = rounding
    yield allowed
    for seed, amount in itertools.product(range(12), (tolerance, -tolerance)):
        moved = Outcome.of(functools.partial(jittered, seed, amount), call, device).tensors
        allowed = [
            so_far.fmax(least + (a - b).abs())
            for so_far, least, a, b in zip(allowed, rounding, moved, want.tensors, strict=True)
        ]
        yield allowed


def misses(got, want, allowed):
    return ~(((got - want).abs() <= allowed) | (got == want) | (got.isnan() & want.isnan()))


def compare(plain, wrapped, call, device, tolerance):
    """Each value has its own tolerance, so that an outlier excuses only what it reaches."""
    want, got = Outcome.of(plain, call, device), Outcome.of(wrapped, call, device)
    assert got.error == want.error, f"the error is {got.error}, and eager's is {want.error}"
    assert got.layouts() == want.layouts(), f"{got.layouts()} are not eager's {want.layouts()}"
    assert all(map(torch.equal, got.random_state, want.random_state)), "another random state"
    for allowed in allowances(plain, call, device, want, tolerance):
        wrong = list(map(misses, got.tensors, want.tensors, allowed))
        if not any(mask.any() for mask in wrong):
            return got
    index = next(index for index, mask in enumerate(wrong) if mask.any())
    name = ["the buffer", "x", "y"][index] if index < 3 else f"result {index - 3}"
    a, b = got.tensors[index][wrong[index]], want.tensors[index][wrong[index]]
    raise AssertionError(f"{name} has {a} where eager has {b}")


@torch.no_grad()
def check(seed, device="cpu", tolerance=2e-5, wrap=polytrace.wrap, **options):
    """Raises an `AssertionError` that holds the program, or returns the wrapped model's stats.

    `tolerance` is for one operation, relative to its operands. `options` are those of `wrap`.
    Call it on one thread, or eager's own writes between overlapping views are races.
    """
    program = generate(seed)
    plain = program.build().to(device)
    wrapped = wrap(copy.deepcopy(plain), **{"cache_dir": False, **options})
    kept = []
    for index, call in enumerate(program.calls):
        try:
            replays = polytrace.stats(wrapped).replays
            got = compare(plain, wrapped, call, device, tolerance)
            if call.repeats and got.error is None:
                assert polytrace.stats(wrapped).replays > replays, polytrace.explain(wrapped)
            assert not any(misses(a, b, 0).any() for a, b in kept), "an earlier result changed"
            kept = [(tensor, tensor.clone()) for tensor in got.tensors]
        except Exception as error:
            raise AssertionError(f"{program}\nCall {index}, {call}:\n{error}") from error
    return polytrace.stats(wrapped)


def followed_calls(model):
    found = re.search(r"calls followed: (\d+)", polytrace.explain(model))
    return int(found[1]) if found else 0


def nudged(call, rng):
    """The same layouts at other sizes, a side of 1 among them now and then."""
    sizes = (rng.choice([1, 2, 3]), call.sizes[1], *(rng.choice([1, 2, 4, 7, 9]) for _ in "hw"))

    def strides_like(old):
        strides, stride = [0] * 4, 1
        for dim in sorted(range(4), key=lambda dim: (old[dim], -dim)):
            strides[dim] = stride if old[dim] else 0
            stride *= sizes[dim] if old[dim] else 1
        return tuple(strides)

    strides = tuple(map(strides_like, call.strides))
    offsets = (0, 0 if call.one_object else span(sizes, strides[0]))
    return dataclasses.replace(call, sizes=sizes, strides=strides, offsets=offsets, repeats=False)


@torch.no_grad()
def check_following(seed, side_exit, tolerance=2e-5):
    """Makes first calls at many sizes, and returns how many were followed.

    Without `side_exit` every value is returned, so that each predicted size, stride and alias is
    held against the real one.
    """
    program, rng = generate(seed, not side_exit, side_exit), random.Random(seed)
    plain, followed = program.build(), 0
    with tempfile.TemporaryDirectory() as cache_dir:
        for index in range(12):
            call = nudged(program.calls[index // 6 * 4], rng)
            plain.exits = side_exit and index % 6 >= 3
            # A new wrapper has no refusal to remember.
            wrapped = polytrace.wrap(copy.deepcopy(plain), cache_dir=cache_dir)
            try:
                compare(plain, wrapped, call, "cpu", tolerance)
            except Exception as error:
                raise AssertionError(f"{program}\nCall {index}, {call}:\n{error}") from error
            if plain.exits == side_exit:
                followed += followed_calls(wrapped)
    return followed


def check_all(seed):
    followed = check_following(seed, side_exit=False) + check_following(seed, side_exit=True)
    return check(seed).replays, followed


def main():
    parser = argparse.ArgumentParser(description="Holds random programs against eager.")
    parser.add_argument("seconds", type=float, help="0 checks only the first program")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32), help="the first")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    end, replays, followed = time.monotonic() + arguments.seconds, 0, 0
    # In a process of their own, so that a crash or a hang can be reported too.
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    for count in itertools.count(1):
        seed = arguments.seed + count - 1
        try:
            counts = worker.submit(check_all, seed).result(timeout=120)
        except Exception as error:
            for child in multiprocessing.active_children():
                child.kill()
            report = error if isinstance(error, AssertionError) else f"{generate(seed)}\n{error!r}"
            again = f"{sys.executable} {sys.argv[0]} 0 --seed {seed}"
            raise SystemExit(f"{report}\n\nTo repeat it: {again}") from None
        replays, followed = replays + counts[0], followed + counts[1]
        if time.monotonic() >= end:
            break
    print(
        f"{count} programs from seed {arguments.seed} gave eager's results in {replays} replays "
        f"and {followed} followed first calls"
    )


if __name__ == "__main__":
    main()
