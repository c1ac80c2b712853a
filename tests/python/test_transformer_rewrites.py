"""The spellings of RMSNorm, rotary embeddings, attention and quantized weights, against eager."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb

import polytrace
from accelerator import every_backend
from pairs import Net, Pair, picture

BOTH = "cpu cuda"
WIDTH = 16


class Block(torch.nn.Module):
    """Hands `rest` rows of [batch, tokens, heads, width], and two tables of [tokens, 1, width]."""

    def __init__(self, rest):
        super().__init__()
        self.rest, self.linear = rest, torch.nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gain", torch.randn(WIDTH))
        self.register_buffer("codes", torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(WIDTH, 1) / 100)

    def forward(self, x, cos, sin):
        return self.rest(self, x.sin(), cos, sin).cos()


def neighbours(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def turned_by_tables(turn):
    return lambda self, x, cos, sin: x * cos + turn(x) * sin


def turned_sides(split, join, sign=1):
    def rotate(self, x, cos, sin):
        (a, b), cos, sin = split(x), cos[..., 0::2], sin[..., 1::2]
        return join(x, a * cos - b * sin, b * cos + a * sin if sign > 0 else a * cos + b * sin)

    return rotate


def fill(x, first, second, peek=False):
    out = torch.empty_like(x) if not peek else torch.zeros_like(x)
    out[..., 0::2] = first
    seen = out + 0 if peek else 0
    out[..., 1::2] = second
    return out + seen


def stacked(_, first, second):
    return torch.stack([first, second], -1).flatten(-2)


def as_diffusers(dim):
    return lambda self, x, cos, sin: apply_rotary_emb(
        x, (cos[:, 0], sin[:, 0]), use_real_unbind_dim=dim, sequence_dim=1
    )


def write_while_turning(self, x, cos, sin):
    a, b = x.chunk(2, -1)
    turned = torch.cat([-b, a], -1)
    x[0] += 1
    return x * cos + turned * sin


def spelled_norm(self, x, cos, sin, dim=-1):
    wide = x.float()
    return self.gain * (wide * torch.rsqrt(wide.pow(2).mean(dim, keepdim=True) + 1e-6)).to(x.dtype)


def channel_norm(self, x, *_):
    unit = F.normalize(x.transpose(1, 3).float()).to(x.dtype)
    return F.silu(unit * WIDTH**0.5 * self.gain[:, None, None] + 0.0)


def attend(x, keys=None, **options):
    query, keys = x.transpose(1, 2), (x if keys is None else keys).transpose(1, 2)
    return F.scaled_dot_product_attention(query, keys * 2, keys.cos(), **options)


def joint(self, x, cos, sin):
    rows = [torch.cat([part[:, :3], part.cos()], 1) for part in (x, x * 2, x + 1)]
    return F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in rows))


def masked(make):
    return lambda self, x, cos, sin: attend(x, attn_mask=make(cos[:, 0, :1] + sin[:, 0, :1].T))


def in_blocks(self, x, cos, sin):
    weight = self.scales.repeat(2, 1).half() * self.codes.view(-1, WIDTH // 2)
    return F.linear(x, weight.reshape(WIDTH, WIDTH).to(x.dtype))


def gated(self, x, cos, sin):
    rows = x.flatten(1, 2)
    return rows + rows[:, :1] * F.gelu(self.linear(rows), approximate="tanh")


FIRES = [
    ("recognize_rms_norm", BOTH, lambda self, x, *_: F.rms_norm(x, [WIDTH], self.gain, 1e-6)),
    ("recognize_rms_norm", BOTH, spelled_norm),
    ("fuse_norm_weight", BOTH, spelled_norm),
    ("recognize_normalize", "cpu", lambda self, x, *_: F.normalize(x * (x > 0.9), dim=-1)),
    ("recognize_normalize", "cpu", lambda self, x, *_: F.normalize(x, dim=3, eps=2.6)),
    ("extend_normalize", "cpu", channel_norm),
    ("extend_normalize", "cpu", lambda self, x, *_: F.silu(F.normalize(x, dim=3)) * self.gain * 2),
    ("recognize_rotary", BOTH, as_diffusers(-1)),
    ("recognize_rotary", BOTH, as_diffusers(-2)),
    ("recognize_rotary", BOTH, turned_by_tables(lambda x: torch.cat([-x[..., 8:], x[..., :8]], 3))),
    ("recognize_rotary", BOTH, turned_by_tables(lambda x: stacked(x, -x[..., 1::2], x[..., ::2]))),
    ("recognize_rotary", BOTH, turned_sides(neighbours, stacked)),
    ("recognize_rotary", BOTH, turned_sides(neighbours, fill)),
    ("stack_filled_sides", BOTH, turned_sides(neighbours, fill)),
    (
        "recognize_rotary",
        BOTH,
        turned_sides(lambda x: x.chunk(2, -1), lambda _, *sides: torch.cat(sides, -1)),
    ),
    (
        "fold_cat",
        BOTH,
        lambda self, x, *tables: as_diffusers(-1)(
            self, torch.cat([x[:, 3:], x[:, :3]], 1), *tables
        ),
    ),
    ("fold_cat", "cpu", joint),
    ("recognize_attention", "cpu", lambda self, x, *_: attend(x, is_causal=True)),
    ("recognize_attention", "cpu", lambda self, x, *_: attend(x, x[:, :, :2], enable_gqa=True)),
    ("recognize_attention", "cpu", masked(lambda scores: scores)),
    ("recognize_attention", "cpu", masked(lambda scores: scores > 0)),
    ("recognize_attention", "cpu", masked(lambda scores: scores[:1] > 0)),
    ("recognize_attention", "cpu", masked(lambda scores: scores[:, :1] > 0)),
    ("recognize_attention", "cpu", masked(lambda scores: (scores > 1) * -1e4)),
    ("recognize_attention", "cpu", masked(lambda scores: scores + 1e5)),
    ("fuse_epilogue", "cpu", gated),
    ("fuse_epilogue", "cpu", lambda self, x, *_: (y := self.linear(x)) * torch.sigmoid(1.702 * y)),
    ("widen_in_packer", "cpu", in_blocks),
    ("widen_in_packer", "cpu", lambda self, x, *_: x @ self.codes.t().to(x.dtype) / 100),
    ("widen_in_packer", "cpu", lambda self, x, *_: x @ (self.codes.t() * self.scales.t())),
]

HOLDS_BACK = [
    ("recognize_rms_norm", lambda self, x, *tables: spelled_norm(self, x, *tables, dim=2)),
    ("recognize_normalize", lambda self, x, *_: F.normalize(x, p=1, dim=-1)),
    ("recognize_normalize", lambda self, x, *_: F.normalize(x, dim=(2, 3))),
    ("recognize_normalize", lambda self, x, *_: (F.normalize(x, dim=-1) * 255).floor()),
    ("recognize_normalize", lambda self, x, *_: F.normalize(x.half() * 0, dim=-1).nan_to_num(7)),
    ("extend_normalize", lambda self, x, *_: F.normalize(x, dim=-1) * self.gain[:4, None]),
    ("extend_normalize", lambda self, x, cos, sin: F.normalize(x, dim=-1) * cos),
    ("extend_normalize", lambda self, x, *_: (unit := F.normalize(x, dim=-1)) * unit),
    ("recognize_rotary", turned_by_tables(lambda x: torch.cat([x[..., 8:], -x[..., :8]], -1))),
    ("recognize_rotary", turned_by_tables(lambda x: torch.cat([-x[..., :8], x[..., 8:]], -1))),
    ("recognize_rotary", turned_by_tables(lambda x: stacked(x, -x[..., 8:], x[..., :8]))),
    ("recognize_rotary", turned_sides(neighbours, stacked, sign=-1)),
    ("recognize_rotary", turned_sides(neighbours, lambda _, *sides: torch.cat(sides, -1))),
    ("recognize_rotary", write_while_turning),
    ("stack_filled_sides", turned_sides(neighbours, lambda *sides: fill(*sides, peek=True))),
    ("recognize_attention", lambda self, x, *_: attend(x[:, :2], x, is_causal=True)),
    ("recognize_attention", lambda self, x, *_: attend(x, is_causal=True, scale=0.0)),
    ("widen_in_packer", lambda self, x, *_: F.linear(x, self.codes * self.scales.T)),
    (
        "widen_in_packer",
        lambda self, x, *_: F.linear(x, (self.codes * self.scales).double().float()),
    ),
]


def explanation_of(rest, device, dtype=torch.float32):
    tolerance = 1e-4 if dtype == torch.float32 else 4e-2
    pair = Pair(Block(rest).to(device, dtype), tolerance, fast_cuda=True)
    for tokens in (5, 210):
        x = torch.randn(2, tokens, 4, WIDTH, device=device).to(dtype)
        pair.replays(x, *torch.randn(2, tokens, 1, WIDTH, device=device).to(dtype), settling=2)
    return pair.explanation


@every_backend
@pytest.mark.parametrize(("name", "backends", "rest"), FIRES)
def test_fires(name, backends, rest, device, backend):
    assert (f" {name} x" in explanation_of(rest, device)) == (backend in backends)


@every_backend
@pytest.mark.parametrize(("name", "rest"), [(n, r) for n, backends, r in FIRES if backends == BOTH])
def test_fires_in_16_bits(name, rest, device):
    assert f" {name} x" in explanation_of(rest, device, torch.bfloat16)


@every_backend
@pytest.mark.parametrize(("name", "rest"), HOLDS_BACK)
def test_holds_back(name, rest, device):
    assert name in [fires for fires, _, _ in FIRES], "no such rewrite is known to fire"
    assert f" {name} x" not in explanation_of(rest, device)


def test_a_lone_element_is_normalized_to_exactly_one():
    angle = polytrace.wrap(lambda x: F.normalize(x)[:, 0].acos())
    for _ in range(2):
        result = angle(F.pad(torch.arange(1.0, 201)[:, None], (0, 15)))
    assert polytrace.stats(angle).replays == 1
    assert " recognize_normalize x" in polytrace.explain(angle, plans=True)
    assert not result.any()


def test_a_nan_weight_over_frames_of_padding_spreads_as_in_eager():
    weight = torch.randn(8, 8, 3, 3, 3)
    weight[2, 0, 0, 1, 1] = torch.nan
    convolve = polytrace.wrap(lambda x, w: F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), w))
    for _ in range(2):
        result = convolve(torch.randn(1, 8, 1, 6, 6), weight)
    assert polytrace.stats(convolve).replays == 1
    assert result.isnan().all((0, 2, 3, 4)).tolist() == [i == 2 for i in range(8)]


@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_weight_that_is_rounded_on_purpose_stays_so(narrow, dtype):
    def rest(self, x, *_):
        weight = (self.codes * self.scales * 3).to(narrow).to(x.dtype)
        return F.linear(x, weight) + F.linear(
            x, self.gain.half().outer(self.gain.half()).to(narrow).to(x.dtype)
        )

    x = torch.randn(40, WIDTH).to(dtype) / 20
    Pair(Block(rest).to(dtype), 1e-5 if dtype == torch.float32 else 4e-3).replays(x, x, x)


def test_codes_may_share_one_block():
    codes = torch.randint(-127, 128, (1, 1024), dtype=torch.int8).expand(120, 1024)
    multiply = lambda self, _, x, codes, scales: F.linear(x, (codes * scales).reshape(40, 3072))  # noqa: E731
    Pair(Net(multiply)).replays(picture(), torch.randn(9, 3072), codes, torch.rand(120, 1))


def test_filled_sides_in_the_type_that_is_not_autocasts():
    x = torch.randn(2, 5, 4, WIDTH).half()
    with torch.autocast("cpu", torch.bfloat16):
        Pair(Block(turned_sides(neighbours, fill)), tolerance=0).replays(x, x[0], x[1])
