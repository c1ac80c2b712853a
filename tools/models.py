"""diffusers architectures with seeded weights, for the demo, the benchmark and the tests."""

from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLWan,
    FluxTransformer2DModel,
    UNet2DConditionModel,
    WanTransformer3DModel,
)


def _seeded(architecture: Any, **config: Any) -> Any:
    torch.manual_seed(0)
    return architecture(**config).eval()


def autoencoder(widths: tuple[int, ...], groups: int) -> Any:
    """An autoencoder with one level for each width."""
    return _seeded(
        AutoencoderKL,
        block_out_channels=widths,
        layers_per_block=2,
        norm_num_groups=groups,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
    )


def unet(channels: int = 4) -> Any:
    """A narrow UNet that halves its input twice, so its upsample path depends on `side % 4`."""
    return _seeded(
        UNet2DConditionModel,
        in_channels=channels,
        block_out_channels=(16, 32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=24,
    )


def unet_inputs(
    height: int, width: int, batch: int = 2, channels: int = 4
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A random latent, timestep and text embedding for `unet`."""
    return (
        torch.randn(batch, channels, height, width),
        torch.randint(1000, ()),
        torch.randn(batch, 7, 24),
    )


def vae() -> Any:
    """A narrow autoencoder with the layers of SDXL's."""
    return autoencoder((8, 16, 32, 32), groups=4)


def sd_unet() -> Any:
    """The UNet of Stable Diffusion 1.5, at full width."""
    return _seeded(UNet2DConditionModel, cross_attention_dim=768)


def sd_vae() -> Any:
    """The autoencoder of Stable Diffusion, at full width."""
    return autoencoder((128, 256, 512, 512), groups=32)


def flux_blocks() -> Any:
    """One double and one single block of FLUX.1, at full width."""
    return _seeded(FluxTransformer2DModel, num_layers=1, num_single_layers=1)


def wan_blocks() -> Any:
    """Two blocks of Wan 2.1 1.3B, at full width."""
    return _seeded(WanTransformer3DModel, num_attention_heads=12, ffn_dim=8960, num_layers=2)


def wan_vae(**config: Any) -> Any:
    """The causal 3-D autoencoder of Wan 2.1, at full width by default."""
    return _seeded(AutoencoderKLWan, **config)
