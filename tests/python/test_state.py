"""A change to anything that the model reads shows in the next call."""

import collections
import contextvars
import copy
import functools
import importlib
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import models
import polytrace
from pairs import Net, Pair, assert_matches, picture

GAIN = LOOKED_UP = 1.0


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


def bind_forward(model):
    model.conv.forward = types.MethodType(lambda self, x: x * self.bias[0], model.conv)


def reorder_hooks(model):
    model.conv._forward_hooks.move_to_end(next(iter(model.conv._forward_hooks)))


WEIGHT_EDITS = {
    "in place": lambda m: m.conv.weight.mul_(2),
    "through data": lambda m: m.conv.weight.data.add_(1),
    "through numpy": lambda m: m.conv.weight.detach().numpy().fill(0.5),
    "data swapped": lambda m: setattr(m.conv.weight, "data", torch.randn(4, 4, 3, 3)),
    "replaced": lambda m: setattr(m.conv, "weight", torch.nn.Parameter(torch.randn(4, 4, 3, 3))),
    "loaded": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "assigned": lambda m: m.load_state_dict(
        {k: -v for k, v in m.state_dict().items()}, assign=True
    ),
    "channels last": lambda m: m.to(memory_format=torch.channels_last),
    "child replaced": lambda m: setattr(m, "conv", torch.nn.Conv2d(4, 4, 3, padding=1)),
}


@pytest.mark.parametrize("name", WEIGHT_EDITS)
def test_changed_weights_need_no_recording(name):
    pair, x = Pair(Net()), picture(32, 32)
    pair.replays(x)
    pair.edit(WEIGHT_EDITS[name])
    pair.replays(x)
    assert pair.stats.recordings == 1


# What the model holds, how it reads it, and an edit.
ATTRIBUTE_EDITS = {
    "number": (1.0, lambda v: v, lambda m: setattr(m, "held", 2.0)),
    "sign of zero": (0.0, lambda v: 1 / torch.tensor(v), lambda m: setattr(m, "held", -0.0)),
    "nested list": ({"a": [1.0]}, lambda v: v["a"][0], lambda m: m.held["a"].insert(0, 3.0)),
    "set": (set(), len, lambda m: m.held.add(1)),
    "deque": (collections.deque([1]), lambda v: v[-1], lambda m: m.held.append(4)),
    "slots": (Slotted(), lambda v: v.gain, lambda m: setattr(m.held, "gain", 2.0)),
    "absent": (Net(), lambda v: getattr(v, "gain", 1), lambda m: setattr(m.held, "gain", 3)),
    "array": (np.ones(2), lambda v: float(v[1]), lambda m: m.held.fill(2)),
    "shared array": (np.ones(8, "f"), torch.from_numpy, lambda m: m.held.fill(2)),
    "tensor size": (torch.ones(2), len, lambda m: m.held.resize_(3)),
    "partial": (functools.partial(max, 1, default=None), lambda v: len(v.keywords),
                lambda m: m.held.keywords.clear()),
}  # fmt: skip


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("name", ATTRIBUTE_EDITS)
def test_changed_attributes(name, confirm):
    held, read, edit = ATTRIBUTE_EDITS[name]
    net = Net(lambda self, x: x * read(self.held), held=held)
    pair, x = Pair(copy.deepcopy(net), confirm=confirm), picture()
    before = pair.replays(x)
    pair.edit(edit)
    assert not torch.equal(pair.replays(x), before)


def test_hooks_methods_and_classes():
    pair, x = Pair(Net()), picture()
    results = [pair.replays(x)]
    for edit in [
        lambda m: m.conv.register_forward_hook(lambda module, args, out: out * 2),
        lambda m: m.conv.register_forward_hook(lambda module, args, out: out + 1),
        reorder_hooks,
        lambda m: m.conv.register_forward_pre_hook(lambda module, args: -args[0]),
        lambda m: m.register_forward_hook(lambda module, args, out: out - 3),
        lambda m: torch.nn.utils.parametrize.register_parametrization(
            m.conv, "bias", torch.nn.Tanh()
        ),
        bind_forward,
    ]:
        pair.edit(edit)
        results.append(pair.replays(x))
        assert not torch.equal(results[-1], results[-2])


def test_state_outside_the_model(monkeypatch):
    settings = types.ModuleType("polytrace_test_settings")
    settings.gain = settings.imported = 1.0
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    variable, local, cell = contextvars.ContextVar("gain", default=1.0), threading.local(), 1.0

    class Config:
        gain = 1.0

    @functools.cache
    def singleton():
        return types.SimpleNamespace(gain=1.0)

    def scale(x, by=1.0):
        return x * by * scale.gain

    def rest(self, x):
        import polytrace_test_settings

        gains = [GAIN, cell, Config.gain, polytrace_test_settings.gain, variable.get()]
        gains += [importlib.import_module("polytrace_test_settings").imported]
        gains += [sys.modules[__name__].LOOKED_UP]
        gains += [getattr(local, "gain", 1.0), float(os.environ.get("TEST_GAIN", 1))]
        return F.silu(scale(x)) * sum(gains) * singleton().gain

    def change_cell():
        nonlocal cell
        cell = 2.0

    scale.gain = 1.0
    pair, x = Pair(Net(rest)), picture()
    results = [pair.replays(x)]
    for edit in [
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: monkeypatch.setitem(globals(), "LOOKED_UP", 2.0),
        lambda: setattr(settings, "imported", 2.0),
        change_cell,
        lambda: setattr(Config, "gain", 2.0),
        lambda: setattr(settings, "gain", 2.0),
        lambda: variable.set(2.0),
        lambda: setattr(local, "gain", 2.0),
        lambda: monkeypatch.setenv("TEST_GAIN", "2"),
        lambda: setattr(singleton(), "gain", 2.0),
        singleton.cache_clear,
        lambda: setattr(scale, "gain", 2.0),
        lambda: setattr(scale, "__defaults__", (2.0,)),
        lambda: monkeypatch.setattr(F, "silu", torch.tanh),
        lambda: monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda self, x: x),
        lambda: monkeypatch.setattr(Net, "forward", lambda self, x: x + 1),
    ]:
        edit()
        results.append(pair.replays(x))
        assert not torch.equal(results[-1], results[-2])


@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_memo_refilled_with_its_answers_swapped(maxsize):
    answers = [True, False]
    flag = functools.lru_cache(maxsize)(lambda index: answers[index])
    pair, x = Pair(Net(lambda self, x: x + flag(0) - 2 * flag(1))), picture()
    before = pair.replays(x)
    answers.reverse()
    flag.cache_clear()
    assert not torch.equal(pair.replays(x), before)


def test_an_edit_by_another_thread_during_a_recording_stays():
    def rest(self, x):
        if hasattr(x.size(2), "node"):
            thread = threading.Thread(target=setattr, args=(self, "gain", 2.0))
            thread.start()
            thread.join()
        return x * self.gain

    net, done = polytrace.wrap(Net(rest, gain=1.0)), threading.Event()
    threading.Thread(target=done.wait).start()
    net(picture())
    done.set()
    assert net.gain == 2.0


def test_a_global_hook():
    pair, x = Pair(Net()), picture()
    before = pair.replays(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 2):
        assert_matches(pair.replays(x), before * 4)
    pair.replays(x, settling=0)


def test_a_global_that_only_shares_its_name_with_an_attribute_is_no_change(monkeypatch):
    pair, x = Pair(Net(lambda self, x: x * self.GAIN, GAIN=2)), picture()
    pair.replays(x)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    pair.replays(x, settling=0)


def test_modes_around_the_call():
    def rest(self, x):
        return F.scaled_dot_product_attention(x, x, self.conv(x)) + torch.ones(())

    pair, x = Pair(Net(rest).requires_grad_(False), exact=True, tolerance=0), picture()
    for mode in [
        torch.no_grad,
        torch.enable_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ]:
        with mode():
            pair.replays(x)
    assert pair.stats.replays == 6


def test_modes_inside_the_call():
    @torch.no_grad()
    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            low = net(x)
        with sdpa_kernel(SDPBackend.MATH), torch.inference_mode():
            return low, F.scaled_dot_product_attention(x, x, x)

    net, x = Net(), picture()
    wrapped = polytrace.wrap(forward, exact=True)
    with torch.enable_grad():
        for _ in range(3):
            assert_matches(wrapped(x), forward(x), tolerance=0)
            net.conv.weight.data.mul_(2)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert polytrace.stats(wrapped).replays == 2, polytrace.explain(wrapped)


def test_training_flag_and_running_statistics():
    layers = torch.nn.Sequential(torch.nn.BatchNorm2d(4), torch.nn.Dropout(0.5))
    pair, x = Pair(Net(lambda self, x: self.layers(x), layers=layers)), picture(batch=2)
    for edit in [lambda m: m.eval(), lambda m: m.train(), lambda m: m.eval()]:
        pair.edit(edit)
        pair.replays(x)
    assert_matches(dict(pair.wrapped.state_dict()), dict(pair.plain.state_dict()))


def test_freeu_and_attention_slicing():
    pair, inputs = Pair(models.unet()), models.unet_inputs(16, 12)
    for edit in [
        lambda m: None,
        lambda m: m.enable_freeu(0.9, 0.2, 1.2, 1.4),
        lambda m: m.enable_freeu(0.5, 0.3, 1.1, 1.3),
        lambda m: m.disable_freeu(),
        lambda m: m.fuse_qkv_projections(),
        lambda m: m.unfuse_qkv_projections(),
        lambda m: m.set_attention_slice("auto"),
    ]:
        pair.edit(edit)
        pair.replays(*inputs)


def test_switching_back_to_a_recent_state_is_replayed_at_once():
    pair, x = Pair(Net(lambda self, x: x * self.gain, gain=1.0)), picture()
    for gain, settling in [(1.0, 1), (2.0, 1), (1.0, 0), (2.0, 0)]:
        pair.edit(lambda m, gain=gain: setattr(m, "gain", gain))
        pair.replays(x, settling=settling)
    assert pair.stats.graphs == 1


@pytest.mark.parametrize(
    ("held", "read"),
    [
        (lambda: iter(range(1, 99)), next),
        (lambda: np.random.default_rng(0), lambda rng: rng.random()),
        (lambda: np.array([[1], None], object), lambda array: array[0][0]),
        (lambda: torch.ones(1), lambda tensor: 2 if tensor.grad is None else 3),
    ],
)
def test_state_that_cannot_be_guarded_falls_back(held, read):
    pair = Pair(Net(lambda self, x: x * read(self.held), held=held()))
    pair.falls_back(picture(), because="cannot be guarded")


def test_torch_compile_elsewhere_does_not_make_every_module_state():
    # It registers each module made from then on, and slicing a list of layers makes one.
    torch.compile(torch.nn.ReLU(), backend="eager")(picture())
    layers = torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Tanh()])
    pair = Pair(Net(lambda self, x: self.layers[1:][0](x), layers=layers))
    pair.replays(picture())
    unrelated = torch.nn.ReLU()
    pair.replays(unrelated(picture()), settling=0)
