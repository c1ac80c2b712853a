"""The fast convolutions are exact where eager is, and keep each error within its own window."""

import pytest
import torch
import torch.nn.functional as F

from pairs import Pair

SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
LAPLACIAN = torch.tensor([[-1.0, -1, -1], [-1, 8, -1], [-1, -1, -1]])


def replayed_and_eager(weight, x, doubled=False):
    conv = torch.nn.Conv2d(weight.shape[1], weight.shape[0], 3, padding=1, bias=False)
    conv.weight.copy_(weight)
    pair = Pair(torch.nn.Sequential(*[torch.nn.Upsample(scale_factor=2)] * doubled, conv))
    return pair.replays(x), pair.plain(x)


def enlarged(x, factor):
    return x.repeat_interleave(factor, 2).repeat_interleave(factor, 3)


def test_ordinary_data_does_not_go_through_pytorch_s_kernel():
    """Or the other tests would hold PyTorch against itself."""
    assert not torch.equal(
        *replayed_and_eager(torch.randn(32, 32, 3, 3), torch.randn(1, 32, 24, 24))
    )


@pytest.mark.parametrize("channels", [1, 3, 64])
@pytest.mark.parametrize("kernel", [SOBEL, SOBEL.T / 8, LAPLACIAN, torch.ones(3, 3)])
def test_classic_filters_are_exact_on_a_shaded_picture(kernel, channels):
    picture = enlarged(torch.randint(1, 255, (1, channels, 4, 4)).float(), 9)
    assert torch.equal(*replayed_and_eager(kernel.expand(16, channels, 3, 3), picture))


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("unit", [1, 2**-7])
def test_whole_numbers_are_exact_beside_other_values(unit, doubled):
    x = torch.randint(1, 256, (2, 96, 20, 23)) * float(unit)
    x[..., 13:] = torch.randn(2, 96, 20, 10) * 100 * unit
    got, want = replayed_and_eager(torch.randint(-60, 60, (40, 96, 3, 3)) * unit, x, doubled)
    whole = 25 if doubled else 12
    assert torch.equal(got[..., :whole], want[..., :whole])


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("tap", range(9))
def test_one_tap_among_learned_filters_copies_its_channel(tap, doubled):
    weight = torch.randn(80, 32, 3, 3)
    weight[70] = 0
    weight[70, 5, tap // 3, tap % 3] = 1
    got, want = replayed_and_eager(weight, torch.randn(1, 32, 18, 21), doubled)
    assert torch.equal(got[:, 70], want[:, 70])


def test_a_flat_region_stays_flat_through_norms_and_learned_filters():
    layers = [torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.GroupNorm(4, 32), torch.nn.SiLU()]
    x = torch.randn(1, 32, 32, 32)
    x[..., 3:22, 5:27] = torch.randn(32, 1, 1)
    inside = Pair(torch.nn.Sequential(*layers, layers[0])).replays(x)[..., 5:20, 7:25]
    assert torch.equal(inside, inside[..., :1, :1].expand_as(inside))


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("channels", [slice(None), slice(7, 8)])
@pytest.mark.parametrize("fill", [0, 30, 300, -9999, 1e20])
@pytest.mark.parametrize("brightness", [1, 1e-6])
def test_an_error_is_small_beside_its_own_window(brightness, fill, channels, doubled):
    weight, x = torch.randn(32, 32, 3, 3), torch.randn(1, 32, 24, 24) * brightness
    x[:, channels, 5:14, 6:11] = x[:, channels, 18, 19] = fill
    got, want = replayed_and_eager(weight, x, doubled)
    window = F.conv2d(enlarged(x, 1 + doubled).abs(), weight.abs(), padding=1)
    assert ((got - want).abs() <= 1e-5 * window).all()


def test_a_fill_stays_in_its_window_when_some_filters_ignore_it():
    weight, x = torch.randn(32, 32, 3, 3), torch.randn(1, 32, 30, 30)
    x[:, 0], x[:, 1, ::7, ::7] = 101325 + 100 * x[:, 0], -9999
    weight[:, 0] *= 1e-5
    weight[::8, 1] *= 1e-5
    got, want = replayed_and_eager(weight, x, False)
    window = F.conv2d(x.abs(), weight.abs(), padding=1)
    outside = F.max_pool2d(-x[:, 1:2], 3, 1, 1) < 9999
    assert ((got - want).abs() <= 1e-5 * window).masked_select(outside).all()


def replayed_and_eager_video(weight, x):
    conv = torch.nn.Conv3d(weight.shape[1], weight.shape[0], 3, padding=(0, 1, 1), bias=False)
    conv.weight.copy_(weight)
    pair = Pair(conv)
    return pair.replays(x), pair.plain(x)


@pytest.mark.parametrize("frame", range(6))
@pytest.mark.parametrize("fill", [-9999, 1e20, float("nan")])
def test_a_fill_in_one_frame_of_a_video_stays_in_its_window(fill, frame):
    weight, x = torch.randn(32, 48, 3, 3, 3), torch.randn(2, 48, 6, 24, 40)
    x[1, 7, frame, 18, 35] = fill
    got, want = replayed_and_eager_video(weight, x)
    window = F.conv3d(x.abs(), weight.abs(), padding=(0, 1, 1))
    assert ((got - want).abs() <= 1e-5 * window).masked_select(~want.isnan()).all()


@pytest.mark.parametrize("first", range(4))
def test_frames_of_whole_numbers_are_exact_beside_other_frames(first):
    x = torch.randn(1, 48, 6, 24, 40) * 100
    x[:, :, first : first + 3].round_()
    got, want = replayed_and_eager_video(torch.randint(-60, 60, (32, 48, 3, 3, 3)), x)
    assert [i for i in range(4) if torch.equal(got[:, :, i], want[:, :, i])] == [first]
