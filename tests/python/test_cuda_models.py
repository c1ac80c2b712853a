"""Whole models on CUDA's kernels and graphs, against eager."""

import pytest
import torch
from torch.utils import _pytree

import models
import polytrace
import test_architectures
from accelerator import everywhere, gpu_only, graphs
from pairs import Pair, picture
from test_rewrites import explanation_of, layers, resnet, unknown


@everywhere
def test_tokens_become_an_image_without_a_copy(device):
    def rest(self, x):
        return self.conv(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).contiguous())

    pair = Pair(layers(rest).to(device).half(), 2e-2, fast_cuda=True)
    pair.replays(picture().to(device).half(), settling=2)
    assert "drop_copies x1" in pair.explanation


@everywhere
def test_nothing_is_used_unless_asked_for(device):
    pair = Pair(layers(resnet).to(device))
    pair.replays(picture().to(device), settling=3)
    assert "@cuda" not in polytrace.explain(pair.wrapped, plans=True)
    assert "CUDA" not in pair.explanation


@everywhere
def test_an_unknown_operator_is_not_captured(device):
    explanation = explanation_of(lambda self, x: unknown(resnet(self, x)), device)
    assert "polytrace_tests::exchange is not one of PyTorch's" in explanation
    assert "fuse_additions x" in explanation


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
    for name in ("fuse_additions", "fold_biases", "fuse_add_layer_norm", "fuse_geglu"):
        assert f"{name} x" in pair.explanation


@everywhere
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_an_autoencoder(device, dtype, tolerance):
    pair = Pair(models.vae().to(device, dtype), tolerance, fast_cuda=True)
    latent = picture(9, 8).to(device, dtype)
    pair.replays_with(lambda model: model.decode(latent), settling=2)
    assert graphs(pair.wrapped) == (1, 1, 1), pair.explanation
    assert "fold_upsample x2" in pair.explanation
    assert "merge_projections x1" in pair.explanation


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
