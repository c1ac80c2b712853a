"""Eager's result at every size, from few recordings."""

import itertools
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.jit._trace import trace  # PyTorch 2.16 dropped the public name

import models
import polytrace
from pairs import Net, Pair, picture

SIZES = [(8, 8), (6, 10), (9, 4), (7, 7), (12, 5), (3, 2), (1, 1), (8, 8)]


@pytest.mark.parametrize("order", [[(64, 64), (150, 157)], [(150, 157), (64, 64)]])
def test_even_and_odd_latents_in_either_order(order):
    pair = Pair(models.unet())
    for size in order:
        pair.replays(*models.unet_inputs(*size, batch=1))
    assert pair.stats.recordings == 2


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_plain_trace_fails_at_the_odd_latent():
    unet = models.unet().requires_grad_(False)
    traced = trace(
        lambda *inputs: unet(*inputs).sample, models.unet_inputs(64, 64, batch=1), check_trace=False
    )
    with pytest.raises(RuntimeError, match="Expected size 76 but got size 75"):
        traced(*models.unet_inputs(150, 157, batch=1))


@pytest.mark.parametrize("confirm", [True, False])
def test_every_latent_from_8_to_23(confirm):
    unet = polytrace.wrap(models.unet(), confirm=confirm)
    sizes = list(itertools.product(range(8, 24), repeat=2))
    random.Random(7).shuffle(sizes)
    polytrace.sweep(unet, models.unet_inputs, sizes).assert_ok()
    stats = polytrace.stats(unet)
    assert stats.recordings == stats.graphs == 2 and stats.fallbacks == 0
    assert stats.confirmations == 254 if confirm else stats.confirmations <= 4


def test_every_branch_of_the_unet_and_the_autoencoder():
    polytrace.sweep(models.unet(), models.unet_inputs, ranges={"channels": 4}).assert_ok()
    polytrace.sweep(models.vae(), picture).assert_ok()


def test_the_autoencoder_needs_one_recording_each_way():
    pair = Pair(models.vae())
    for height, width in [(32, 32), (33, 47), (50, 41), (71, 64)]:
        x = torch.randn(1, 3, height, width)
        z = pair.replays_with(lambda vae, x=x: vae.encode(x).latent_dist.sample())
        pair.replays_with(lambda vae, z=z: vae.decode(z))
    assert pair.stats.recordings == 2


def test_guards_read_as_the_model_wrote_them():
    pair = Pair(models.unet())
    for size in [(16, 16), (17, 16)]:
        pair.replays(*models.unet_inputs(*size))
    for relation in ("==", "!="):
        guard = rf"guard sample\.size\(2\) % 4 {relation} 0  \(\S+/unet_2d_condition\.py:\d+\)"
        assert re.search(guard, pair.explanation)
    assert "because it breaks the guard sample.size(2) % 4 == 0" in pair.explanation


def halve_and_branch(self, x):
    x = F.max_pool2d(x, 2, ceil_mode=True)
    return x.sin() if x.shape[3] % 2 else x.cos()


def reshape_in_place(self, x):
    x = x.clone().unsqueeze_(0).transpose_(3, 4)
    return x * x.shape[3]


GENERAL = {
    "inner branch": (halve_and_branch, 2),
    "factors": (lambda self, x: x / x.shape[2] + x.shape[3] ** -0.5 - x.size(2) / x.size(3), 1),
    "factories": (lambda self, x: x * torch.arange(x.shape[3]) + x.new_ones(x.shape[2], 1), 1),
    "returned sizes": (lambda self, x: (x.shape, x.numel() // 2, x.size(2) / 4), 1),
    "returned comparison": (lambda self, x: (x, x.size(2) > 7), 2),
    "slices": (lambda self, x: x[..., x.shape[3] // 2 :] + 1, 3),
    "rounding": (lambda self, x: F.pad(x, (0, math.ceil(x.shape[3] / 4) * 4 - x.shape[3])), 1),
    "data": (lambda self, x: x.data * self.conv.bias.data.view(4, 1, 1), 1),
    "reshaped in place": (reshape_in_place, 1),
}


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("name", GENERAL)
def test_sizes_stay_symbolic(name, confirm):
    rest, recordings = GENERAL[name]
    pair = Pair(Net(rest), confirm=confirm)
    for size in SIZES:
        pair.replays(picture(*size))
    assert pair.stats.recordings <= recordings, pair.explanation


def view_or_copy(self, x):
    try:
        return x.transpose(2, 3).view(-1)
    except RuntimeError:
        return x.flatten() * 2


PINNED = {
    "loop": lambda self, x: sum(x * i for i in range(x.shape[2] + 1)),
    "dictionary key": lambda self, x: x * {8: 2, 7: 3}.get(x.shape[2], 5),
    "text": lambda self, x: x * len(f"{x.shape[2] * x.shape[3]}"),
    "bits": lambda self, x: x * (x.shape[2] & 3),
    "literal": lambda self, x: x * torch.tensor([x.shape[2], x.shape[3]]).sum(),
    "no shape rule": lambda self, x: torch.fft.rfft(x).abs() * torch.fft.rfft(x).shape[3],
    "strides": lambda self, x: x * x.stride(1),
    "layout": lambda self, x: x + 1 if x[..., :7].is_contiguous() else x - 1,
    "caught error": view_or_copy,
}


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("name", PINNED)
def test_other_uses_of_a_size_are_still_right(name, confirm):
    pair = Pair(Net(PINNED[name]), confirm=confirm)
    for size in SIZES:
        pair.replays(picture(*size))
    assert pair.stats.fallbacks == 0


def test_a_branch_that_no_symbolic_size_notices_is_caught_by_confirming():
    def rest(self, x):
        return x + 1 if not hasattr(x.size(2), "node") and x.size(2) % 2 else -x

    pair = Pair(Net(rest))
    for size in SIZES:
        pair.replays(picture(*size))
    assert "contradicted" in pair.explanation


@pytest.mark.parametrize("confirm", [True, False])
def test_empty_batches_and_other_layouts(confirm):
    pair = Pair(Net(lambda self, x: x.contiguous().flatten(1)), confirm=confirm)
    for x in [
        picture(batch=2),
        picture(batch=0),
        picture(batch=3).contiguous(memory_format=torch.channels_last),
        picture(9, 9, batch=2)[:, :, 1:, ::2],
        picture().expand(5, -1, -1, -1),
    ]:
        pair.replays(x)


@pytest.mark.parametrize("confirm", [True, False])
def test_bad_input_raises_eagers_error_and_the_next_call_works(confirm):
    table = torch.nn.Embedding(5, 8)
    pair = Pair(Net(lambda self, x, ids: x + self.table(ids), table=table), confirm=confirm)
    pair.replays(picture(), torch.tensor([1]))
    for bad in [
        (picture(), torch.tensor([9])),
        (picture(8, 9), torch.tensor([1])),
        (picture()[:, :3], torch.tensor([1])),
    ]:
        with pytest.raises((RuntimeError, IndexError)) as eager:
            pair.plain(*bad)
        with pytest.raises(eager.type, match=re.escape(str(eager.value))):
            pair.wrapped(*bad)
        pair.replays(picture(), torch.tensor([2]), settling=0)


def test_the_least_recently_used_size_is_dropped():
    pair = Pair(Net())
    for width in range(2, 80):
        pair.replays(picture(4, width))
        pair.replays(picture(4, 2), settling=0)
    confirmations = pair.stats.confirmations
    pair.replays(picture(4, 3))
    assert pair.stats.confirmations == confirmations + 1
