"""One list of cases: each backend's kernels against the operators' references in float64."""

import pytest
import torch
from torch.utils import _pytree

import polytrace
from accelerator import every_backend, everywhere, gpu_only

ops = torch.ops.polytrace
BOTH = "cpu cuda"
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


def rows(draw):
    for sizes in ROWS:
        yield draw(*sizes)
    yield draw(5, 64, aligned=False)


# Each yields the backends that support a call, and its arguments.
def conv2d(draw):
    for x in images(draw):
        batch, channels = x.shape[:2]
        weight, bias = draw(channels, channels, 1, 1) / channels**0.5, draw(channels)
        for sample in (draw(batch, channels, 1, 1), draw(1, channels, 1, 1)):
            yield BOTH, (x, weight, bias), {"sample_bias": sample, "residual": draw(*x.shape)}
    for batch, channels, filters, *size in [(1, 3, 4, 1, 1), (2, 5, 3, 3, 4), (2, 24, 16, 13, 11)]:
        x, bias = draw(batch, channels, *size), draw(filters)
        weight = draw(filters, channels, 3, 3)
        doubled = {"padding": [1] * 4, "upsampled": [2 * side for side in size]}
        for w in (weight, weight.contiguous(memory_format=torch.channels_last)):
            yield BOTH, (x, w, None, [2, 2], [1, 1, 2, 2]), {}
            yield BOTH, (x, w, bias, [1, 1], [1] * 4), {"residual": draw(batch, filters, *size)}
            yield BOTH if channels > 5 else "cpu", (x, w, bias), doubled
        yield "cpu", (x, weight, bias, [1, 2], [0, 2, 1, 2]), {}
        yield "cpu", (x, weight), {**doubled, "affine": draw(batch, 2, channels), "silu": True}
    x, weight = draw(300, 5, 1, 1), draw(3, 5, 3, 3)
    yield BOTH, (x, weight), {"padding": [1] * 4, "upsampled": [2, 2]}


def conv3d(draw):
    for batch, channels, filters, *size in [
        (1, 3, 4, 1, 1, 1),
        (2, 5, 9, 4, 6, 7),
        (1, 48, 24, 3, 17, 14),
        (1, 200, 8, 2, 9, 9),
        (2, 136, 70, 6, 21, 38),
        (1, 33, 16, 17, 8, 9),
    ]:
        x, bias = draw(batch, channels, *size), draw(filters)
        weight = draw(filters, channels, 3, 3, 3)
        last = x.contiguous(memory_format=torch.channels_last_3d)
        causal = {"padding": [1, 0, 1, 1, 1, 1], "earlier": last[:, :, -1:]}
        yield "cpu", (last, weight, bias), {**causal, "residual": draw(batch, filters, *size)}
        yield "cpu", (x, weight), {"padding": [2, 2, 1, 1, 1, 1]}
        yield "cpu", (x.round(), weight.round()), {"padding": [2, 0, 1, 1, 1, 1]}
        yield "cpu", (x, weight, bias, [2, 1, 2], [1, 1, 0, 2, 1, 2]), {}
        yield "cpu", (x, weight[..., :1, :1], bias), {"padding": [2, 0, 0, 0, 0, 0]}
        yield "cpu", (last, weight[:, :, :1], bias), {"padding": [0, 0, 1, 1, 1, 1]}
    yield "cpu", (draw(1, 1, 3, 4, 4), draw(16, 1, 2, 1, 1)), {}


def pointwise(draw):
    for x in [*images(draw), *rows(draw)]:
        row, column = draw(x.shape[-1]), draw(*x.shape[:-1], 1).abs() + 1
        yield BOTH, ([x, column, row], "ab/#*c+S", [2.5]), {}
        yield BOTH, ([row, x], "#a-bQ*Gb+TLR", [1.0]), {}
        yield (
            BOTH,
            ([draw(*x.shape[::-1]).permute(*range(x.dim())[::-1]), x, draw()], "abc**", []),
            {},
        )
    yield BOTH, ([draw(70, 1), draw(3, 1, 500)], "ab+", []), {}


def rms_norm(draw):
    for x in rows(draw):
        yield BOTH, (x,), {}
        yield BOTH, (x, draw(x.shape[-1]), 0.1), {}


def normalize(draw):
    for x in rows(draw):
        backends = "cpu" if x.shape[-1] >= 8 else ""
        yield backends, (x, -1), {}
        yield backends, (x, -1, 3.0, 2.5, draw(x.shape[-1]), True), {}
    for x in images(draw):
        yield "cpu" if x.shape[1] >= 8 else "", (x, 1, 1e-12, 4.0, draw(x.shape[1], 1, 1)), {}
    yield "", (draw(9, 9, 9), 0), {}


def rotary(draw):
    for halves in (False, True):
        for width in (2, 6, 16, 40, 128):
            yield BOTH, ([draw(2, 5, 3, width)], *draw(2, 5, 1, width), halves), {}
            parts = [draw(2, length, 3, width, aligned=False).transpose(1, 2) for length in (4, 1)]
            yield BOTH, (parts, *draw(2, width, 5).mT, halves, 2), {}
        yield BOTH, ([draw(32, 7).T], draw(32), draw(7, 1), halves), {}


def group_norm(draw):
    for x in images(draw):
        batch, channels = x.shape[:2]
        bias, weight, shift = draw(3, channels)
        yield BOTH, (x, 2, weight, shift, 1e-5, True), {}
        yield "cuda", (x, 2, weight, shift, 1e-5, True, bias, draw(batch, channels, 1, 1)), {}
        yield BOTH, (x.flatten(2), 1), {}
    yield "cpu", (draw(2, 4, 3, 2, 5), 2), {}


def group_norm_affine(draw):
    for x in images(draw):
        yield "cpu", (x, 2, *draw(2, x.shape[1])), {"dtype": torch.float32}


def layer_norm(draw):
    for x in rows(draw):
        yield BOTH, (x,), {}
        yield BOTH, (x, *draw(2, x.shape[-1])), {}


def add_layer_norm(draw):
    for x in rows(draw):
        yield BOTH, (draw(*x.shape), x, *draw(2, x.shape[-1])), {}


def linear(draw):
    for x in rows(draw):
        yield "cpu", (x, draw(19, x.shape[-1]), draw(19), draw(*x.shape[:-1], 19)), {}
    for x in (draw(3, 1, 512), draw(2, 205, 1344)):
        sizes, depth = (*x.shape[:2], 50), x.shape[-1]
        gated = {"operands": [draw(len(x), 1, 50), draw(*sizes)], "epilogue": "caTb*+#*"}
        weight = draw(50, depth) / depth**0.5
        yield "cpu", (x, weight, draw(50), draw(*sizes)), {**gated, "constants": [2.0]}
        for codes in ((weight * 500).to(torch.int8), weight.to(torch.float8_e4m3fn)):
            yield "cpu", (x, codes), {}
            for block in (4, 32, depth):
                blocks = codes.view(-1, block).repeat(1, 2)[:, :block]
                yield "cpu", (x, blocks), {"scales": 2 ** draw(len(blocks), 1).round()}


def attention(draw):
    yield "cpu", ([draw(2, 3, 7, 8)], [draw(2, 3, 21, 8)], [draw(2, 3, 21, 5)]), {}
    yield "cpu", (*([x] for x in draw(3, 1, 40, 2, 16).transpose(2, 3)), -0.1), {}
    parts = [
        [draw(2, heads, length, 8) for length in lengths]
        for heads, lengths in [(4, (3, 200, 30)), (2, (13, 210)), (2, (220, 3))]
    ]
    yield "cpu", parts, {"causal": True}
    for mask in (draw(2, 1, 1, 223) > 0, draw(4, 233, 223), draw(223, 233).T > 0):
        yield "cpu", parts, {"mask": mask}


def geglu(draw):
    for *sizes, width in ROWS:
        for aligned in (True, False):
            yield BOTH, (draw(*sizes, 2 * width, aligned=aligned),), {}


PRODUCTS = (conv2d, conv3d, linear, attention)


def has_tiles(dtype):
    """Whether PyTorch has the processor's matrix instructions for it, and keeps the products."""
    names = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}.get(dtype, ())
    return any(torch.cpu.get_capabilities().get(name) for name in names)


def widened(tensor):
    return tensor if tensor.dtype == torch.bool else tensor.double()


def replayed(name, *args, **kwargs):
    """The operator's result in a replay, and whether a backend's kernel gave it."""
    operator = getattr(ops, name).default
    call = polytrace.wrap(lambda *a, **k: operator(*a, **k), fast_cuda=True, cache_dir=False)
    for _ in range(2):
        result = call(*args, **kwargs)
    assert polytrace.stats(call).replays == 1, polytrace.explain(call)
    return result, f"polytrace::{name}@" in polytrace.explain(call, plans=True)


def kernel(name, *args, **kwargs):
    result, is_own = replayed(name, *args, **kwargs)
    assert is_own
    return result


@every_backend
@every_type
@pytest.mark.parametrize(
    "cases",
    [
        conv2d,
        conv3d,
        pointwise,
        rms_norm,
        normalize,
        rotary,
        group_norm,
        group_norm_affine,
        layer_norm,
        add_layer_norm,
        linear,
        attention,
        geglu,
    ],
)
def test_a_kernel_computes_its_reference(cases, draw, backend, dtype):
    for backends, args, kwargs in cases(draw):
        got, is_own = replayed(cases.__name__, *args, **kwargs)
        is_left = backend == "cpu" and cases in PRODUCTS and has_tiles(dtype)
        assert is_own == (backend in backends and not is_left)
        if not is_own:
            continue
        args, kwargs = _pytree.tree_map_only(torch.Tensor, widened, (args, kwargs))
        want = getattr(ops, cases.__name__)(*args, **kwargs)
        for a, b in zip(_pytree.tree_leaves(got), _pytree.tree_leaves(want), strict=True):
            assert a.dtype == kwargs.get("dtype", dtype)
            allowed = TOLERANCES[dtype] * max(b.abs().max().item(), 1)
            torch.testing.assert_close(a.double(), b, rtol=0, atol=allowed)


def test_a_formula_treats_infinities_and_nan_as_eager_does():
    x = torch.tensor([float("nan"), float("inf"), 0.0, -0.0, 1e30, -1e30, -200.0, 1e-30])
    for formula in ("a#*S", "a#*T", "a#/Q"):
        got, want = kernel("pointwise", [x], formula, [1.0]), ops.pointwise([x], formula, [1.0])
        torch.testing.assert_close(got, want, equal_nan=True)
    with pytest.raises(RuntimeError, match="no formula"):
        ops.pointwise([x], "ab+", [])


def test_kernels_show_in_the_profiler():
    call = polytrace.wrap(torch.nn.Linear(8, 8))
    call(torch.ones(2, 8))
    with torch.profiler.profile() as profile:
        call(torch.ones(2, 8))
    assert "polytrace::linear" in {event.name for event in profile.events()}


@every_backend
def test_norms_survive_a_large_mean_and_spread_nan(device):
    x = torch.randn(2, 8, 40, 40, device=device) + 1000
    x[1, 0, 3, 3] = float("nan")
    for name, *rest in [("group_norm", 4), ("layer_norm",)]:
        got, want = kernel(name, x, *rest), getattr(ops, name)(x.double(), *rest)
        torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-3, equal_nan=True)


@everywhere
@every_type
def test_the_sum_before_a_norm_is_eagers(draw):
    for x in rows(draw):
        other = draw(*x.shape)
        assert torch.equal(kernel("add_layer_norm", x, other)[0], x + other)


@everywhere
@every_type
def test_fp8_rounds_as_aten_does(draw, device, dtype):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    for rows, width in [(1, 16), (19, 272)]:
        x, weight, bias = draw(rows, width), draw(32, width, aligned=False), draw(32)
        x[0, 3], weight[5] = 3000, 0
        got = kernel("fp8_linear", x, weight, bias)
        assert torch.equal(got, ops.fp8_linear(x, weight, bias))
        on_cpu = ops.fp8_linear(x.cpu(), weight.cpu(), bias.cpu()).float()
        assert ((got.cpu() - on_cpu).norm(dim=1) / on_cpu.norm(dim=1)).max() < 5e-3


@everywhere
def test_operands_that_do_not_fit_are_refused(device):
    """The reference broadcasts a residual, and a kernel would read past its end."""
    x, weight = torch.randn(2, 8, 3, 3, device=device), torch.randn(8, 8, 1, 1, device=device)
    operator = ops.conv2d.default
    call = polytrace.wrap(lambda x, w: operator(x, w, residual=x[:1]), fast_cuda=True)
    assert torch.equal(call(x, weight), call(x, weight))
    assert "expected sizes [2, 3, 3, 8]" in polytrace.explain(call)


@gpu_only
def test_huge_tensors(device):
    """Past 2^31 elements, each of many equal samples must get what a single one does."""
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of free GPU memory")
    one = torch.randn(1, 1024, 1024, 64, device=device, dtype=torch.float16)
    many = one.repeat(33, 1, 1, 1)
    assert many.numel() > 2**31
    weight = torch.randn(64, 64, 1, 1, device=device, dtype=torch.float16) / 8
    for run in [
        lambda x: kernel("conv2d", x := x.permute(0, 3, 1, 2), weight, residual=x),
        lambda x: kernel("group_norm", x.permute(0, 3, 1, 2), 8, silu=True),
        lambda x: kernel("add_layer_norm", x, x)[1],
        lambda x: kernel("geglu", x),
    ]:
        want, got = run(one)[0], run(many)
        for sample in (0, 31, 32):
            torch.testing.assert_close(got[sample], want, rtol=2e-3, atol=2e-3)
        del got
