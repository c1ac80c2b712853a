"""Each rewrite against eager: where it must fire, and where it must keep its hands off."""

import pytest
import torch
import torch.nn.functional as F

import models
from pairs import Net, Pair, picture


def layers(rest):
    norm = torch.nn.GroupNorm(2, 4)
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    return Net(rest, norm=norm, linear=torch.nn.Linear(4, 8), layer_norm=torch.nn.LayerNorm(8))


def tokens(self, x):
    return self.linear(x.flatten(2).transpose(1, 2))


def geglu(self, x):
    value, gate = tokens(self, x).chunk(2, dim=-1)
    return value * F.gelu(gate)


def in_place(self, x):
    y = self.conv(F.silu(self.norm(x), inplace=True))
    y += x
    return y.relu_()


def attention(**options):
    def attend(self, x):
        rows = x.view(x.shape[0], 2, 2, -1)
        return F.scaled_dot_product_attention(rows, rows.flip(2), rows.sin(), **options)

    return attend


def attend_to_one_head(self, x):
    return F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:2], enable_gqa=True)


def upsample_to(extra):
    return lambda self, x: self.conv(F.interpolate(x, [2 * side + extra for side in x.shape[2:]]))


FIRES = [
    ("drop_no_ops", lambda self, x: F.dropout(x, 0.5, False).float()),
    ("drop_unused_casts", lambda self, x: (x.half(), x + 1)[1]),
    ("make_functional", in_place),
    ("recognize_silu", lambda self, x: x.sigmoid() * x),
    ("fold_norm", lambda self, x: self.conv((y := self.norm(x)) * torch.sigmoid(y))),
    ("drop_copies", lambda self, x: self.conv(x / 1)),
    ("use_own_kernels", lambda self, x: self.layer_norm(tokens(self, self.norm(x)))),
    ("use_own_attention", attention()),
    ("use_own_attention", attention(scale=-0.3)),
    ("fuse_norm_silu", lambda self, x: F.silu(self.norm(x))),
    ("fold_padding", lambda self, x: F.conv2d(F.pad(x, (0, 1, 0, 1)), self.conv.weight, stride=2)),
    ("fold_upsample", lambda self, x: self.conv(F.interpolate(x, scale_factor=2))),
    ("fold_upsample", upsample_to(-1)),
    ("fold_norm", lambda self, x: self.conv(F.pad(F.silu(self.norm(x)), (2, 1)))),
    ("fuse_additions", lambda self, x: x + (self.conv(x) + x.mean((2, 3), keepdim=True))),
    ("fuse_additions", lambda self, x: tokens(self, x) + tokens(self, -x)),
    ("fuse_geglu", geglu),
    ("accept_any_layout", lambda self, x: x.view(-1) * 2),
    ("accept_any_layout", attention(is_causal=True)),
]


def write_after_norm(self, x):
    y = self.norm(x)
    x[:, 0] = 0
    return self.conv(y) + x


def write_to_a_copy(self, x):
    y = x / 1
    y[:, 1].zero_()
    return x + y


def write_through_a_view(self, x):
    flat = x.view(-1)
    x += 1
    return flat * 2


def write_to_what_eager_copied(self, x):
    rows = x.permute(0, 2, 3, 1).reshape(-1, 4)
    rows[0] = 0
    return x * 2, rows


def geglu_over_rows(self, x):
    value, gate = torch.cat([x, x + 1], 1).chunk(2, dim=1)
    return value * F.gelu(gate)


HOLDS_BACK = [
    ("fold_norm", write_after_norm),
    ("fold_norm", lambda self, x: (self.conv(y := self.norm(x)), y)),
    ("recognize_silu", lambda self, x: x * torch.sigmoid(1.702 * x)),
    ("recognize_silu", lambda self, x: x.sigmoid() * x.add_(1)),
    ("drop_copies", write_to_a_copy),
    ("make_functional", write_through_a_view),
    ("make_functional", lambda self, x: x.add_(x.double())),
    ("drop_copies", write_to_what_eager_copied),
    ("fold_upsample", upsample_to(1)),
    ("fold_upsample", lambda self, x: self.conv(F.interpolate(x, scale_factor=2.02))),
    ("fold_padding", lambda self, x: self.conv(F.pad(x, (1, 1), value=2.0))),
    ("fold_padding", lambda self, x: self.conv(F.pad(x, (1, -1)))),
    ("fuse_additions", lambda self, x: torch.add(x * 2, self.conv(x), alpha=2)),
    ("fuse_additions", lambda self, x: self.conv(x) + x.mean(1, keepdim=True)),
    ("fuse_geglu", geglu_over_rows),
    ("use_own_attention", attention(is_causal=True)),
    ("use_own_attention", attention(attn_mask=torch.eye(2, dtype=torch.bool))),
    ("use_own_attention", attention(dropout_p=0.5)),
    ("use_own_attention", attend_to_one_head),
    ("drop_unused_casts", lambda self, x: x.double()),
    ("accept_any_layout", lambda self, x: x.view(-1).as_strided((3, 3), (5, 2)) + 1),
    ("drop_no_ops", lambda self, x: torch.rand_like(x) + F.dropout(x)),
]


def replay_everywhere(rest):
    pair = Pair(layers(rest))
    for size in [(8, 8), (19, 27), (2, 2)]:
        pair.replays(picture(*size, batch=2))
    return pair.explanation


@pytest.mark.parametrize(("name", "rest"), FIRES)
def test_fires(name, rest):
    assert f"{name} x" in replay_everywhere(rest)


@pytest.mark.parametrize(("name", "rest"), HOLDS_BACK)
def test_holds_back(name, rest):
    assert f"{name} x" not in replay_everywhere(rest)


@pytest.mark.parametrize(
    "use",
    [
        lambda count: count == 576,
        lambda count: 1 / (count[0] + 1e-8),
        lambda count: count.flip(-1).sum(1) > 0,
    ],
)
def test_a_convolved_mask_keeps_its_exact_zeros(use):
    ones, mask = torch.ones(64, 64, 3, 3), torch.ones(1, 64, 32, 32)
    mask[..., 5:18, 7:21] = 0
    rest = lambda self, x, mask: use(F.conv2d(mask, ones, padding=1))  # noqa: E731
    Pair(Net(rest), tolerance=0).replays(picture(), mask)


def test_uneven_weights_and_a_large_mean_keep_the_error_small():
    vae = models.autoencoder((64, 64), groups=32)
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.weight *= 10 ** (2 * torch.rand(module.out_channels, 1, 1, 1) - 1)
            module.weight *= 10 ** (2 * torch.rand(module.in_channels, 1, 1) - 1)
            module.bias += 30
    pair, latent, image = Pair(vae), picture(29, 37) + 50, torch.randn(1, 3, 58, 74) + 50
    pair.replays_with(lambda model: model.decode(latent).sample)
    pair.replays_with(lambda model: model.encode(image).latent_dist.mean)


def test_nan_and_infinity_spread_as_in_eager():
    x = torch.randn(1, 64, 24, 24)
    x[0, 3, 5, 5], x[0, 9, 20, 17] = float("nan"), float("inf")
    assert Pair(torch.nn.Conv2d(64, 64, 3, padding=1)).replays(x).isnan().sum() == 64 * 9
