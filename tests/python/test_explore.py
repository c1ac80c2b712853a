"""From `inputs` alone, warm and export find every branch in the ranges."""

import functools
import itertools
import os
import pty
import random
import subprocess
import sys

import pytest
import torch
from torch.jit._serialization import load  # PyTorch 2.16 dropped the public name
from torch.nn import functional

import models
import polytrace
from pairs import Net, picture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def image(height, width):
    return picture(height, width)


def runs_of(model):
    stats = polytrace.stats(model)
    return stats.recordings + stats.confirmations + stats.fallbacks


def assert_serves(path, model, inputs, sizes):
    report = polytrace.sweep(model, inputs, sizes, subject=load(path))
    report.assert_ok()
    assert not report.rejected, report


def test_the_unet_is_covered_in_a_few_runs(path):
    def inputs(height, width, batch=2):
        return models.unet_inputs(height, width, batch)

    unet = polytrace.wrap(models.unet())
    assert polytrace.export(unet, path, inputs) == {}
    assert runs_of(unet) <= 12
    assert_serves(path, unet, inputs, itertools.product((8, 13, 18), (9, 12, 14), (1, 3)))


BRANCHES = {
    "far from the example": (
        lambda b, h, w: h * w > 5000 and w % 7 == 3,
        [(90, 73, 1), (90, 74, 1)],
    ),
    "one size": (lambda b, h, w: h == 201 and w == 77, [(201, 77, 2), (201, 78, 2), (77, 201, 1)]),
    "a modulus of a product": (lambda b, h, w: h * w % 1000 == 7, [(19, 53, 1), (19, 54, 1)]),
    "a ratio": (lambda b, h, w: h / w > 2.5, [(21, 8, 1), (20, 8, 3)]),
    "three axes": (lambda b, h, w: b * h * w > 100_000, [(200, 200, 3), (200, 200, 2)]),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_is_found(name, path):
    test, sizes = BRANCHES[name]

    def model(x):
        return x.flip(2) if test(x.size(0), x.size(2), x.size(3)) else x + 1

    assert polytrace.export(model, path, picture) == {}
    assert_serves(path, model, picture, sizes)


TOKENS = {
    "a product": lambda h, w: h * w,
    "a multiple": lambda h, w: 8 * h,
    "patches and a class token": lambda h, w: (h // 16) * (w // 16) + 1,
    "rounded up": lambda h, w: -(-h // 3) * -(-w // 3),
    "rounded at the end": lambda h, w: h * w // 64,
    "a sum": lambda h, w: h + w,
}


@pytest.mark.parametrize("name", TOKENS)
def test_inputs_may_transform_its_parameters(name, path):
    def inputs(height, width, words=7):
        return torch.randn(TOKENS[name](height, width)), torch.randn(words)

    def takes_branch(tokens, words):
        return tokens > 200 and tokens % 5 == 1 and words == 23

    def model(x, text):
        return x * (2 if takes_branch(len(x), len(text)) else 3) + text.sum()

    assert polytrace.export(model, path, inputs) == {}
    everywhere = itertools.product(range(8, 257), range(8, 257), [23])
    far = [size for size in everywhere if takes_branch(TOKENS[name](*size[:2]), 23)][-1]
    assert_serves(path, model, inputs, [far, (*far[:2], 22), (255, 254, 23), (9, 9, 1)])


def test_sizes_that_follow_no_law_are_sampled_and_that_is_said(path):
    def inputs(height, width):
        return torch.randn(min(height, width))

    def model(x):
        return -x if len(x) > 100 else x + 1

    (reason,) = polytrace.export(model, path, inputs).values()
    assert "only some values of height and width" in reason
    assert_serves(path, model, inputs, [(101, 200), (100, 200)])
    assert (
        polytrace.export(model, path, inputs, ranges={"height": (90, 120), "width": (90, 120)})
        == {}
    )


def needs_multiples(x):
    if x.size(2) % 16 or x.size(3) % 16:
        raise ValueError(f"{tuple(x.shape)} is not made of patches")
    return -x if x.size(0) > 2 else x + 1


def needs_even_sides_when_large(x):
    return x + 1 if x.size(2) <= 100 else functional.pixel_unshuffle(x, 2)


def needs_a_least_side(x):
    return functional.avg_pool2d(x, 20) * (2 if x.size(0) == 1 else 3)


def needs_a_remainder(x):
    if x.size(2) % 4 == 0:
        return x + 1
    if x.size(2) % 8 != 5:
        raise ValueError("another remainder")
    return -x


@pytest.mark.parametrize(
    ("model", "served", "rejected"),
    [
        (needs_multiples, [(16, 48, 1), (256, 32, 3)], (17, 16, 1)),
        (needs_even_sides_when_large, [(99, 9, 1), (102, 10, 4)], (102, 9, 1)),
        (needs_a_least_side, [(20, 21, 1), (33, 20, 2)], (19, 20, 2)),
        (needs_a_remainder, [(12, 9, 1), (29, 9, 2)], (9, 9, 1)),
    ],
)
def test_sizes_that_the_model_rejects_are_reported_and_hide_no_others(
    model, served, rejected, path
):
    holes = polytrace.export(model, path, picture)
    assert holes and all(reason.startswith("the model rejects it") for reason in holes.values())
    assert polytrace.sweep(model, picture, [*holes, served[0]]).rejected == list(holes)
    assert_serves(path, model, picture, served)
    with pytest.raises((torch.jit.Error, RuntimeError), match=r"no specialization|too small"):
        load(path)(picture(*rejected))


def test_a_call_that_never_works_raises_the_models_own_error(path):
    with pytest.raises(TypeError, match="missing 1 required"):
        polytrace.export(lambda x, t: x, path, image)
    with pytest.raises(ZeroDivisionError):
        polytrace.export(Net(), path, lambda height, width: 1 / 0)


def test_values_that_inputs_rejects_are_left_out(path):
    def inputs(height, width):
        assert height % 8 == 0, "whole patches"
        return picture(height, width)

    (reason,) = polytrace.export(Net(), path, inputs).values()
    assert "inputs rejects 217 of the values of height: AssertionError: whole patches" in reason


def test_a_model_that_pins_a_size_stops_at_the_limit_and_its_file_refuses_the_rest(path):
    def model(x):
        return x * {8: 2}.get(x.size(3), 3)

    (reason,) = polytrace.export(model, path, image).values()
    assert "limit of 64 specializations" in reason
    assert "keeps splitting is x.size(3) ==" in reason and "test_explore.py:" in reason
    assert_serves(path, model, image, [(100, 8), (9, 71)])
    with pytest.raises(torch.jit.Error, match="no specialization"):
        load(path)(image(8, 72))
    assert polytrace.export(model, path, image, ranges={"width": range(8, 257, 8)}) == {}
    assert_serves(path, model, image, [(9, 256)])


def test_a_loop_over_frames_gets_a_graph_for_each_count():
    model = polytrace.wrap(lambda video: sum(frame * i for i, frame in enumerate(video)))
    assert polytrace.warm(model, lambda side, frames=3: torch.randn(frames, side)) == {}
    assert polytrace.stats(model).recordings == runs_of(model) == 12


def test_sizes_that_fall_back_are_holes_for_warm_and_an_error_for_export(path):
    model = polytrace.wrap(Net(lambda self, x: x * x.sum().item() if x.size(2) > 40 else x))
    holes = polytrace.warm(model, image)
    assert list(holes) == [(41, 8)] and "reads a tensor's values" in holes[41, 8]
    with pytest.raises(RuntimeError, match="41x8, because the model reads"):
        polytrace.export(model, path, image)
    assert not path.exists()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (lambda height, width: (picture(height, width), width), "with width"),
        (lambda height, width: (picture(height, width), height * width > 5000), "with height and"),
        (lambda height, width: (picture(height, width), random.random()), "from call to call"),
    ],
)
def test_numbers_that_would_be_baked_into_the_file_are_refused(inputs, cause, path):
    with pytest.raises(RuntimeError, match="other than tensors differ " + cause):
        polytrace.export(torch.mul, path, inputs)


def test_warm_takes_each_value_of_an_axis_that_is_passed_as_a_number():
    model = polytrace.wrap(lambda x, steps: x.repeat(steps))
    assert polytrace.warm(model, lambda side, steps=2: (torch.randn(side), steps)) == {}
    assert runs_of(model) == 8


class Attention(torch.nn.Module):
    def __init__(self, threshold, rest):
        super().__init__()
        self.project = torch.nn.Linear(4, 4)
        self.threshold, self.rest = threshold, rest

    def forward(self, x):
        x = self.project(x.flatten(2).transpose(1, 2))[:, None]
        y = functional.scaled_dot_product_attention(x, x, x)
        return self.rest(y) if x.size(2) > self.threshold else y


def test_a_branch_at_a_huge_size_is_explored_without_data(path):
    model = Attention(60_000, torch.neg)
    with torch.profiler.profile() as profile:
        assert polytrace.export(model, path, image) == {}
    kernels = [event for event in profile.events() if "flash_attention" in event.name]
    assert len(kernels) == 1  # the small size's
    on_meta = load(path, map_location="meta")
    assert on_meta(image(256, 256).to("meta")).shape == (1, 1, 65536, 4)
    assert "neg" in str(on_meta.inlined_graph)
    assert_serves(path, model, image, [(9, 11)])
    assert "too large to run" in str(polytrace.sweep(model, image))


def test_a_huge_branch_that_needs_its_data_is_named(path):
    model = Attention(60_000, lambda y: (y @ y.mT).cumsum(-1))
    (reason,) = polytrace.export(model, path, image).values()
    assert "too large to run" in reason and "<= 60000  (test_explore.py:" in reason
    with pytest.raises(torch.jit.Error, match="no specialization"):
        load(path)(image(256, 256))


def test_each_kind_of_parameter_and_range():
    seen = set()

    def inputs(h, /, width=300, dtype=torch.float32, flag=True, seed=0, *, batch=2, frames=3):
        seen.add((h, width, batch, frames, dtype, flag, seed))
        return torch.empty(batch, frames, h, width)

    model = polytrace.wrap(lambda x: x + 1)
    polytrace.warm(model, functools.partial(inputs, batch=1), ranges={"h": 4, "frames": {1, 5}})
    assert [set(values) for values in zip(*seen, strict=True)] == [
        {4}, {*range(8, 257), 300}, {1, 2, 3, 4}, {1, 5}, {torch.float32}, {True}, {0},
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (image, {"ranges": {"batch": (1, 2)}}, "'batch', but the parameters of inputs are height"),
        (image, {"ranges": {"height": (9, 8)}}, "range of height is empty"),
        (image, {"ranges": {"height": (1, 10**30)}}, "more than 65536 values"),
        (image, {"ranges": {"height": (-1, 8)}}, "between 0 and"),
        (image, {"ranges": {"height": [8, 16, 32]}}, r"must be \(first, last\)"),
        (image, {"ranges": {"height": "8-16"}}, r"must be \(first, last\)"),
        (image, {"ranges": [(8, 16)]}, "must be a dict"),
        (image, {"ranges": {"height": 8}, "sizes": [(8, 8)]}, "beside sizes"),
        (lambda side, rank=1: torch.ones([1] * rank), {}, "differ in number or rank"),
        (picture(), {}, "inputs must be a function"),
    ],
)
def test_bad_input_names_its_cause(inputs, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        polytrace.warm(polytrace.wrap(Net()), inputs, **options)


def test_an_interrupt_is_not_taken_for_a_rejected_size():
    def model(x):
        if x.size(2) % 2:
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        polytrace.warm(polytrace.wrap(model), image)


def test_progress_is_shown_on_a_terminal():
    source = "import polytrace, torch; polytrace.sweep(torch.relu, lambda n: torch.ones(n))"
    terminal, errors = pty.openpty()
    subprocess.run([sys.executable, "-c", source], stderr=errors, check=True)
    shown = os.read(terminal, 4096)
    os.close(terminal)
    os.close(errors)
    assert b"Exploring" in shown and b"at 8" in shown
