"""The rewrites of CUDA tapes against eager: where each must fire, and where it must not."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree

import models
import test_architectures
import test_rewrites
from accelerator import everywhere, gpu_only, graphs
from pairs import Pair, picture
from test_rewrites import geglu, layers, tokens, upsample_to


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


def with_heads(rest):
    model = layers(rest)
    model.query, model.key, model.value = (torch.nn.Linear(4, 16) for _ in range(3))
    return model


def upsample_without_padding(self, x):
    return F.conv2d(F.interpolate(x, scale_factor=2), self.conv.weight)


FIRES = [
    ("merge_cuda_projections", heads),
    ("fold_cuda_upsample", lambda self, x: self.conv(F.interpolate(x, scale_factor=2))),
    ("use_cuda_kernels", lambda self, x: F.conv2d(x, self.conv.weight[..., :1, :1], x[0, :, 0, 0])),
    ("use_cuda_kernels", lambda self, x: F.conv2d(x, self.conv.weight, None, 2, 2, 2)),
    ("fuse_cuda_additions", resnet),
    ("fuse_cuda_additions", test_rewrites.in_place),
    ("fuse_cuda_group_norm", resnet),
    ("fuse_cuda_layer_norm", block),
    ("fuse_cuda_layer_norm", lambda self, x: (y := x + x.cos(), F.layer_norm(y, y.shape[-1:]))),
    ("fuse_cuda_geglu", geglu),
]

HOLDS_BACK = [
    ("merge_cuda_projections", lambda self, x: heads(self, x, lambda rows: rows.mul_(2))),
    ("fold_cuda_upsample", upsample_to(-1)),
    ("fold_cuda_upsample", upsample_without_padding),
    ("fuse_cuda_additions", lambda self, x: torch.add(x * 2, self.conv(x), alpha=2)),
    ("fuse_cuda_additions", lambda self, x: self.conv(x) + x.mean(1, keepdim=True)),
    ("fuse_cuda_group_norm", lambda self, x: (F.silu(y := self.norm(x * 2)), y)),
    ("fuse_cuda_group_norm", lambda self, x: self.norm(x + self.conv(x))),
    ("fuse_cuda_layer_norm", write_before_the_norm),
    ("fuse_cuda_layer_norm", norm_with_a_later_weight),
    ("fuse_cuda_layer_norm", norm_weighted_by_its_input),
    ("fuse_cuda_geglu", test_rewrites.geglu_over_rows),
]


def explanation_of(rest, device):
    """Once as a plan and once as a graph, at each size."""
    pair = Pair(with_heads(rest).to(device), fast_cuda=True)
    for size in [(2, 2), (8, 8), (19, 27)]:
        pair.replays(picture(*size, batch=2).to(device), settling=2)
    return pair.explanation


@everywhere
@pytest.mark.parametrize(("name", "rest"), FIRES)
def test_fires(name, rest, device):
    assert f"{name} x" in explanation_of(rest, device)


@everywhere
@pytest.mark.parametrize(("name", "rest"), HOLDS_BACK)
def test_holds_back(name, rest, device):
    assert f"{name} x" not in explanation_of(rest, device)


@everywhere
def test_what_tries_the_other_rewrites(device):
    for _, rest in test_rewrites.FIRES + test_rewrites.HOLDS_BACK:
        assert "6 replays" in explanation_of(rest, device)


@everywhere
def test_tokens_become_an_image_without_a_copy(device):
    def rest(self, x):
        return self.conv(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).contiguous())

    pair = Pair(layers(rest).to(device).half(), 2e-2, fast_cuda=True)
    pair.replays(picture().to(device).half(), settling=2)
    assert "drop_cuda_copies x1" in pair.explanation


@everywhere
def test_nothing_is_used_unless_asked_for(device):
    pair = Pair(layers(resnet).to(device))
    pair.replays(picture().to(device), settling=3)
    assert "cuda" not in pair.explanation.lower().replace("test_cuda", "")


def check_merged_weights_stay_fresh(pair, x):
    pair.replays(x, settling=2)
    for name in ("query", "key", "value"):
        pair.edit(lambda model, name=name: getattr(model, name).weight.data.mul_(-2))
        pair.edit(lambda model, name=name: getattr(model, name).bias.data.add_(1))
        pair.replays(x, settling=0)


def test_projections_are_merged_for_the_cpu_too():
    pair = Pair(with_heads(heads))
    check_merged_weights_stay_fresh(pair, picture(9, 7))
    assert "merge_projections x1" in pair.explanation


@everywhere
def test_merged_projections_never_go_stale(device):
    pair = Pair(with_heads(heads).to(device), fast_cuda=True)
    check_merged_weights_stay_fresh(pair, picture(9, 7).to(device))
    assert "merge_cuda_projections x1" in pair.explanation
    assert graphs(pair.wrapped) == (1, 1, 4)


@torch.library.custom_op("polytrace_tests::exchange", mutates_args=())
def exchange(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


exchange.register_fake(torch.empty_like)


@everywhere
def test_a_foreign_operator_is_neither_captured_nor_overtaken(device):
    def rest(self, x):
        return heads(self, x, lambda rows: torch.ops.polytrace_tests.exchange.default(rows))

    explanation = explanation_of(rest, device)
    assert "merge" not in explanation and "use_cuda_kernels" not in explanation
    assert "polytrace_tests::exchange is not one of PyTorch's" in explanation


TYPES = [(torch.float32, 1e-4), (torch.float16, 2e-2)]


@everywhere
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_a_unet_at_sizes_a_b_c_a(device, dtype, tolerance):
    pair = Pair(models.unet().to(device, dtype), tolerance, fast_cuda=True)
    for size in [(8, 8), (9, 7), (12, 8), (8, 8)]:
        for _ in range(3):
            sample, timestep, text = models.unet_inputs(*size)
            inputs = sample.to(device, dtype), timestep, text.to(device, dtype)
            pair.compare(lambda model, inputs=inputs: model(*inputs))
    assert graphs(pair.wrapped) == (3, 3, 6), pair.explanation
    for name in ("additions", "group_norm", "layer_norm", "geglu"):
        assert f"fuse_cuda_{name} x" in pair.explanation


@everywhere
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_an_autoencoder(device, dtype, tolerance):
    pair = Pair(models.vae().to(device, dtype), tolerance, fast_cuda=True)
    latent = picture(9, 8).to(device, dtype)
    pair.replays_with(lambda model: model.decode(latent), settling=2)
    assert graphs(pair.wrapped) == (1, 1, 1), pair.explanation
    assert "fold_cuda_upsample x2" in pair.explanation
    assert "merge_cuda_projections x1" in pair.explanation


@everywhere
@pytest.mark.parametrize("name", ["flux", "stable_diffusion_3", "video_unet", "clip"])
def test_other_architectures(device, name):
    model, draw = getattr(test_architectures, name)()
    pair = Pair(model.to(device), fast_cuda=True)
    inputs = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), draw(8, 8))
    pair.replays(**inputs, settling=3)
    assert graphs(pair.wrapped)[2] > 0, pair.explanation


@everywhere
def test_weights_that_are_stored_in_fp8(device):
    pair = Pair(models.unet().to(device), fast_cuda=True)
    pair.edit(lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    pair.replays(*(tensor.to(device) for tensor in models.unet_inputs(8, 8)), settling=3)
    assert graphs(pair.wrapped)[2] > 0, pair.explanation


@gpu_only
def test_plain_replay_keeps_every_bit(device):
    pair = Pair(models.unet().to(device), tolerance=0, exact=True)
    pair.replays(*(tensor.to(device) for tensor in models.unet_inputs(9, 7)))
