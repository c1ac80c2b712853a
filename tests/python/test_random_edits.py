"""Seeded sequences of edits, sizes and calls never set a wrapped model apart from a plain one."""

import contextlib
import random

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pairs import Pair, assert_matches


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra, self.scales = base, nn.Conv2d(4, 4, 1), {"style": 1.0}

    def forward(self, x):
        return self.base(x) + self.extra(x) * self.scales["style"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 4, 3, padding=1)
        self.middle = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1))
        self.last = nn.Conv2d(4, 4, 3, padding=1)
        self.drop = nn.Dropout(0.2)
        self.register_buffer("offset", torch.zeros(4, 1, 1))
        self.gains, self.counting, self.calls = [1.0], False, 0

    def forward(self, x, strength=1.0, options=None):
        skip = self.first(x)
        y = F.interpolate(self.middle(F.avg_pool2d(skip, 2, ceil_mode=True)), skip.shape[2:])
        y = self.drop(self.last(y) + skip) * sum(self.gains) + self.offset
        if x.shape[2] % 2 and strength > 0.5:
            y = y.flip(3) * strength
        if self.counting:
            self.calls += 1
        if options is not None:
            options["size"] = y.shape[3]
            y = y + options["extras"].pop()
        return y * getattr(self, "late", 1) + self.calls


def toggle_adapter(model, _):
    wrapped = isinstance(model.first, Adapter)
    model.first = model.first.base if wrapped else Adapter(model.first).to(model.offset.dtype)


def change_type(model, number):
    model.to(torch.float64 if number < 0.3 else torch.float32)


EDITS = [
    lambda m, r: m.last.weight.mul_(0.5 + r),
    lambda m, r: m.last.weight.data.add_(r / 10),
    lambda m, r: setattr(m.last.bias, "data", m.last.bias + r),
    lambda m, r: setattr(m.last, "weight", nn.Parameter(torch.randn_like(m.last.weight) / 6)),
    lambda m, r: m.offset.fill_(r),
    lambda m, r: setattr(m, "offset", m.offset - r),
    lambda m, r: m.gains.append(r),
    lambda m, r: setattr(m, "gains", [1.0]),
    lambda m, r: setattr(m, "late", r + 0.5),
    lambda m, r: vars(m).pop("late", None),
    lambda m, r: setattr(m, "counting", r < 0.3),
    lambda m, r: m.train(r < 0.3),
    change_type,
    lambda m, r: m.middle.insert(1, nn.Tanh()),
    lambda m, r: len(m.middle) > 1 and m.middle.pop(1),
    lambda m, r: m.last.register_forward_hook(lambda module, args, out: out + r),
    lambda m, r: m.last._forward_hooks.clear(),
    lambda m, r: getattr(m.first, "scales", {}).update(style=r),
    toggle_adapter,
]


def random_call(numbers, dtype):
    shape = numbers.choice([1, 2]), 4, numbers.choice([4, 7, 8]), numbers.choice([5, 8])
    layout = numbers.choice([torch.contiguous_format] * 3 + [torch.channels_last])
    x = torch.randn(shape, dtype=dtype).contiguous(memory_format=layout)
    strength, with_options = numbers.choice([0.2, 0.9, 1]), numbers.random() < 0.3
    mode = numbers.choice([contextlib.nullcontext] * 4 + [torch.inference_mode, torch.enable_grad])

    def use(model):
        options = {"extras": [x + 1, x * 2]} if with_options else None
        with mode():
            result = model(x, strength, options)
        return result, result.requires_grad, options

    return use


@pytest.mark.parametrize("seed", range(12))
def test_random_edits(seed):
    numbers = random.Random(seed)
    pair = Pair(Model(), confirm=seed % 2 == 0)
    calls = []
    for _ in range(150):
        if numbers.random() < 0.2:
            edit, number = numbers.choice(EDITS), numbers.random()
            dtype = pair.plain.offset.dtype
            pair.edit(lambda model, edit=edit, number=number: edit(model, number))
            calls = calls if dtype == pair.plain.offset.dtype else []
        if not calls or numbers.random() < 0.3:
            calls = [*calls[-1:], random_call(numbers, pair.plain.offset.dtype)]
        pair.compare(numbers.choice(calls))
    assert_matches(dict(pair.wrapped.state_dict()), dict(pair.plain.state_dict()))
    assert pair.wrapped.calls == pair.plain.calls and pair.stats.replays >= 15
    assert "polytrace failed" not in pair.explanation


class StepCache:
    """Hangs on a block, and skips it while its input hardly changes."""

    def __init__(self, block):
        self.inner, self.last, self.change = block.forward, None, None
        block.forward, block.cache = self, self

    def __call__(self, x):
        is_like = self.last is not None and (self.last.shape, self.last.dtype) == (x.shape, x.dtype)
        if not is_like or (x - self.last).abs().mean() > 0.01 or torch.is_grad_enabled():
            self.change = self.inner(x) - x
        self.last = x.detach()
        return x + self.change


def move_weights(layer, _):
    for parameter in layer.parameters():
        with torch.inference_mode(False):
            parameter.data = parameter.data.clone()


@pytest.mark.parametrize("seed", range(8))
def test_random_edits_with_regions_offloading_and_a_step_cache(seed):
    numbers = random.Random(seed)
    pair = Pair(nn.Sequential(Model(), Model(), nn.Conv2d(4, 4, 1)), confirm=seed % 2 == 0)
    pair.edit(lambda model: StepCache(model[0]))
    pair.edit(lambda model: model[1].register_forward_pre_hook(move_weights))
    pair.edit(lambda model: accelerate.cpu_offload(model[2], torch.device("cpu")))
    edits = [edit for edit in EDITS if edit is not change_type]
    x = None
    for _ in range(150):
        if numbers.random() < 0.2:
            edit, number, index = numbers.choice(edits), numbers.random(), numbers.randrange(2)
            pair.edit(lambda model, e=edit, n=number, i=index: e(model[i], n))
        if x is None or numbers.random() < 0.5:
            x = torch.randn(numbers.choice([1, 2]), 4, numbers.choice([4, 7]), 8)
        pair.compare(lambda model, x=x: model(x))
    assert [m.calls for m in pair.wrapped[:2]] == [m.calls for m in pair.plain[:2]]
    assert pair.stats.partial >= 100 and "polytrace failed" not in pair.explanation
