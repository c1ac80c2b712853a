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
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.overrides import TorchFunctionMode

import polytrace
from program_generator import (
    generate,
    span,
)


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
