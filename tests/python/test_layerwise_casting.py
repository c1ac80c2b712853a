"""Weights that are stored narrow, and swapped for a wide copy while their layer runs."""

import copy

import pytest
import torch

import models
import polytrace
from pairs import Net, Pair, assert_matches, picture

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_unet_stored_in_fp8_is_replayed_at_every_size(dtype, mode):
    plain, unet = models.unet().to(dtype), models.unet().to(dtype)
    for model in (plain, unet):
        model.enable_layerwise_casting(storage_dtype=FP8, compute_dtype=dtype)
    polytrace.wrap(unet, strict=True, exact=dtype == torch.bfloat16)
    for size in [(8, 8), (12, 16), (9, 11)] * 2:
        latent, step, text = models.unet_inputs(*size)
        with mode():
            got, want = (model(latent.to(dtype), step, text.to(dtype)) for model in (unet, plain))
        assert_matches(got, want, 1e-4 if dtype == torch.float32 else 0)
    stats = polytrace.stats(unet)
    assert (stats.recordings, stats.confirmations, stats.replays) == (2, 1, 3)
    for got, want in zip(unet.parameters(), plain.parameters(), strict=True):
        assert got.dtype == want.dtype and torch.equal(got.float(), want.float())


class Casting(Net):
    """Runs `rest` while its convolution has float32 weights."""

    def __init__(self, rest=lambda self, x: x, stored=FP8, back=None):
        super().__init__(rest, back=back or stored)
        self.to(stored)

    def forward(self, x):
        self.conv.float()
        result = super().forward(x)
        self.conv.to(self.back)
        return result


def test_changed_weights_show_at_once():
    pair = Pair(Casting(lambda self, x: x * self.conv.weight.to(x.dtype).sum()))
    pair.replays(picture())
    pair.edit(lambda model: model.conv.weight.data.copy_(torch.randn(4, 4, 3, 3)))
    pair.replays(picture(), settling=0)


def test_exact_and_guards_alone():
    def rest(self, x):
        return x.flatten(2).transpose(1, 2) @ self.conv.weight.flatten(1)

    pair = Pair(Casting(rest), tolerance=0, exact=True, confirm=False)
    pair.replays(picture(batch=2))
    pair.replays(picture(9, 5, batch=2), settling=0)


def test_an_export_keeps_the_weights_narrow(tmp_path):
    from torch.jit._serialization import load

    model = Casting()
    plain, x = copy.deepcopy(model), picture(5, 7)
    polytrace.export(polytrace.wrap(model), tmp_path / "a.pt", lambda h, w: picture(h, w), [(8, 8)])
    loaded = load(tmp_path / "a.pt")
    assert_matches(loaded(x), plain(x))
    assert {tensor.dtype for tensor in loaded.state_dict().values()} == {FP8}


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("side", [8, 9, 10])
def test_a_call_cuts_off_a_state_dict_as_in_eager(side, confirm):
    def edit_and_restore(model):
        saved = model.state_dict()
        model(picture(side, side))
        model.conv.weight.data.copy_(torch.ones(4, 4, 3, 3))
        model.load_state_dict(saved)
        return model.conv.weight.float()

    pair = Pair(Casting(), confirm=confirm)
    pair.replays(picture(8, 8))
    pair.replays(picture(9, 9))
    pair.compare(edit_and_restore)
    pair.replays(picture(side, side), settling=2)


def test_autocast_keeps_the_casts_of_widened_weights():
    pair, x = Pair(Casting(), tolerance=2e-2), picture()
    with torch.autocast("cpu"):
        pair.falls_back(x, because="autocast keeps the casts")
        pair.edit(lambda model: [p.copy_(-p.float()) for p in model.parameters()])
        pair.compare(lambda model: model(x))
        assert torch.is_autocast_cache_enabled()


def grow(self, x):
    self.conv.bias.data.mul_(2)
    return x


def test_a_write_to_the_wide_copy_is_a_change():
    pair = Pair(Casting(grow))
    pair.falls_back(picture(), because="`.data`")


@pytest.mark.parametrize("model", [Casting(stored=torch.float64), Casting(back=torch.float8_e5m2)])
def test_a_round_trip_that_loses_bits_is_not_skipped(model):
    pair = Pair(model)
    for _ in range(4):
        pair.compare(lambda model: (model(torch.ones(1, 4, 5, 5)), model.conv.weight.double()))
        pair.edit(lambda model: model.conv.weight.data.copy_(torch.randn(4, 4, 3, 3).double() / 3))
    assert pair.stats.fallbacks > 0
