"""Current image, video and text models are replayed, and at new sizes without a new recording."""

import math
import os
import random

import diffusers
import pytest
import torch
import transformers
from torch.jit._serialization import load  # PyTorch 2.16 dropped the public name

import models
import polytrace
from pairs import Pair, picture


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    return model, lambda h, w: {
        "hidden_states": torch.randn(1, h * w, 4),
        "encoder_hidden_states": torch.randn(1, h, 8),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.rand(1),
        "img_ids": torch.rand(h * w, 3),
        "txt_ids": torch.zeros(h, 3),
    }


def stable_diffusion_3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=16, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8,
        num_attention_heads=2, joint_attention_dim=8, caption_projection_dim=16,
        pooled_projection_dim=8, pos_embed_max_size=24,
    )  # fmt: skip
    return model, lambda h, w: {
        "hidden_states": torch.randn(2, 4, h, w),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=8,
        freq_dim=8, ffn_dim=16, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    return model, lambda h, w: {
        "hidden_states": torch.randn(1, 4, h // 2, h, w),
        "timestep": torch.rand(1),
        "encoder_hidden_states": torch.randn(1, 5, 8),
    }


def wan_autoencoder():
    model = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return model, lambda h, w: {"sample": torch.randn(1, 3, 5, 4 * h, 4 * w)}


def video_unet():
    model = diffusers.UNet3DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, cross_attention_dim=8,
        attention_head_dim=4, down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
        up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
    )  # fmt: skip
    return model, lambda h, w: {
        "sample": torch.randn(1, 4, w // 2, h, w),
        "timestep": torch.tensor(5),
        "encoder_hidden_states": torch.randn(1, 5, 8),
    }


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config), lambda h, w: {
        "input_ids": torch.randint(50, (h, w))
    }


def clip():
    config = transformers.CLIPTextConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    return transformers.CLIPTextModelWithProjection(config), lambda h, w: {
        "input_ids": torch.randint(50, (h, w)),
        "output_hidden_states": True,
    }


@pytest.mark.parametrize(
    "build", [flux, stable_diffusion_3, wan, wan_autoencoder, video_unet, t5, clip]
)
def test_one_recording_serves_every_size(build):
    model, inputs = build()
    pair = Pair(model, confirm=False)
    pair.replays(**inputs(8, 8), settling=2)
    for size in [(6, 12), (10, 4)]:
        pair.replays(**inputs(*size), settling=0)
    assert pair.stats.recordings == 1, pair.explanation


def unet():
    return models.unet(), lambda height, width, batch=2: models.unet_inputs(height, width, batch)


def autoencoder():
    return models.autoencoder((4, 8), groups=2), picture


def video_decoder():
    model = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
    )
    return model, lambda height, width, frames=1: torch.randn(1, 4, frames, height, width)


def video_transformer():
    model, inputs = wan()
    return (
        model,
        lambda height, width, frames=2: (
            inputs(height, width) | {"hidden_states": torch.randn(1, 4, frames, height, width)}
        ),
    )


@pytest.mark.parametrize(
    ("build", "others"),
    [(unet, [8]), (autoencoder, [4]), (flux, []), (video_transformer, [8]), (video_decoder, [4])],
)
def test_an_export_from_inputs_alone_matches_eager_at_random_sizes(build, others, tmp_path):
    """POLYTRACE_TEST_SIZES=200 takes that many sizes, with longer sides."""
    count = int(os.environ.get("POLYTRACE_TEST_SIZES", 4))
    model, inputs = build()
    holes = polytrace.export(model.eval(), tmp_path / "model.pt", inputs)
    assert all("the model rejects it" in reason for reason in holes.values()), holes
    choose, sizes = random.Random(0), set()
    longest, largest = (64 if holes else 256, 3000) if count > 4 else (24, 1000)
    while len(sizes) < count:
        size = (
            *(choose.randint(8, longest) for _ in "hw"),
            *(choose.randint(1, n) for n in others),
        )
        if math.prod(size) <= largest:
            sizes.add(size)
    report = polytrace.sweep(model, inputs, sizes, subject=load(tmp_path / "model.pt"))
    report.assert_ok()
    assert len(report.sizes) == count and not report.rejected


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("build", [t5, clip])
def test_text_encoders_with_and_without_padding(build, confirm):
    pair = Pair(build()[0], confirm=confirm)
    for length, padding, settling in [
        (6, 0, 1),
        (6, 2, 1),
        (6, 0, 0),
        (6, 3, 0),
        (9, 1, 1),
        (9, 0, 1),
    ]:
        mask = torch.ones(2, length, dtype=torch.long)
        mask[1, length - padding :] = 0
        pair.replays(torch.randint(50, mask.shape), attention_mask=mask, settling=settling)
    assert pair.stats.recordings == 2 and "contradicted" not in pair.explanation


def images(size):
    return {"pixel_values": torch.randn(size, 3, 224, 224)}


def words(size):
    ids = torch.randint(100, 30000, (size, 3 * size + 4))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.skipif(
    not os.environ.get("POLYTRACE_TEST_PRETRAINED"),
    reason="downloads models: set POLYTRACE_TEST_PRETRAINED=1",
)
@pytest.mark.parametrize(
    ("kind", "name", "inputs"),
    [
        ("AutoModelForImageClassification", "microsoft/resnet-50", images),
        ("AutoModelForImageClassification", "google/vit-base-patch16-224", images),
        ("T5EncoderModel", "google-t5/t5-small", words),
    ],
)
def test_pretrained_models(kind, name, inputs):
    pair = Pair(getattr(transformers, kind).from_pretrained(name))
    for size in (2, 3, 1, 4):
        pair.replays(**inputs(size))
    assert pair.stats.recordings <= 2 and pair.stats.fallbacks == 0, pair.explanation
