"""Each CUDA kernel against ATen in float64, at odd sizes, layouts and alignments."""

import pytest
import torch
import torch.nn.functional as F

from accelerator import everywhere, gpu_only

ops = torch.ops.polytrace
# Relative to the largest result: a few roundings of each type.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
IMAGES = [
    (1, 8, 1, 1),
    (2, 6, 5, 7),
    (3, 40, 9, 4),
    (1, 16, 47, 53),
    (2, 1040, 3, 3),
    (1, 130, 2, 5),
]
ROWS = [(1,), (3, 7), (2, 9, 320), (17, 1026), (1, 2056)]

every_type = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture
def draw(device, dtype):
    def draw(*sizes, aligned=True):
        flat = torch.randn(torch.Size(sizes).numel() + 1, device=device).to(dtype)
        return (flat[:-1].clone() if aligned else flat[1:]).view(sizes)

    return draw


def images(draw):
    for batch, channels, height, width in IMAGES:
        yield draw(batch, height, width, channels).permute(0, 3, 1, 2)
    yield draw(2, 16, 3, 5)
    yield draw(2, 3, 5, 16, aligned=False).permute(0, 3, 1, 2)


def check(got, reference, *operands):
    want = reference(*(operand.double() for operand in operands))
    assert got.dtype == operands[0].dtype
    allowed = TOLERANCES[got.dtype] * max(want.abs().max().item(), 1)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=allowed)


@everywhere
@every_type
def test_biases_and_residual(draw):
    for x in images(draw):
        batch, channels = x.shape[:2]
        bias, residual = draw(channels), draw(*x.shape)
        for sample in (draw(batch, channels, 1, 1), draw(1, channels, 1, 1)):
            got = ops.cuda_add(x, bias, sample, residual)
            check(got, lambda x, b, s, r: x + b[:, None, None] + s + r, x, bias, sample, residual)
        assert torch.equal(ops.cuda_add(x, None, None, None), x)


@everywhere
@every_type
def test_group_norm(draw):
    def fused(x, bias, sample, weight, shift):
        return F.silu(F.group_norm(x + bias[:, None, None] + sample, 2, weight, shift))

    for x in images(draw):
        batch, channels = x.shape[:2]
        bias, weight, shift = draw(3, channels)
        sample = draw(batch, channels, 1, 1)
        got = ops.cuda_group_norm(x, bias, sample, 2, weight, shift, 1e-5, True)
        check(got, fused, x, bias, sample, weight, shift)
        assert got.permute(0, 2, 3, 1).is_contiguous()
        got = ops.cuda_group_norm(x.flatten(2), None, None, 1, None, None, 1e-5, False)
        check(got, lambda x: F.group_norm(x, 1), x.flatten(2))


@everywhere
def test_norms_survive_a_large_mean_and_spread_nan(device):
    x = torch.randn(2, 8, 40, 40, device=device) + 1000
    x[1, 0, 3, 3] = float("nan")
    for got, want in [
        (
            ops.cuda_group_norm(x, None, None, 4, None, None, 1e-5, False),
            F.group_norm(x.double(), 4),
        ),
        (ops.cuda_layer_norm(x, None, None, None, 1e-5)[1], F.layer_norm(x.double(), (40,))),
    ]:
        torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-3, equal_nan=True)


@everywhere
@every_type
def test_layer_norm(draw):
    for sizes, aligned in [*((sizes, True) for sizes in ROWS), ((5, 64), False)]:
        x, residual = draw(*sizes), draw(*sizes, aligned=aligned)
        weight, shift = draw(sizes[-1]), draw(sizes[-1])
        total, got = ops.cuda_layer_norm(x, residual, weight, shift, 1e-5)
        assert torch.equal(total, x + residual)
        check(got, lambda x, w, b: F.layer_norm(x, w.shape, w, b), total, weight, shift)
        got = ops.cuda_layer_norm(x, None, None, None, 1e-5)[1]
        check(got, lambda x: F.layer_norm(x, x.shape[-1:]), x)


def geglu(x):
    value, gate = x.chunk(2, -1)
    return value * F.gelu(gate)


@everywhere
@every_type
def test_geglu(draw):
    for *rows, width in ROWS:
        for aligned in (True, False):
            x = draw(*rows, 2 * width, aligned=aligned)
            check(ops.cuda_geglu(x), geglu, x)


@everywhere
@every_type
def test_convolutions(draw):
    def upsampled(x, weight, bias):
        return F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding=1)

    for batch, channels, filters, *size in [(1, 1, 1, 1, 1), (2, 5, 3, 3, 4), (2, 24, 16, 5, 3)]:
        x, bias = draw(batch, channels, *size), draw(filters)
        weight = draw(filters, channels, 3, 3)
        for w in (weight, weight.contiguous(memory_format=torch.channels_last)):
            got = ops.cuda_conv2d(x, w, [2], [1], [1])
            check(got, lambda x, w: F.conv2d(x, w, None, 2, 1), x, w)
            check(ops.cuda_upsample_conv2d(x, w, bias), upsampled, x, w, bias)
        w = weight[..., :1, :1]
        check(ops.cuda_conv1x1(x, w, bias), F.conv2d, x, w, bias)


@everywhere
@every_type
def test_fp8_rounds_as_aten_does(draw, device, dtype):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    for rows, width in [(1, 16), (19, 272)]:
        x, weight, bias = draw(rows, width), draw(32, width, aligned=False), draw(32)
        x[0, 3], weight[5] = 3000, 0
        got = ops.fp8_linear(x, weight, bias, dtype, True)
        assert torch.equal(got, ops.fp8_linear(x, weight, bias, dtype, False))
        on_cpu = ops.fp8_linear(x.cpu(), weight.cpu(), bias.cpu(), dtype, False).float()
        assert ((got.cpu() - on_cpu).norm(dim=1) / on_cpu.norm(dim=1)).max() < 5e-3


@everywhere
def test_operands_that_do_not_fit_are_refused(device):
    x = torch.randn(2, 8, 3, 3, device=device)
    with pytest.raises(RuntimeError, match=r"expected sizes \[8\]"):
        ops.cuda_add(x, x[0, 0, 0], None, None)
    with pytest.raises(RuntimeError, match="no CUDA kernel takes"):
        ops.cuda_geglu(x.double()[..., :2])


@gpu_only
def test_huge_tensors(device):
    """Past 2^31 elements, each of many equal samples must get what a single one does."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    one = torch.randn(1, 1024, 1024, 64, device=device, dtype=torch.float16)
    many = one.repeat(33, 1, 1, 1)
    assert many.numel() > 2**31
    for kernel in [
        lambda x: ops.cuda_add(x := x.permute(0, 3, 1, 2), None, None, x),
        lambda x: ops.cuda_group_norm(x.permute(0, 3, 1, 2), None, None, 8, None, None, 1e-5, True),
        lambda x: ops.cuda_layer_norm(x, x, None, None, 1e-5)[1],
        ops.cuda_geglu,
    ]:
        want, got = kernel(one)[0], kernel(many)
        for sample in (0, 31, 32):
            torch.testing.assert_close(got[sample], want, rtol=2e-3, atol=2e-3)
        del got
