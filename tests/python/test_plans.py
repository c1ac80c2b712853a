"""What a replay of three real architectures runs. POLYTRACE_UPDATE_PLANS=1 rewrites the files."""

import os
import textwrap
from pathlib import Path

import pytest
import torch

import models
import polytrace
from pairs import Net, Pair, picture
from test_architectures import flux

PLANS = Path(__file__).parents[1] / "fixtures/plans"
HEADING = "plan of its latest call:\n"


def unet():
    inputs = models.unet_inputs(16, 16)
    return models.unet(), lambda model: model(*inputs)


def autoencoder():
    latent = picture(8, 8)
    return models.vae(), lambda model: model.decode(latent)


def transformer():
    model, draw = flux()
    inputs = draw(16, 16)
    return model, lambda model: model(**inputs)


def plan_of(model):
    lines = polytrace.explain(model, plans=True).partition(HEADING)[2].splitlines(keepends=True)
    return textwrap.dedent("".join(line for line in lines if line.startswith(" " * 6)))


@pytest.mark.parametrize("device", ["cpu", "emulated"], indirect=True)
@pytest.mark.parametrize("build", [unet, autoencoder, transformer])
def test_a_plan_is_the_one_on_file(build, device, backend):
    model, use = build()
    pair = Pair(model, fast_cuda=True)
    pair.replays_with(use)
    file = PLANS / f"{build.__name__}.{backend}.txt"
    if os.environ.get("POLYTRACE_UPDATE_PLANS"):
        file.write_text(plan_of(model))
    assert plan_of(model) == file.read_text()


def test_a_plan_is_printed_on_request_even_before_its_first_replay():
    net = polytrace.wrap(Net(lambda self, x: x.relu() * 2))
    net(picture(5, 3))
    assert HEADING not in polytrace.explain(net)
    assert plan_of(net) == textwrap.dedent("""\
        take v0: float32[1, 4, 5, 3]
        v1: float32[1, 4, 5, 3] = polytrace::conv2d@cpu(v0, w0, bias=w1, padding=[1, 1, 1, 1])
        v2: float32[1, 4, 5, 3]! = polytrace::pointwise@cpu([v1], aR#*, [2.])
        return v2
        """)


def test_a_copy_that_is_on_its_way_is_not_read_to_restore_its_strides():
    pair = Pair(Net(lambda self, x: x.to(torch.float64, non_blocking=True)))
    pair.replays(picture())
    convolution, copy = plan_of(pair.wrapped).splitlines()[1:3]
    assert "! = polytrace::conv2d@cpu" in convolution and "] = to.dtype" in copy
