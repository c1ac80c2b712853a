"""Arguments and results of every build, and what the model writes to them."""

import collections
import dataclasses
import enum
import functools

import numpy as np
import pytest
import torch

from pairs import Net, Pair, picture

Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Condition:
    tensor: torch.Tensor
    weight: float


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)

    def apply(self, x):
        return x + self.shift


def test_nested_arguments_and_results():
    def rest(self, x, condition, *, extras, mode, note=None):
        y = x * condition.weight + condition.tensor + extras["list"][0].x + extras["box"].shift
        y = y if mode is Mode.ADD else -y
        return Box(point=Point(y, 3), same=y, text=note, top=y.max(1), type=y.dtype, it=condition)

    def use(model):
        condition = Condition(picture(), weight)
        extras = {"list": [Point(picture(), None)], "box": Box(shift=picture())}
        box = model(picture(), condition, extras=extras, mode=mode, note="naïve")
        assert type(box) is Box and box.same is box.point.x and box.it is condition
        return box.point, box.text, box.top, box.type

    pair = Pair(Net(rest))
    for weight, mode in [(1.0, Mode.ADD), (0.5, Mode.ADD), (0.5, Mode.SUBTRACT)]:  # noqa: B007
        pair.replays_with(use)
    assert pair.stats.recordings == 2
    assert "extras.box.shift=1x4x8x8" in pair.explanation


def test_numbers_share_one_graph_and_keep_their_type():
    pair = Pair(Net(lambda self, x, n: (x * n, torch.tensor([n]), n)))
    for number in [1, 1.0, 2, 0.25, 250.5, -0.0, 0.0]:
        pair.replays(picture(), number)
    assert pair.stats.graphs == 1
    for number in [True, np.float32(2), np.float32(3), np.int64(4)]:
        pair.replays(picture(), number)


def test_aliasing_between_arguments():
    def rest(self, x, a, b):
        a += 1
        return x + b if a is b else x - b

    def use(model, arrange):
        return model(x, *arrange(torch.ones(8)))

    pair, x = Pair(Net(rest)), picture()
    for arrange in [lambda t: (t, t.clone()), lambda t: (t, t), lambda t: (t, t[:])]:
        pair.replays_with(functools.partial(use, arrange=arrange))


def test_an_argument_that_is_also_the_models_own():
    pair, x = Pair(Net(lambda self, x, y: x * self.own + y, own=torch.randn(8))), picture()
    pair.replays_with(lambda model: model(x, model.own))
    pair.replays(x, torch.randn(8))


def test_an_argument_that_the_model_also_closes_over():
    known = torch.randn(8)
    pair, x = Pair(Net(lambda self, x, y: x * known + y)), picture()
    pair.replays(x, known, settling=2)
    pair.replays(x, torch.randn(8))


def test_a_host_that_passes_patches_and_takes_writes():
    def rest(self, x, options):
        options["block"] = ("middle", 0)
        options["shape"] = list(x.shape)
        del options["once"]
        weight = self.stored.to(x.dtype)
        for patch in options["patches"]:
            x = patch(x)
        options["features"].append(x)
        return x * weight + options["control"].pop()

    def use(model):
        gain, shift = strength, picture(height)
        options = {
            "once": True,
            "patches": [torch.tanh, lambda x: x * gain + shift, Box(shift=shift * 2).apply,
                        functools.partial(torch.mul, other=gain)],
            "control": [picture(height), picture(height)],
            "features": [],
        }  # fmt: skip
        result = model(picture(height), options)
        return result, {name: value for name, value in options.items() if name != "patches"}

    pair = Pair(Net(rest, stored=torch.randn(8).to(torch.float8_e4m3fn)))
    for strength, height in [(1.0, 8), (0.5, 8), (0.5, 11)]:  # noqa: B007
        pair.replays_with(use)
    assert pair.stats.recordings == 1


def test_a_callable_is_guarded_by_its_code_and_a_module_by_its_state():
    pair, x, layer = Pair(Net(lambda self, x, patch: patch(x))), picture(), torch.nn.LeakyReLU(0.1)
    for patch in [lambda x: x + 1, lambda x: x - 1, layer]:
        pair.replays(x, patch)
    layer.negative_slope = 0.5
    pair.replays(x, layer)


def test_an_argument_with_a_finalizer_is_never_copied():
    class Owner:
        gain, closed = 2, []

        def __del__(self):
            self.closed.append(1)

    owner = Owner()
    Pair(Net(lambda self, x, options: x * options["owner"].gain)).replays(
        picture(), {"owner": owner}
    )
    assert not Owner.closed


def test_outputs_belong_to_the_caller_and_alias_as_eagers_do():
    pair = Pair(Net(lambda self, x, y: (x, x[0], x / 1, y, y[0], self.conv.bias)))
    y = torch.ones(3)
    first = pair.replays(picture(), y)
    kept = first[0].clone()
    whole, view, copy, same, part, bias = pair.replays(picture(), y, settling=0)
    assert torch.equal(first[0], kept)
    assert view.data_ptr() == whole.data_ptr() != copy.data_ptr()
    assert same is y and part.data_ptr() == y.data_ptr() and bias is pair.wrapped.conv.bias


class Tagged(torch.Tensor):
    pass


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("argument", "because"),
    [
        (np.ones(2), "an argument cannot be guarded: a ndarray"),
        (iter([]), "an argument cannot be guarded"),
        (nested(200), "nests more than 100 deep"),
        ([0] * 200_000, "more than 100000 parts"),
        (torch.ones(1).as_subclass(Tagged), "not a plain dense one: a Tagged"),
    ],
    ids=["array", "iterator", "deep", "long", "subclass"],
)
def test_arguments_that_cannot_be_guarded_fall_back(argument, because):
    Pair(Net(lambda self, x, other: x)).falls_back(picture(), argument, because=because)
