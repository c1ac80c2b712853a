"""Each rewrite against eager on every backend: where it must fire, and where it must not."""

import pytest
import torch
import torch.nn.functional as F
from torch.jit._trace import trace  # PyTorch 2.16 dropped the public name

import models
import polytrace
from accelerator import every_backend
from pairs import Net, Pair, assert_matches, picture


def layers(rest):
    norm = torch.nn.GroupNorm(2, 4)
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    net = Net(rest, norm=norm, linear=torch.nn.Linear(4, 8), layer_norm=torch.nn.LayerNorm(8))
    net.query, net.key, net.value = (torch.nn.Linear(4, 16) for _ in range(3))
    return net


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


def resnet(self, x):
    y = self.conv(x) + x.mean((2, 3), keepdim=True)
    return x + self.conv(F.silu(self.norm(y)))


def block(self, x):
    total = tokens(self, x) + tokens(self, -x)
    return self.layer_norm(total) + total


def write_before_the_norm(self, x):
    total = tokens(self, x) + tokens(self, -x)
    total[:, 0] = 1
    return self.layer_norm(total)


def norm_with_a_later_weight(self, x):
    total = tokens(self, x) + tokens(self, -x)
    return F.layer_norm(total, (8,), total[0, 0] * 2)


def norm_weighted_by_its_input(self, x):
    total = x.flatten() + x.flatten().cos()
    return F.layer_norm(total, total.shape, total)


def heads(self, x, between=lambda rows: None):
    rows = x.flatten(2).transpose(1, 2)
    parts = []
    for layer in (self.query, self.key, self.value):
        parts.append(layer(rows).view(len(x), -1, 2, 8).transpose(1, 2))
        between(rows)
    return F.scaled_dot_product_attention(*parts)


def halve(self, x):
    return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.conv.weight, stride=2)


def mix_channels(self, x):
    return x + F.conv2d(x, self.conv.weight[..., :1, :1], x[0, :, 0, 0])


def upsample_without_padding(self, x):
    return F.conv2d(F.interpolate(x, scale_factor=2), self.conv.weight)


@torch.library.custom_op("polytrace_tests::exchange", mutates_args=())
def exchange(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


exchange.register_fake(torch.empty_like)
unknown = torch.ops.polytrace_tests.exchange.default

# With the backends on which it fires. On any other it must not.
BOTH = "cpu cuda"
FIRES = [
    ("remove_dead_code", BOTH, lambda self, x: F.dropout(x, 0.5, False).float()),
    ("remove_dead_code", BOTH, lambda self, x: (x.half(), x + 1)[1]),
    ("make_functional", BOTH, in_place),
    ("spell_silu", BOTH, lambda self, x: x.sigmoid() * x),
    ("spell_linear", BOTH, lambda self, x: x.movedim(1, -1) @ self.linear.weight.T),
    ("drop_copies", BOTH, lambda self, x: self.conv(x / 1)),
    (
        "drop_copies",
        BOTH,
        lambda self, x: F.interpolate(x.half().float(), scale_factor=2).half() > 9,
    ),
    ("merge_projections", BOTH, heads),
    ("recognize_layer_norm", BOTH, lambda self, x: self.layer_norm(tokens(self, self.norm(x)))),
    ("recognize_attention", "cpu", attention()),
    ("recognize_attention", "cpu", attention(scale=-0.3)),
    ("recognize_attention", "cpu", attend_to_one_head),
    ("fuse_norm_silu", BOTH, lambda self, x: F.silu(self.norm(x))),
    ("fuse_norm_silu", BOTH, lambda self, x: unknown(F.silu(self.norm(unknown(x))))),
    ("fold_padding", BOTH, lambda self, x: self.conv(F.pad(x, (1, 1, 2, 2)))),
    ("fold_padding", "cpu", halve),
    ("fold_upsample", BOTH, lambda self, x: self.conv(F.interpolate(x, scale_factor=2))),
    ("fold_upsample", "cpu", upsample_to(-1)),
    ("fold_upsample", "cpu", upsample_without_padding),
    ("fold_norm", "cpu", lambda self, x: self.conv((y := self.norm(x)) * torch.sigmoid(y))),
    ("fold_norm", "cpu", lambda self, x: self.conv(F.pad(F.silu(self.norm(x)), (2, 1)))),
    ("fold_biases", "cuda", resnet),
    ("fuse_additions", BOTH, resnet),
    ("fuse_additions", BOTH, in_place),
    ("fuse_additions", BOTH, mix_channels),
    ("fuse_additions", BOTH, lambda self, x: x + (self.conv(x) + x.mean((2, 3), keepdim=True))),
    ("fuse_additions", "cpu", lambda self, x: tokens(self, x) + tokens(self, -x)),
    ("fuse_add_layer_norm", "cuda", block),
    ("fuse_add_layer_norm", BOTH, lambda self, x: (y := x + x.cos(), F.layer_norm(y, y.shape[3:]))),
    ("fuse_geglu", BOTH, geglu),
    ("reshape_for_view", BOTH, lambda self, x: x.view(-1) * 2),
    ("keep_rows_dense", "cuda", attention(is_causal=True)),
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
    ("spell_silu", lambda self, x: x * torch.sigmoid(1.702 * x)),
    ("spell_silu", lambda self, x: x.sigmoid() * x.add_(1)),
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
    ("merge_projections", lambda self, x: heads(self, x, lambda rows: rows.mul_(2))),
    ("merge_projections", lambda self, x: heads(self, x, unknown)),
    ("fuse_norm_silu", lambda self, x: (F.silu(y := self.norm(x * 2)), y)),
    ("fuse_norm_silu", lambda self, x: F.silu((self.norm(x), unknown(x * 2))[0])),
    ("fold_biases", lambda self, x: self.norm(x + self.conv(x))),
    ("fuse_add_layer_norm", write_before_the_norm),
    ("fuse_add_layer_norm", norm_with_a_later_weight),
    ("fuse_add_layer_norm", norm_weighted_by_its_input),
    (
        "spell_linear",
        lambda self, x: x[..., :2] @ x[0, 0, :2, :2].transpose(0, -2),
    ),
    ("recognize_attention", attention(dropout_p=0.5)),
    ("remove_dead_code", lambda self, x: x.double()),
    ("reshape_for_view", lambda self, x: x.view(-1).as_strided((3, 3), (5, 2)) + 1),
    ("remove_dead_code", lambda self, x: torch.rand_like(x) + F.dropout(x)),
]


def explanation_of(rest, device):
    """At each size as a plan, and on CUDA as a graph too."""
    pair = Pair(layers(rest).to(device), fast_cuda=True)
    for size in [(8, 8), (19, 27), (2, 2)]:
        pair.replays(picture(*size, batch=2).to(device), settling=2)
    # It lists the rewrites of the latest call, and some need a large one.
    pair.replays(picture(19, 27, batch=2).to(device), settling=0)
    return pair.explanation


@every_backend
@pytest.mark.parametrize(("name", "backends", "rest"), FIRES)
def test_fires(name, backends, rest, device, backend):
    assert (f" {name} x" in explanation_of(rest, device)) == (backend in backends)


@every_backend
@pytest.mark.parametrize(("name", "rest"), HOLDS_BACK)
def test_holds_back(name, rest, device):
    assert name in [fires for fires, _, _ in FIRES], "no such rewrite is known to fire"
    assert f" {name} x" not in explanation_of(rest, device)


@every_backend
def test_merged_projections_never_go_stale(device):
    pair, x = Pair(layers(heads).to(device), fast_cuda=True), picture(9, 7).to(device)
    pair.replays(x, settling=2)
    for name in ("query", "key", "value"):
        pair.edit(lambda model, name=name: getattr(model, name).weight.data.mul_(-2))
        pair.edit(lambda model, name=name: getattr(model, name).bias.data.add_(1))
        pair.replays(x, settling=0)
    assert "merge_projections x1" in pair.explanation


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_plain_trace_gets_the_kernels():
    def block(x, weight):
        return x + F.conv2d(F.silu(F.group_norm(x, 2, weight[0, :, 0, 0])), weight, padding=1)

    inputs = picture(), torch.randn(4, 4, 3, 3)
    traced = polytrace.wrap(trace(block, inputs, check_trace=False), strict=True)
    for _ in range(2):
        assert_matches(traced(*inputs), block(*inputs))
    assert polytrace.stats(traced).replays == 1
    plan = polytrace.explain(traced, plans=True)
    assert plan.count("@cpu") == 2 and "silu=True, residual=v0" in plan


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("factor", [1.01, 2.01, 0.7, 3])
def test_resampling_picks_eagers_pixels(mode, factor):
    resize = lambda self, x: self.conv(F.interpolate(x, scale_factor=factor, mode=mode))  # noqa: E731
    Pair(Net(resize)).replays(picture(64, 70))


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


def test_attention_over_strided_rows_treats_nan_as_eager_does():
    def attend(x):
        rows = x.transpose(2, 3)
        return torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)

    function, x = polytrace.wrap(attend, strict=True), torch.randn(1, 2, 8, 5)
    x[0, 0, 1, 2] = torch.nan
    x[0, 1, 1, 2] = -torch.inf
    assert_matches([function(x), function(x)], [attend(x)] * 2)
    assert "unfused=True" in polytrace.explain(function, plans=True)
    assert polytrace.stats(function).replays == 1


def attend_to_copies(self, features, x):
    query = features.sin().transpose(1, 2)
    return F.scaled_dot_product_attention(query, x.contiguous(), x.contiguous(), is_causal=True)


def add_in_inference_mode(self, features, x):
    with torch.inference_mode():
        features += 1
    return features


@pytest.mark.parametrize(
    "rest",
    [
        lambda self, features, x: F.dropout(F.batch_norm(features, *self.moments, training=True)),
        lambda self, features, x: F.dropout(attend_to_copies(self, features, x)),
        lambda self, features, x: (x.contiguous().view(2, -1).sin(), x),
        lambda self, features, x: x.new_zeros(9).index_put((x.abs().long(),), features),
        lambda self, features, x: F.group_norm(features * 0 + 333.3, 2, eps=1e-6),
        lambda self, features, x: F.group_norm(
            features.double() + 1e7, 2, self.moments[1].double()
        ),
        add_in_inference_mode,
    ],
)
def test_what_depends_on_a_layout_or_a_mode_keeps_it(rest):
    pair = Pair(Net(rest, moments=(torch.zeros(4), torch.ones(4))))
    x = picture(4, 8, batch=2).contiguous(memory_format=torch.channels_last)
    assert not pair.replays(picture(4, 8, batch=2), x)[0].is_inference()


def test_a_weight_times_one_is_cast_anew_under_autocast():
    pair, x = Pair(Net(lambda self, x: F.conv2d(x, self.conv.weight * 1.0))), picture()
    with torch.autocast("cpu"):
        pair.replays(x)
        pair.edit(lambda model: model.conv.weight.mul_(2))
        pair.replays(x, settling=0)
