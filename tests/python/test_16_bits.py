"""In bfloat16 and float16, a replay is no further from the float64 result than eager is."""

import copy

import pytest
import torch
from torch.utils import _pytree

import models
import polytrace
from accelerator import every_backend
from pairs import Net, Pair, picture
from test_architectures import flux, wan

both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def unet():
    names = ("sample", "timestep", "encoder_hidden_states")
    return models.unet(), "forward", dict(zip(names, models.unet_inputs(9, 12), strict=True))


def autoencoder():
    return models.autoencoder((32, 64), groups=8), "decode", {"z": picture(9, 8)}


def image_transformer():
    model, draw = flux()
    return model, "forward", draw(16, 16)


def video_transformer():
    model, draw = wan()
    return model, "forward", draw(16, 16)


def video_autoencoder():
    return models.wan_vae(base_dim=8), "decode", {"z": torch.randn(1, 16, 2, 2, 3)}


def cast(inputs, dtype):
    return _pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs
    )


def distance(got, exact):
    return ((got.double() - exact).norm() / exact.norm()).item()


# The CUDA backend rounds a convolution before its bias, as eager does only on a GPU.
@both_types
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize(
    ("build", "device"),
    [(build, "cpu") for build in (unet, autoencoder, video_autoencoder)]
    + [(b, d) for b in (image_transformer, video_transformer) for d in ("cpu", "emulated")],
    indirect=["device"],
)
def test_no_further_from_float64_than_eager(build, autocast, dtype, device, backend):
    model, method, inputs = build()
    if not autocast:
        model, inputs = model.eval().to(dtype), cast(inputs, dtype)
    exact = getattr(copy.deepcopy(model).double(), method)(**cast(inputs, torch.double))[0]
    with torch.autocast("cpu", dtype, enabled=autocast):
        eager = getattr(model, method)(**inputs)[0]
        polytrace.wrap(model, fast_cuda=True, strict=True)
        results = [getattr(model, method)(**inputs)[0] for _ in range(3)]
    assert polytrace.stats(model).replays >= 1
    assert f"@{backend}" in polytrace.explain(model, plans=True)
    for got in results:
        assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
        assert distance(got, exact) <= 1.1 * distance(eager, exact)


def test_weights_stored_in_fp8_are_read_as_they_lie():
    plain, inputs = models.unet(), models.unet_inputs(9, 11)
    wide, narrow = copy.deepcopy(plain), plain.bfloat16()
    wide.load_state_dict(narrow.state_dict())
    for model in (wide, narrow):
        model.enable_layerwise_casting(torch.float8_e4m3fn, model.dtype)
    inputs = cast(inputs, torch.bfloat16)
    exact, eager = wide(*cast(inputs, torch.float32)).sample.double(), narrow(*inputs).sample
    polytrace.wrap(narrow, strict=True)(*inputs)
    assert distance(narrow(*inputs).sample, exact) <= 1.1 * distance(eager, exact)
    assert polytrace.stats(narrow).replays == 1 and "widen_in_packer x" in polytrace.explain(
        narrow, full=True
    )


@both_types
def test_verify_allows_for_the_types_rounding(dtype):
    unet = polytrace.wrap(models.unet().to(dtype), verify=True)
    for _ in range(6):
        unet(*cast(models.unet_inputs(9, 11), dtype))
    assert polytrace.stats(unet).replays == 5


@both_types
def test_exact_keeps_eagers_bits(dtype):
    pair = Pair(models.unet().to(dtype), tolerance=0, exact=True)
    pair.replays(*cast(models.unet_inputs(8, 8), dtype))


@every_backend
@both_types
def test_a_formula_rounds_and_overflows_where_eager_does(dtype, device):
    def run(self, _, x, y):
        return ((x * 1000).float() * y + x.float() / 3).to(dtype) * x - y.to(dtype)

    pair = Pair(Net(run).to(device), tolerance=0, fast_cuda=True)
    x = (torch.randn(7, 40, device=device) * 40).to(dtype)
    pair.replays(picture().to(device), x, torch.rand(40, device=device).round(), settling=2)
    assert "join_pointwise x" in pair.explanation


@both_types
def test_whole_numbers_and_flat_regions_stay_so(dtype):
    conv = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False).to(dtype)
    conv.weight.copy_(torch.randint(-2, 3, conv.weight.shape))
    pair = Pair(conv, tolerance=0)
    pair.replays(torch.randint(-1, 2, (1, 64, 16, 16)).to(dtype))
    pair.tolerance = 1e-2
    flat = pair.replays(torch.randn(1, 64, 1, 1).to(dtype).repeat(1, 1, 16, 16))[..., 1:-1, 1:-1]
    assert (flat == flat[..., :1, :1]).all()


def test_autocast_casts_a_parameter_as_often_as_eager_does():
    """So a write within the block is missed by both."""
    pair, x = Pair(torch.nn.Linear(16, 16), tolerance=1e-2), torch.randn(8, 16)
    with torch.autocast("cpu"):
        pair.replays(x)
        pair.edit(lambda model: model.weight.mul_(2))
        pair.replays(x, settling=0)
    with torch.autocast("cpu"):
        pair.replays(x, settling=0)
    assert "spell_autocast x1" in pair.explanation


@both_types
@pytest.mark.parametrize(
    "rest",
    [
        lambda y: y - y.relu(),
        lambda y: y * 0.01,
        lambda y: (y + 70000.0) * 0.5,
        lambda y: (y / 4096 + 0.3337).float() * 2,
        lambda y: torch.tensor(1e5) * (y / 4096) * 0.5,
    ],
)
def test_what_follows_a_layer_sees_it_rounded(dtype, rest):
    """Sums of small whole numbers are exact, so only the roundings can differ."""
    x, weight = torch.randint(-200, 200, (2, 24, 16)).to(dtype)
    layer = lambda self, _, x, weight: rest(torch.nn.functional.linear(x, weight))  # noqa: E731
    Pair(Net(layer), tolerance=0).replays(picture(), x, weight)


def test_verify_goes_by_the_narrowest_type_in_the_call():
    unet, inputs = models.unet().bfloat16(), cast(models.unet_inputs(9, 11), torch.bfloat16)
    call = polytrace.wrap(lambda *inputs: unet(*inputs).sample.float(), verify=True)
    assert torch.equal(call(*inputs), call(*inputs)) and polytrace.stats(call).replays == 1


@both_types
def test_a_sweep_tells_rounding_from_a_wrong_branch(dtype):
    unet, sizes = models.unet().to(dtype), [(16, 16), (19, 23)]
    inputs = lambda height, width: cast(models.unet_inputs(height, width), dtype)  # noqa: E731
    polytrace.sweep(unet, inputs, sizes).assert_ok()
    flipped = lambda x, *rest: unet(x.flip(3) if x.size(2) % 2 else x, *rest)  # noqa: E731
    assert polytrace.sweep(unet, inputs, sizes, subject=flipped).wrong == [(19, 23)]
