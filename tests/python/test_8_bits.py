"""precision="fp8" and "int8": their rounding, their error on whole models, and changing it."""

import copy
import os
import types

import diffusers
import pytest
import torch

import models
import polytrace
from accelerator import every_backend, on_gpu

both = pytest.mark.parametrize("place", ["cpu", on_gpu])


@pytest.fixture
def where(place):
    if place == "gpu" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    return "cuda" if place == "gpu" else "cpu"


def error_of(got, want):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def replay(model, use):
    use(model)
    before = polytrace.stats(model).replays
    result = use(model)
    assert polytrace.stats(model).replays == before + 1, polytrace.explain(model)
    return result


def rounded(matrix):
    scales = matrix.float().abs().amax(-1, keepdim=True) * (1 / 448)
    return (matrix / scales).to(torch.float8_e4m3fn).double() * scales


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_row_is_rounded_under_its_own_scale(where, dtype):
    layer = torch.nn.Linear(64, 32).to(where, dtype)
    x = (torch.randn(2, 5, 64) * torch.logspace(-2, 2, 5)[:, None]).to(where, dtype)
    polytrace.wrap(layer, precision="fp8")
    for _ in range(2):
        want = (rounded(x) @ rounded(layer.weight).T + layer.bias).to(dtype)
        got = replay(layer, lambda model: model(x))
        assert max(error_of(got[:, row], want[:, row]) for row in range(5)) < 4e-3
        layer.weight.data.normal_()
    assert polytrace.stats(layer).replays == 3


def test_zeros_stay_and_nan_keeps_to_its_row():
    layer = polytrace.wrap(torch.nn.Linear(16, 16, bias=False), precision="fp8")
    x = torch.randn(4, 16)
    x[0], x[1, 2], x[2, 3] = 0, float("nan"), float("inf")
    got = replay(layer, lambda model: model(x))
    assert not got[0].any() and not got[1:3].isfinite().any() and got[3].isfinite().all()


def with_rounded_layers(model):
    """A plain copy that loses what FP8 operands lose, and nothing else."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and not any(n % 16 for n in layer.weight.shape):
            layer.weight.copy_(rounded(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]).float())
    return model


def unet(where):
    inputs = [tensor.to(where) for tensor in models.unet_inputs(9, 8)]
    return models.unet(), lambda model: model(*inputs).sample


def autoencoder(where):
    latent = torch.randn(1, 4, 5, 4, device=where)
    return models.vae(), lambda model: model.decode(latent).sample


def transformer(where):
    inputs = (
        torch.randn(2, 4, 8, 8, device=where),
        *torch.ones(2, 2, dtype=torch.long, device=where),
    )
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8
    )
    return model.eval(), lambda model: model(*inputs).sample


@both
@pytest.mark.parametrize("build", [unet, autoencoder, transformer])
def test_the_error_of_whole_models(where, place, build):
    model, use = build(where)
    want = use(model.to(where))
    expected = error_of(use(with_rounded_layers(model)), want)
    polytrace.wrap(model, precision="fp8", fast_cuda=place == "gpu")
    error = error_of(replay(model, use), want)
    # Rounding both operands costs a layer 3.7%, and two layers in a row 5.2%.
    assert error < 0.06
    assert error == pytest.approx(expected, rel=0.1)
    assert error_of(use(model), want) == pytest.approx(error, rel=0.01)
    assert "use_fp8 x" in polytrace.explain(model, full=True)
    assert error_of(replay(polytrace.wrap(model, verify=True), use), want) < 2e-4


def test_changing_the_precision_never_reuses_a_plan():
    layer, x = torch.nn.Linear(32, 32), torch.randn(6, 32)
    want = layer(x)
    for precision in ("full", "fp8", "full", "fp8"):
        polytrace.wrap(layer, precision=precision)
        error = error_of(replay(layer, lambda model: model(x)), want)
        assert error > 1e-2 if precision == "fp8" else error < 1e-6


def test_autocast_keeps_its_type():
    layer, x = torch.nn.Linear(32, 32), torch.randn(6, 32)
    with torch.autocast("cpu", torch.bfloat16):
        want = layer(x)
        got = replay(polytrace.wrap(layer, precision="fp8"), lambda model: model(x))
    assert 1e-2 < error_of(got, want) < 5e-2


def test_odd_layers_and_a_pipelines_encoders_keep_their_precision():
    parts = {name: torch.nn.Linear(32, 32) for name in ("unet", "text_encoder", "text_encoder_2")}
    parts["odd"] = torch.nn.Linear(32, 24)
    plain = copy.deepcopy(parts)
    polytrace.wrap(types.SimpleNamespace(components=parts), precision="fp8")
    x = torch.randn(6, 32)
    for name, part in parts.items():
        error = error_of(replay(part, lambda model: model(x)), plain[name](x))
        assert error > 1e-2 if name == "unet" else error < 1e-6


def test_bad_options_change_nothing():
    layer = torch.nn.Linear(16, 16)
    with pytest.raises(ValueError, match='"fp8" or "int8", not \'int4\''):
        polytrace.wrap(layer, precision="int4")
    with pytest.raises(TypeError, match="fast_cuda must be True or False"):
        polytrace.wrap(layer, fast_cuda="yes")
    assert polytrace.explain(layer) == "The model is not wrapped\n"
    replay(polytrace.wrap(layer, exact=True), lambda model: model(torch.ones(16)))
    with pytest.raises(ValueError, match="exact=True keeps every bit"):
        polytrace.wrap(layer, precision="fp8")
    assert polytrace.stats(layer).replays == 1


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_int8_tames_outliers_and_keeps_rows_apart(device, dtype):
    layer = torch.nn.Linear(320, 72).to(device, dtype)
    x = torch.randn(2, 20, 320) * torch.logspace(-2, 1, 20)[:, None]
    x[..., 7] *= 100
    layer.weight[:, 7] /= 100
    x[0, 0], x[0, 1, 2], x[0, 2, 3] = 0, float("nan"), float("inf")
    x, bias = x.to(device, dtype), layer.bias.double()
    want = x.double() @ layer.weight.double().T + bias
    got = replay(polytrace.wrap(layer, precision="int8", fast_cuda=True), lambda model: model(x))
    assert "int8=True" in (plan := polytrace.explain(layer, plans=True)) and "linear@" in plan
    assert torch.equal(got[0, 0], layer.bias) and not got[0, 1:3].isfinite().any()
    steps = x[1].double().abs().amax(1, keepdim=True) / 127
    unrotated = ((x[1] / steps).round() * steps) @ layer.weight.double().T + bias
    assert 0 < (got[1] - want[1]).norm() < (unrotated - want[1]).norm() / 2
    reference = torch.ops.polytrace.linear(x, layer.weight, layer.bias, int8=True)
    assert error_of(got[1], reference[1]) < 4e-3


@pytest.mark.parametrize(("rows", "depth"), [(16, 64), (40, 96)])
def test_int8_leaves_few_rows_and_odd_widths_alone(rows, depth):
    layer, x = torch.nn.Linear(depth, 8), torch.randn(rows, depth)
    want = layer(x)
    assert error_of(replay(polytrace.wrap(layer, precision="int8"), lambda m: m(x)), want) < 1e-6


def test_int8_in_a_transformer():
    torch.manual_seed(0)
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=32, num_layers=2, sample_size=16
    ).eval()
    inputs = torch.randn(2, 4, 16, 16), *torch.ones(2, 2, dtype=torch.long)
    want = model(*inputs).sample
    polytrace.wrap(model, precision="int8")
    assert 1e-4 < error_of(replay(model, lambda model: model(*inputs).sample), want) < 0.02
    assert "fuse_epilogue x" in polytrace.explain(model, full=True)
    replay(polytrace.wrap(model, verify=True), lambda model: model(*inputs))


@pytest.mark.skipif(
    not os.environ.get("POLYTRACE_TEST_PRETRAINED"),
    reason="downloads a model: set POLYTRACE_TEST_PRETRAINED=1",
)
def test_the_error_on_published_weights():
    """Prints the figures in docs/precision.md."""
    import transformers

    import photographs

    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    photograph = photographs.to_tensor(photographs.read(photographs.sample_path()), 320, 320)
    corners = [(y, x) for y in (0, 96) for x in (0, 96)]
    crops = torch.cat([photograph[..., y : y + 224, x : x + 224] for y, x in corners])
    crops = torch.cat([crops, crops.flip(3)])
    want = model(crops).logits
    for precision in ("int8", "fp8"):
        got = replay(polytrace.wrap(model, precision=precision), lambda m: m(crops).logits)
        same = (got.argmax(1) == want.argmax(1)).sum().item()
        print(f"{precision}: {error_of(got, want):.1%}, and the same class for {same} of 8")
        assert error_of(got, want) < (0.05 if precision == "int8" else 0.15)
